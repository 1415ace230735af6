"""The part of a reward that adds up over the factors, which a tree could only list case by case."""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import Packed, native

from .sample import Sample
from .trees import TERM, Difference

_MOST_LEVELS = 32  # a column with more gets a slope only
_MOST_CANDIDATES = 400
_NEGLIGIBLE = 1e-10  # of a sum of squares


class _Design(NamedTuple):
    """The candidate terms are each column's slope, then its single levels. The reward itself comes last."""

    codes: np.ndarray
    columns: np.ndarray
    first_level: np.ndarray  # by column, or -1
    counts: np.ndarray
    rewards: np.ndarray
    leaves: np.ndarray
    products: np.ndarray  # written: [terms, terms], on one side of the diagonal
    sums: np.ndarray  # written: [leaves, terms]
    places: np.ndarray  # scratch: a row's terms that are not 0
    entries: np.ndarray


@native
def _accumulate(design: _Design) -> None:
    places, entries, width = design.places, design.entries, len(design.columns)
    for row in range(len(design.counts)):
        used = width
        for at in range(width):
            code = design.codes[design.columns[at], row]
            places[at], entries[at] = at, code
            if design.first_level[at] >= 0:
                places[used], entries[used], used = design.first_level[at] + code, 1.0, used + 1
        places[used], entries[used] = len(design.products) - 1, design.rewards[row]
        for first in range(used + 1):
            weighted, products = design.counts[row] * entries[first], design.products[places[first]]
            design.sums[design.leaves[row], places[first]] += weighted
            for second in range(first + 1 if weighted else 0):
                products[places[second]] += weighted * entries[second]


def _stepwise(products: np.ndarray, noise: float, total: float, count: float, most: int) -> tuple[np.ndarray, int]:
    """Add and remove terms while the BIC improves, by the sweep operator. Return their weights, and the steps taken."""
    chosen, sizes = np.zeros(len(products) - 1, bool), products.diagonal()[:-1].copy()
    ratio = math.expm1((math.log(count) + 2 * math.log(len(products))) / count)
    floor, steps = noise + _NEGLIGIBLE * total, 0
    while steps < 2 * most:
        left, diagonal = floor + max(products[-1, -1], 0), products.diagonal()[:-1]
        usable = chosen | (diagonal > 1e-8 * sizes + 1e-8)
        effects = products[-1, :-1] ** 2 / np.where(usable, np.abs(diagonal), np.inf)
        term = np.where(chosen, effects, np.inf).argmin()
        if not (chosen[term] and effects[term] < ratio * left):
            term = np.where(chosen, 0, effects * (1 - 1e-9) ** np.arange(len(effects))).argmax()
            if chosen[term] or effects[term] <= ratio * max(left - effects[term], floor):
                break
        column, pivot, steps = products[term].copy(), products[term, term], steps + 1
        products -= np.outer(column, column / pivot)
        products[term] = products[:, term] = column / abs(pivot)
        products[term, term], chosen[term] = -1 / pivot, not chosen[term]
    return np.where(chosen, products[-1, :-1], 0.0), steps


def additive_terms(
    sample: Sample, columns: list[Difference], values: np.ndarray, trust: np.ndarray, leaves: np.ndarray, most: int
) -> Any:
    """The terms that best explain how the rewards differ within leaves. `trust` weights the rows."""
    plus, minus, lowest, shift, levels = sample.tests[sample.places(columns)].T
    listed = np.where((levels > 2) & (levels <= _MOST_LEVELS), levels, 0)
    listed[np.cumsum(listed) > _MOST_CANDIDATES] = 0
    ends, counts = len(columns) + np.cumsum(listed), sample.counts * trust
    size, rewards = ends[-1] + 1, values[:, 0] - np.average(values[:, 0], weights=counts)
    written = np.zeros((size, size)), np.zeros((leaves.max() + 1, size))
    scratch = np.zeros(2 * len(columns) + 1, np.int64), np.zeros(2 * len(columns) + 1)
    first_level = np.where(listed, ends - listed, -1)
    _accumulate(
        Packed(_Design(sample.codes, sample.places(columns), first_level, counts, rewards, leaves, *written, *scratch))
    )
    products, sums = written
    between_leaves = sums.T @ (sums / np.maximum(np.bincount(leaves, counts), 1e-300)[:, None])
    products = products + np.tril(products, -1).T - between_leaves
    weights, steps = _stepwise(products, trust @ values[:, 1], counts @ rewards**2, sample.counts.sum(), most)
    sample.work += 100_000 + len(counts) * len(columns) ** 2 + (steps + 2) * (20_000 + size**2)

    terms = np.zeros(size - 1, TERM)
    column = np.append(np.arange(len(columns)), np.repeat(np.arange(len(columns)), listed))
    terms["plus"], terms["minus"], terms["linear"] = plus[column], minus[column], np.arange(size - 1) < len(columns)
    terms["level"] = lowest[column] + np.arange(size - 1) - first_level[column]
    terms["weight"] = weights / 2.0 ** shift[column]
    return terms[weights != 0]


def sum_of_terms(sample: Sample, terms: Any) -> np.ndarray:
    values = sample.contexts[terms["plus"]] - sample.contexts[terms["minus"]]
    return (
        terms["weight"][:, None] * np.where(terms["linear"][:, None], values, values == terms["level"][:, None])
    ).sum(0)
