"""A guess at the value of a state that no plan has reached: a sum of small tables, each over one or two factors."""

import numpy as np

from sbq_torch.jit import inline, outline, unsigned

from .state import HOPEFUL, SOBER, Guess

_MOST_LEVELS = 32
_MOST_PAIRS = 128
_RATE = 0.25


def guess_parts(sizes: list[int]) -> tuple[np.ndarray, int]:
    """Each table's two factors, the bits dropped from each, its row length and its first cell. Also their total size."""
    count, shifts = len(sizes), [((size - 1) // _MOST_LEVELS).bit_length() for size in sizes]
    levels = [(size - 1 >> shift) + 1 for size, shift in zip(sizes, shifts, strict=True)]
    parts, cells = [], 0
    for apart in range(min(count, 1 + _MOST_PAIRS // count)):
        for first in range(count - apart):
            second, width = first + apart, levels[first + apart] if apart else 0
            parts.append((first, second, shifts[first], shifts[second], width, cells))
            cells += levels[first] * max(width, 1)
    return np.array(parts, np.int64), cells


@inline
def _cell(part: np.ndarray, digits: np.ndarray) -> int:
    first, second = digits[unsigned(part[0])] >> part[2], digits[unsigned(part[1])] >> part[3]
    return unsigned(part[5] + first * part[4] + second)


@outline
def guessed(guess: Guess, digits: np.ndarray) -> tuple[float, float]:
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
        guess.tried[_cell(part, digits), action] += 1


@inline
def novelty(guess: Guess, digits: np.ndarray, out: np.ndarray, power: float) -> None:
    for action in range(len(out)):
        out[action] = 0.0
    for part in guess.parts:
        tried = guess.tried[_cell(part, digits)]
        for action in range(len(out)):
            share = 1.0 / (1.0 + tried[action])
            out[action] += (share if power == 1 else share * share if power == 2 else tried[action] == 0) / len(guess.parts)
