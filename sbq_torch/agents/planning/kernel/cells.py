"""Cells: the transitions that agree on a few columns, whatever the other columns say.

A tree finds rules, such as "north lowers the row". A cell remembers exceptions, such as one wall, and shares them with
every state that differs only in factors that do not matter.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import Packed, inline, native

from .sample import Sample, Tree
from .trees import ACTION, ZERO, Difference, key_factor, slot_for

_BETAS = np.geomspace(0.1, 1000, 9)
_ROUGH_BETAS = np.array([0.5, 30.0])
Gains = Callable[[np.ndarray, Any, np.ndarray], np.ndarray]  # the evidence for cells, from keys, rows and betas
_ROWS = 2000  # for choosing the columns of a noisy target


def new_slots(count: int) -> np.ndarray:
    return np.zeros((2 << count.bit_length(), 2), np.int64)


@native
def fill_slots(slots: np.ndarray, keys: np.ndarray, entries: np.ndarray) -> None:
    """Where a key is there already, its entry is written back to `entries`."""
    for at in range(len(keys)):
        slot = slot_for(slots, keys[at])
        if slots[slot, 1]:
            entries[at] = slots[slot, 1]
        slots[slot, 0], slots[slot, 1] = keys[at], entries[at]


def first_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the first with the same key."""
    entries = np.arange(1, len(keys) + 1)
    fill_slots(new_slots(len(keys)), keys, entries)
    return entries - 1


def groups(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each key, and the position among those of each row's key."""
    first = first_rows(keys)
    is_first = first == np.arange(len(first))
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[first]


def is_function(keys: np.ndarray, values: np.ndarray, negligible: float = 0.0) -> bool:
    """Whether rows with the same key have the same value."""
    return bool(np.abs(values - values[first_rows(keys)]).max() <= negligible)


def keys_of(sample: Sample, differences: list[Difference]) -> np.ndarray:
    keys = np.zeros(len(sample.counts), np.int64)
    for plus, minus in differences:
        keys += key_factor(plus, minus) * (sample.contexts[plus] - sample.contexts[minus])
    sample.work += (3000 + 2 * len(keys)) * len(differences)
    return keys


def fewest_columns(
    sample: Sample, choices: list[Difference], values: np.ndarray, negligible: float
) -> list[Difference]:
    """For a target without noise: drop the choices in order, for as long as no cell then holds two values.

    Two factors, such as a position and a goal, are then replaced by their difference where that is enough.
    """
    kept, keys = list(choices), keys_of(sample, choices)

    def replace(old: list[Difference], new: list[Difference]) -> None:
        nonlocal keys
        merged = keys - keys_of(sample, old) + keys_of(sample, new)
        sample.work += 10_000 + 10 * len(keys)
        if is_function(merged, values, negligible):
            keys, kept[:] = merged, [choice for choice in kept if choice not in old] + new

    for choice in choices:
        replace([choice], [])
    for first, second in itertools.combinations(sorted(kept), 2):
        if first[1] == second[1] == ZERO and first in kept and second in kept and (first[0], second[0]) in sample.known:
            replace([first, second], [(first[0], second[0])])
    return kept


class _Draws(NamedTuple):
    cells: np.ndarray  # by row, as the first row in each
    outcomes: np.ndarray  # likewise, of the same cell and class
    counts: np.ndarray
    chances: np.ndarray  # under the tree
    tally: np.ndarray  # scratch


@inline
def _log_rising(start: float, count: float) -> float:
    return math.log(start) if count == 1 else math.lgamma(start + count) - math.lgamma(start)


@native
def _gains(draws: _Draws, betas: np.ndarray, gains: np.ndarray) -> None:
    """The evidence that cells are Dirichlet draws round their leaf's chances, against being just like the leaf."""
    in_cell, in_outcome = draws.tally[0], draws.tally[1]
    for row in range(len(draws.counts)):
        in_cell[draws.cells[row]] += draws.counts[row]
        in_outcome[draws.outcomes[row]] += draws.counts[row]
    for row in range(len(draws.counts)):
        for at in range(len(betas) if in_outcome[row] and in_cell[draws.cells[row]] > 1 else 0):
            gains[at] += _log_rising(betas[at] * draws.chances[row], in_outcome[row])
            gains[at] -= in_outcome[row] * math.log(draws.chances[row])
            gains[at] -= _log_rising(betas[at], in_cell[row]) if in_cell[row] else 0.0


def class_gains(sample: Sample, classes: np.ndarray, chances: np.ndarray) -> Gains:
    def gains(keys: np.ndarray, rows: Any, betas: np.ndarray) -> np.ndarray:
        groups = first_rows(keys), first_rows(keys + key_factor(ZERO, ZERO) * classes[rows])
        found = np.zeros(len(betas))
        _gains(Packed(_Draws(*groups, sample.counts[rows], chances[rows], np.zeros((2, len(keys))))), betas, found)
        return found

    return gains


def mean_gains(sample: Sample, errors: np.ndarray, squares: np.ndarray, variances: np.ndarray) -> Gains:
    """Cells' means are normal round their leaf's. No cell counts as quieter than its leaf, or than its own errors."""

    def gains(keys: np.ndarray, rows: Any, betas: np.ndarray) -> np.ndarray:
        cells, counts = first_rows(keys), sample.counts[rows]
        sums = np.array(
            [np.bincount(cells, counts * part) for part in (1, errors[rows], squares[rows], variances[rows])]
        )
        count, error, own, leaf = sums[:, sums[0] > 1]
        scores, ratios = error**2 / np.maximum(np.maximum(own, leaf), 1e-300), count / betas[:, None]
        return 0.5 * (scores * ratios / (1 + ratios) - np.log1p(ratios)).sum(axis=1)

    return gains


def likeliest_columns(
    sample: Sample, tree: Tree, choices: list[Difference], gains: Gains
) -> tuple[list[Difference], float]:
    """For a noisy target: the choices that best cut up its tree's leaves, and their beta. There may be none."""
    # A pair's rows are taken or left together, or its one outcome that was taken would look like the only one.
    pairs = first_rows(keys_of(sample, choices))
    rows = np.flatnonzero(pairs % (1 + len(pairs) // _ROWS) == 0)
    price = math.log(1 + len(choices))
    keys = {choice: keys_of(sample, [choice])[rows] for choice in choices}

    @functools.cache
    def merit(columns: frozenset[Difference]) -> float:
        sample.work += 25_000 + 40 * len(tree.leaves[rows])
        summed = sum((keys[column] for column in columns), tree.leaves[rows])
        return (
            gains(summed, rows, _ROUGH_BETAS).max() - price * len(columns - tested) - 0.1 * len(columns)
            if columns
            else 0
        )

    tested = frozenset(tree.columns).intersection(choices)
    with_action = [frozenset({(ACTION, ZERO), choice}) for choice in choices if (ACTION, ZERO) in keys]
    kept = max([frozenset(), tested, *with_action], key=merit)
    while (best := max([kept, *(kept ^ {choice} for choice in choices)], key=merit)) != kept:
        kept = best
    if not kept:
        return [], math.inf
    by_beta = gains(tree.leaves + keys_of(sample, sorted(kept)), slice(None), _BETAS)
    sample.work += 100_000 + 60 * len(sample.counts)
    return sorted(kept), _BETAS[by_beta.argmax()]
