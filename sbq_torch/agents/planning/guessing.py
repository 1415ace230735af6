"""What can be said of any state from small tables, each over one or two factors: its value, and what is new there."""

from typing import Any

import numpy as np

from sbq_torch.jit import inline, outline, unsigned

from .records import record
from .state import HOPEFUL, SOBER, Guess

_PART = record("first second first_shift second_shift width start")
_MOST_LEVELS = 32
_MOST_PAIRS = 128
_RATE = 0.25


def guess_parts(sizes: list[int]) -> tuple[Any, int]:
    """The tables, and their number of cells. Of many factors, only those near each other are paired."""
    count, shifts = len(sizes), [((size - 1) // _MOST_LEVELS).bit_length() for size in sizes]
    levels = [(size - 1 >> shift) + 1 for size, shift in zip(sizes, shifts, strict=True)]
    parts, cells = [], 0
    for apart in range(min(count, 1 + _MOST_PAIRS // count)):
        for first in range(count - apart):
            second, width = first + apart, levels[first + apart] if apart else 0
            parts.append((first, second, shifts[first], shifts[second], width, cells))
            cells += levels[first] * max(width, 1)
    return np.array(parts, _PART), cells


@inline
def _cell(part: Any, digits: np.ndarray) -> int:
    first, second = digits[unsigned(part.first)] >> part.first_shift, digits[unsigned(part.second)] >> part.second_shift
    return unsigned(part.start + first * part.width + second)


@outline
def guessed(guess: Guess, digits: np.ndarray) -> tuple[float, float]:
    """A state's value in each view, above the mean."""
    sober = hopeful = 0.0
    for part in guess.parts:
        cell = _cell(part, digits)
        sober, hopeful = sober + guess.weights[cell, SOBER], hopeful + guess.weights[cell, HOPEFUL]
    return sober, hopeful


@inline
def improve_guess(guess: Guess, digits: np.ndarray, sober: float, hopeful: float) -> float:
    """Take a step towards these values. Return the sober error before it."""
    now, rate = guessed(guess, digits), _RATE / len(guess.parts)
    for part in guess.parts:
        cell = _cell(part, digits)
        guess.weights[cell, SOBER] += rate * (sober - now[SOBER])
        guess.weights[cell, HOPEFUL] += rate * (hopeful - now[HOPEFUL])
    return sober - now[SOBER]


@inline
def note_trial(guess: Guess, digits: np.ndarray, action: int) -> None:
    for part in guess.parts:
        guess.tried[_cell(part, digits), action] = True


@outline
def find_novelty(guess: Guess, digits: np.ndarray) -> None:
    """For each action, the share of a state's cells in which it has never been tried."""
    novelty, share = guess.novelty, 1.0 / len(guess.parts)
    for action in range(len(novelty)):
        novelty[action] = 0.0
    for part in guess.parts:
        tried = guess.tried[_cell(part, digits)]
        for action in range(len(novelty)):
            novelty[action] += 0.0 if tried[action] else share
