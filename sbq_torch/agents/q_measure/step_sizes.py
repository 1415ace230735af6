"""The step sizes alpha and beta: tied, scheduled, or a user's functions."""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError, number, one_of
from sbq_torch.jit import inline
from sbq_torch.schedules import Schedule, as_schedule, polynomial, value_at

TIED, SCHEDULED, LISTED = range(3)
_PAPER = (polynomial(1, 0.9), polynomial(1, 1))
_BLOCK = 1024


class Steps(NamedTuple):
    kind: int
    c: float
    alpha: Schedule
    beta: Schedule
    listed: np.ndarray  # [(alpha, beta)] from a user's functions, for the present block of steps


@inline
def step_sizes(steps: Steps, taken: int) -> tuple[float, float]:
    if steps.kind == TIED:
        return steps.c / (taken + steps.c), steps.c / (taken + steps.c)
    if steps.kind == LISTED:
        return steps.listed[taken % _BLOCK, 0], steps.listed[taken % _BLOCK, 1]
    return value_at(steps.alpha, taken, 1), value_at(steps.beta, taken, 1) if taken else 1.0


@inline
def needs_next_block(steps: Steps, taken: int) -> bool:
    return steps.kind == LISTED and taken % _BLOCK == 0


def checked_step_sizes(name: str, value: Any) -> tuple[Any, ...] | None:
    """A pair (alpha, beta), or None if they are tied."""
    if isinstance(value, str):
        return None if one_of(name, value, ("tied", "paper")) == "tied" else _PAPER
    if not isinstance(value, list | tuple) or isinstance(value, Schedule) or len(value) != 2:
        raise InputError(f"{name} must be 'tied', 'paper' or a pair (alpha, beta), not {value!r}")
    return tuple(step if _is_function(step) else as_schedule(name, step, 1) for step in value)


def _is_function(step: Any) -> bool:
    return callable(step) and not isinstance(step, Schedule)


def build_steps(pair: tuple[Any, ...] | None, c: float, taken: int) -> Steps:
    if pair is None:
        return Steps(TIED, c, *_PAPER, np.zeros((1, 2)))
    alpha, beta = pair
    if not any(map(_is_function, pair)):
        return Steps(SCHEDULED, c, alpha, beta, np.zeros((1, 2)))
    # Compiled code cannot call a user's functions, so it gets their values a block at a time.
    first = taken - taken % _BLOCK
    sizes = [(alpha(n + _is_function(alpha)), beta(n) if n else 1.0) for n in range(first, first + _BLOCK)]
    return Steps(LISTED, c, *_PAPER, np.array([[number("a step size", size, 0, 1) for size in row] for row in sizes]))
