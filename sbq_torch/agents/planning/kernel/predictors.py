"""One target's predictor: a tree, and over it the cells that have been seen."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from .cells import class_gains, fewest_columns, groups, keys_of, likeliest_columns, mean_gains
from .sample import Sample, Tree
from .trees import NODE, OUTCOME, ZERO, Difference

_MOST_UNTESTED = 10  # errors of a tree that are taken for exceptions without any evidence
_LEAST_DOUBT = 0.1  # of a cell not yet seen: however well a rule has held, walls and doors are exceptions
_WELL_FILLED_BETA = 5.0
_WIDE = 64  # levels
_MOST_MIXED = 2**20  # cells times classes


class Predictor(NamedTuple):
    nodes: Any  # the tree's, and then one for each cell
    outcomes: Any
    columns: list[Difference]  # that make a cell
    keys: np.ndarray  # of the cells
    hits: np.ndarray | float = 1.0  # by row: the chance that its class would have had without the row itself


class Cells(NamedTuple):
    columns: list[Difference]
    keys: np.ndarray
    firsts: np.ndarray  # by cell: a row in it
    of_row: np.ndarray


def _cells(sample: Sample, tree: Tree, columns: list[Difference]) -> Cells:
    keys = tree.leaves + keys_of(sample, columns)
    firsts, of_row = groups(keys)
    return Cells(columns, keys[firsts], firsts, of_row)


def _table(groups: np.ndarray, count: int, classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    kinds = classes.max() + 1
    return np.bincount(groups * kinds + classes, weights, count * kinds).reshape(count, kinds)


def _shares(table: np.ndarray) -> np.ndarray:
    return table / np.maximum(table.sum(axis=1, keepdims=True), 1e-300)


def _with_outcomes(nodes: Any, owners: np.ndarray, classes: np.ndarray, chances: np.ndarray) -> Any:
    outcomes, bounds = np.zeros(len(owners), OUTCOME), np.searchsorted(owners, np.arange(len(nodes) + 1))
    outcomes["first_change"], outcomes["chance"] = classes, chances
    nodes["first"], nodes["stop"] = bounds[:-1], bounds[1:]
    return outcomes


def leaf_means(sample: Sample, tree: Tree, values: np.ndarray) -> np.ndarray:
    totals = (np.bincount(tree.leaves, weights, len(tree.nodes)) for weights in (sample.counts * values, sample.counts))
    return next(totals) / np.maximum(next(totals), 1)


def _plain_nodes(sample: Sample, tree: Tree) -> Any:
    tree.nodes["blur"] = 1 / (1 + np.bincount(tree.leaves, sample.counts, len(tree.nodes)))
    return tree.nodes


def noisy_classes(sample: Sample, tree: Tree, choices: list[Difference], classes: np.ndarray) -> Predictor:
    """A cell's chances are its own counts plus its leaf's chances, which fade."""
    nodes, table = _plain_nodes(sample, tree), _table(tree.leaves, len(tree.nodes), classes, sample.support)
    shares, rest = _shares(table), table.sum(axis=1)[tree.leaves] - sample.support
    columns, beta = likeliest_columns(sample, tree, choices, class_gains(sample, classes, shares[tree.leaves, classes]))
    keys, hits = np.zeros(0, np.int64), (table[tree.leaves, classes] - sample.support) / np.maximum(rest, 1)
    if beta < math.inf and len((cells := _cells(sample, tree, columns)).keys) * shares.shape[1] <= _MOST_MIXED:
        leaves, keys = tree.leaves[cells.firsts], cells.keys
        own = _table(cells.of_row, len(keys), classes, sample.counts)
        scatter = (1 - (shares**2).sum(axis=1)) / (1 + beta)
        added = np.zeros(len(keys), NODE)
        added["doubt"] = scatter[leaves] * beta / (beta + own.sum(axis=1))
        added["blur"] = 1 / (1 + beta + own.sum(axis=1))
        added["risk"] = added["doubt"] * max(1 - beta, 0)
        nodes["doubt"], nodes["risk"] = scatter, scatter * max(1 - beta, 0)
        nodes, shares = np.concatenate([nodes, added]), np.vstack([shares, _shares(own + beta * shares[leaves])])
    owners, found = np.nonzero(shares)
    outcomes = _with_outcomes(nodes, owners, found, shares[owners, found])
    return Predictor(nodes, outcomes, columns if len(keys) else [], keys, hits)


def _are_well_filled(sample: Sample, tree: Tree, columns: list[Difference]) -> bool:
    """Whether the cells in common use are fewer than the root of the number of transitions."""
    shares = np.bincount(_cells(sample, tree, columns).of_row, sample.counts) / sample.counts.sum()
    return bool(1 / (shares @ shares) <= math.sqrt(sample.counts.sum()))


def noisy_mean(
    sample: Sample,
    tree: Tree,
    choices: list[Difference],
    values: np.ndarray,
    variances: np.ndarray | None = None,
    causes: Collection[Difference] = (),
) -> Predictor:
    """A cell's mean is that of its own rewards and its leaf's mean, which fades.

    Well-filled cells of the known `causes` are trusted untested: along a policy's way, their noise averages out, and a
    tree's bias does not.
    """
    nodes, keys = _plain_nodes(sample, tree), np.zeros(0, np.int64)
    nodes["value"] = leaf_means(sample, tree, values[:, 0])
    errors = values[:, 0] - nodes["value"][tree.leaves]
    squares = errors**2 + values[:, 1] / sample.counts
    variances = leaf_means(sample, tree, squares)[tree.leaves] if variances is None else variances
    columns, beta = likeliest_columns(sample, tree, choices, mean_gains(sample, errors, squares, variances))
    known = [choice for choice in choices if choice in causes]
    if known and set(columns) <= set(known) and _are_well_filled(sample, tree, known):
        columns, beta = known, min(beta, _WELL_FILLED_BETA)
    if beta < math.inf:
        cells = _cells(sample, tree, columns)
        added, keys = nodes[tree.leaves[cells.firsts]], cells.keys
        counts = np.bincount(cells.of_row, sample.counts)
        added["value"] += np.bincount(cells.of_row, sample.counts * errors) / (counts + beta)
        added["blur"] = 1 / (1 + beta + counts)
        nodes = np.concatenate([nodes, added])
    return Predictor(nodes, np.zeros(0, OUTCOME), columns if len(keys) else [], keys)


def steady(sample: Sample, tree: Tree, choices: list[Difference], **target: Any) -> Predictor | None:
    """For a target that has shown no noise, given as to `Sample.tree`. A cell is certain; the tree guesses the rest.

    There is none if the tree is often wrong, and too few cells have been met twice for noise to have shown.
    """
    values = target["values"][:, 0] if "values" in target else target["classes"]
    negligible, rank = target.get("negligible", 0.0), {column: -at for at, column in enumerate(tree.columns)}
    varies = np.ptp(values) > negligible
    ranked = sorted(choices, key=lambda column: rank.get(column, -len(rank))) if varies else []
    ranked.sort(key=lambda column: sample.levels(column) <= _WIDE)  # a wide column can memorise anything
    columns = fewest_columns(sample, ranked, values, negligible)
    # The tree may test only what the cells know, so that each cell lies in one leaf.
    settled = [
        column
        for column in sample.known
        if {column} <= set(columns) or {(column[0], ZERO), (column[1], ZERO)} <= set(columns)
    ]
    if set(tree.columns) - set(settled):
        tree = sample.tree(settled, **target)
    cells = _cells(sample, tree, columns)
    count, leaves = len(tree.nodes), tree.leaves[cells.firsts]
    classes = np.unique(np.round(values / (negligible or 1)), return_inverse=True)[1]
    alike = np.unique(tree.leaves * (classes.max() + 1) + classes, return_inverse=True)[1]  # the same leaf and value
    rows_alike, cells_alike = (np.bincount(rows)[alike[cells.firsts]] for rows in (alike, alike[cells.firsts]))
    # How unlikely it is that cells would have repeated their values, if those were random draws from their leaves.
    agreements = np.bincount(cells.of_row, sample.counts) - 1
    tested = -(agreements * np.log(rows_alike / np.bincount(tree.leaves)[leaves])).sum()
    usual, order = np.zeros(count, np.int64), np.argsort(cells_alike, kind="stable")
    usual[leaves[order]] = order  # by leaf: a cell with its commonest value
    is_usual = alike == alike[cells.firsts[usual]][tree.leaves]
    if np.count_nonzero(~is_usual) > _MOST_UNTESTED and tested < 2 * len(columns):
        return None
    # By the rule of succession: a leaf's chance of another exception, and a cell's of having been drawn too wide.
    nodes, in_leaf = np.concatenate([tree.nodes, np.zeros(len(leaves), NODE)]), np.bincount(leaves, minlength=count)
    nodes["doubt"] = np.append(1 - cells_alike[usual] / (in_leaf + 1), 1 / (1 + rows_alike)).clip(0, 1)
    nodes["risk"] = nodes["doubt"] * varies
    nodes["doubt"][:count], nodes["doubt"][count:] = np.maximum(nodes["doubt"][:count], _LEAST_DOUBT), 0.0
    predicted, outcomes = values[np.append(cells.firsts[usual], cells.firsts)], np.zeros(0, OUTCOME)
    if "values" in target:
        nodes["value"] = predicted
    else:
        outcomes = _with_outcomes(nodes, np.arange(len(nodes)), predicted, np.ones(len(nodes)))
    sample.work += 100_000 + 60 * len(values)
    if not varies:
        return Predictor(nodes[count:], outcomes, [], np.zeros(0, np.int64))
    hits = is_usual | (np.bincount(cells.of_row)[cells.of_row] > 1)
    return Predictor(nodes, outcomes, cells.columns, cells.keys, hits)
