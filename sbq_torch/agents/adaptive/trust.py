"""AdaptiveSBQ's kernel: for each kind of effect, how far each factor can differ and the effect still hold.

Each differing factor is taken to spoil the effect independently (a noisy-AND model), so the kernel is a product of
trusts. There is one for each level of each factor, which leans on one for the whole factor until it has evidence.
"""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import inline, unsigned

KINDS = 1024  # of effect, by hash
LEVELS = 32  # of a factor that get a trust each; further ones share
_PRIOR = 2.0  # the weight, in comparisons, of a factor's trust behind a level's, and of 1/2 behind a factor's
_HELD, _COMPARED = range(2)


class Trust(NamedTuple):
    counts: np.ndarray  # [kind, column, (held, compared)]: per factor, its levels and then their total
    by_action: np.ndarray  # [action, factor, (held, compared)], for display
    columns: np.ndarray  # each factor's first
    unshared: np.ndarray  # per factor, whether every level has its own column
    now: np.ndarray  # scratch: the trust in each column, for the effect being broadcast


def trust_columns(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *(min(size, LEVELS) + 1 for size in sizes)])


@inline
def estimate(held: Any, compared: Any, prior: Any) -> Any:
    return (held + _PRIOR * prior) / (compared + _PRIOR)


@inline
def _column(trust: Trust, state: np.ndarray, factor: int) -> int:
    return unsigned(trust.columns[factor] + (state[factor] & (LEVELS - 1)))


@inline
def focus(trust: Trust, kind: int, source: np.ndarray, idle: np.ndarray) -> None:
    """Work out the trusts for an effect of this kind, seen at the state `source`."""
    counts = trust.counts
    for factor in range(len(source)):
        total = trust.columns[factor + 1] - 1
        prior = estimate(counts[kind, total, _HELD], counts[kind, total, _COMPARED], 0.5)
        for column in range(trust.columns[factor], total):
            trust.now[column] = estimate(counts[kind, column, _HELD], counts[kind, column, _COMPARED], prior)
        if trust.unshared[factor] or idle[factor]:
            trust.now[_column(trust, source, factor)] = 1.0


@inline
def kernel(trust: Trust, state: np.ndarray, factors: int) -> float:
    """k(s, x): the chance that the effect in focus holds at a state."""
    chance = 1.0
    for factor in range(factors):
        chance *= trust.now[_column(trust, state, factor)]
    return chance


@inline
def score(trust: Trust, kind: int, action: int, state: np.ndarray, held: bool) -> None:
    """Learn from whether the effect held at a state. One EM step shares out the blame for a failure."""
    chance = kernel(trust, state, len(state))
    for factor in range(len(state)):
        column = _column(trust, state, factor)
        if trust.now[column] < 1.0:
            innocent = 1.0 if held else (trust.now[column] - chance) / (1.0 - chance)
            for at in (column, unsigned(trust.columns[factor + 1] - 1)):
                trust.counts[kind, at, _HELD] += innocent
                trust.counts[kind, at, _COMPARED] += 1.0
            trust.by_action[action, factor, _HELD] += innocent
            trust.by_action[action, factor, _COMPARED] += 1.0
