"""What a factor is best predicted as a change from: its own old value, nothing, the action or another factor."""

import math

import numpy as np

from sbq_torch.jit import inline, native, unsigned

from .sample import Sample
from .trees import ACTION, ZERO

_ROWS = 512
_CELLS = 4096


@inline
def _cell(group: int, change: int) -> int:
    return (unsigned(group) * unsigned(0x9E3779B97F4A7C15) + unsigned(change) * unsigned(0xBF58476D1CE4E5B9)) >> unsigned(52)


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


def changes_of(contexts: np.ndarray, place: int, reference: int, wraps: bool, size: int) -> np.ndarray:
    changes = contexts[place] - contexts[reference]
    return changes % size if wraps else changes


def own_reference(contexts: np.ndarray, place: int, own: int, size: int) -> tuple[int, bool]:
    """A factor wraps if a change down is a change up that has gone round."""
    changes = np.unique(contexts[place] - contexts[own])
    return own, len(np.unique(changes % size)) < len(changes)


def likely_references(sample: Sample, place: int, own: int, others: list[int], size: int) -> list[tuple[int, bool]]:
    """The best three, as (reference, wraps). A quick look ranks them, since a tree for each would take too long."""
    contexts = sample.contexts
    if np.array_equal(contexts[place], contexts[own]):
        return [(own, False)]
    choices = [own_reference(contexts, place, own, size), (ZERO, False), *((other, False) for other in others)]
    choices = [(own, False), *choices] if choices[0][1] and size > 2 else choices
    sample.work += 30_000 + len(choices) * (6000 + 20 * min(contexts.shape[1], _ROWS))
    few, tally = contexts[:, :: 1 + contexts.shape[1] // _ROWS], np.zeros((2, _CELLS))
    groups = few[[ZERO, ACTION, own, own]]

    def evidence(choice: tuple[int, bool]) -> float:
        groups[-1] = few[choice[0]]
        return round(_evidence(changes_of(few, place, *choice, size), np.ascontiguousarray(groups), 1 / size, tally), 6)

    return sorted(choices, key=evidence, reverse=True)[:3]
