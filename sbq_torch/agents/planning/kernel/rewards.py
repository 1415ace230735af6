"""How to split a reward between terms that add up and a tree of what they leave."""

import math
from typing import Any, NamedTuple

import numpy as np

from .additive import additive_terms, sum_of_terms
from .predictors import leaf_means
from .sample import Sample, Tree
from .trees import ACTION, TERM, ZERO, Difference

_ACTION = ACTION, ZERO
_QUIETEST = 0.05  # as a share of the mean variance: a quiet leaf may only have been lucky so far


class Explanation(NamedTuple):
    bic: float
    terms: Any
    columns: list[Difference]  # that the tree could split on
    tree: Tree
    left: np.ndarray  # the rewards less the terms, and their sums of squares
    variances: np.ndarray | None  # of the noise, by row


def _squared_errors(sample: Sample, tree: Tree, values: np.ndarray) -> np.ndarray:
    return (values[:, 0] - leaf_means(sample, tree, values[:, 0])[tree.leaves]) ** 2 + values[:, 1] / sample.counts


def _variances(sample: Sample, values: np.ndarray, negligible: float, columns: list[Difference]) -> np.ndarray:
    """Costs are often far noisier in some states than in others. Judged by the mean noise, luck there looks real."""
    squares = _squared_errors(sample, sample.tree(columns, values=values, negligible=negligible), values)
    tree = sample.tree(columns, values=np.column_stack([np.sqrt(squares), 0 * squares]), negligible=negligible)
    least = _QUIETEST * np.average(squares, weights=sample.counts) + negligible**2 + 1e-150
    return np.maximum(leaf_means(sample, tree, squares), least)[tree.leaves]


def explain_rewards(
    sample: Sample,
    values: np.ndarray,
    negligible: float,
    columns: list[Difference],
    plain: list[Difference],
    states: np.ndarray | None,
) -> Explanation:
    """The best by BIC. Terms use the `plain` columns. A noisy reward comes with a number for each row's state."""
    count, variances = sample.counts.sum(), None if states is None else _variances(sample, values, negligible, columns)
    trust = np.ones(len(values)) if variances is None else variances.min() / variances

    def explained(terms: Any, allowed: list[Difference]) -> Explanation:
        left = np.column_stack([values[:, 0] - sum_of_terms(sample, terms), values[:, 1]])
        tree = sample.tree(allowed, values=left, negligible=negligible, variances=variances)
        variance = (trust * sample.counts) @ _squared_errors(sample, tree, left) / count + negligible**2 + 1e-300
        size = (len(terms) + len(tree.nodes) / 2) * math.log(count * (1 + len(columns)) ** 2)
        return Explanation(count * math.log(variance) + size, terms, allowed, tree, left, variances)

    found = [explained(np.zeros(0, TERM), columns)]
    most = len(plain) + len(found[0].tree.nodes)
    if len(found[0].tree.nodes) <= 3 or not plain:
        return found[0]
    if states is not None and _ACTION in plain:
        # A policy ties its actions to the states, so only actions taken in the same state show what they cost.
        costs = additive_terms(sample, [_ACTION], values, trust, np.unique(states, return_inverse=True)[1], most)
        found.append(explained(costs, [column for column in columns if column != _ACTION]))
    base, leaves = min(found, key=_bic), np.zeros(len(values), np.int64)
    plain = [column for column in plain if column in base.columns]
    for _ in range(2 if plain else 0):  # the second time, the terms need not do the tree's part
        terms = additive_terms(sample, plain, base.left, trust, leaves, most)
        if not 0 < len(terms) < most:
            break
        found.append(explained(np.concatenate([base.terms, terms]), base.columns))
        leaves = found[-1].tree.leaves
        if not leaves.any():
            break
    # Without noise, terms that are not nearly exact only turn a few values into many.
    best = min(found, key=_bic)
    return best if states is not None or best.bic < found[0].bic - count else found[0]


def _bic(explanation: Explanation) -> float:
    return explanation.bic
