"""What a factor is best predicted as a change from.

That may be its own old value, nothing, the action, another factor, or its old value plus an inflow from one of those.
"""

import math
from typing import NamedTuple

import numpy as np

from sbq_torch.jit import inline, native, unsigned

from .growing import LEVELS
from .sample import Sample
from .trees import ACTION, ZERO

_ROWS = 512
_CELLS = 4096
_GRADES = 64
_SMALLEST_STOCK = 6  # levels; a factor with fewer gains nothing from an inflow


class Way(NamedTuple):
    """See `PLACE`."""

    reference: int
    inflow: int = ZERO
    wraps: bool = False


@inline
def _cell(group: int, change: int) -> int:
    return (
        unsigned(group) * unsigned(0x9E3779B97F4A7C15) + unsigned(change) * unsigned(0xBF58476D1CE4E5B9)
    ) >> unsigned(52)


@native
def _evidence(changes: np.ndarray, groups: np.ndarray, prior: float, tally: np.ndarray) -> float:
    """That of the best table of the changes on a single row of `groups`."""
    best = -math.inf
    for group in groups:
        evidence, chance = 0.0, 1.0
        for row in range(len(changes)):
            cell, margin = _cell(group[row], changes[row]), _cell(group[row], 0)
            chance *= (tally[0, cell] + prior) / (tally[1, margin] + 1.0)
            tally[0, cell] += 1.0
            tally[1, margin] += 1.0
            if chance < 1e-200:
                evidence, chance = evidence + math.log(chance), 1.0
        for row in range(len(changes)):
            tally[0, _cell(group[row], changes[row])] = tally[1, _cell(group[row], 0)] = 0.0
        best = max(best, evidence + math.log(chance))
    return best


def changes_of(contexts: np.ndarray, place: int, way: Way, size: int) -> np.ndarray:
    changes = contexts[place] - contexts[way.reference] - contexts[way.inflow]
    return changes % size if way.wraps else changes


def graded(changes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The changes that occur, each row's among them, and the width of each. Too many are grouped, as their medians."""
    values, classes = np.unique(changes, return_inverse=True)
    if len(values) <= LEVELS:
        return values, classes, np.ones(len(values))
    ordered = np.sort(changes)
    firsts = np.unique(np.searchsorted(ordered, ordered[np.arange(_GRADES) * len(ordered) // _GRADES]))
    stops = np.append(firsts[1:], len(ordered))
    classes = np.searchsorted(ordered[firsts], changes, side="right") - 1
    return ordered[(firsts + stops) // 2], classes, ordered[stops - 1] - ordered[firsts] + 1.0


def own_way(contexts: np.ndarray, place: int, own: int, size: int) -> Way:
    """A factor wraps if a change down is a change up that has gone round."""
    changes = np.unique(contexts[place] - contexts[own])
    return Way(own, wraps=len(np.unique(changes % size)) < len(changes))


def likely_ways(sample: Sample, place: int, own: int, others: list[int], size: int) -> list[Way]:
    """The best three. A quick look ranks them, since a tree for each would take too long."""
    contexts = sample.contexts
    if np.array_equal(contexts[place], contexts[own]):
        return [Way(own)]
    ways = [own_way(contexts, place, own, size), Way(ZERO), *map(Way, others)]
    ways = list(dict.fromkeys([Way(own), *ways])) if size > 2 else ways
    ways += [Way(own, other) for other in others if size >= _SMALLEST_STOCK]
    sample.work += 30_000 + len(ways) * (6000 + 20 * min(contexts.shape[1], _ROWS))
    few, tally = contexts[:, :: 1 + contexts.shape[1] // _ROWS], np.zeros((2, _CELLS))
    groups = few[[ZERO, ACTION, own, own]]

    def evidence(way: Way) -> float:
        groups[-1] = few[way.reference]
        return round(_evidence(changes_of(few, place, way, size), np.ascontiguousarray(groups), 1 / size, tally), 6)

    return sorted(ways, key=evidence, reverse=True)[:3]
