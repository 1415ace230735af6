"""A metric within a radius, reduced to the small integer tables that compiled code walks."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError, whole
from sbq_torch.settings.plain import float_array, per_axis
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.metric import ANY, Metric

MAX_VALUES = 4096  # of a factor that is broadcast across, and states under a Python metric
MAX_DISTANCES = 2048  # distinct ones within the radius
_TOLERANCE = 1e-11
_BRANCHES = 8  # a must-be-equal factor is compared in digits of this base, which keeps the search tree narrow
SOURCE, DIVISOR, SIZE, FIRST_COST = range(4)
WHOLE_STATE = -1
_ROUNDED_GAPS = 32  # per radius


class Geometry(NamedTuple):
    """A metric within a radius. Distances are stored as ranks into `distances`, and -1 is out of reach."""

    parts: np.ndarray  # [parts, 4]: each compares (source factor // divisor) % size, by a table of costs
    costs: np.ndarray  # the parts' square tables of ranks, end to end
    sums: np.ndarray  # [rank, rank] -> the rank of the two combined
    distances: np.ndarray
    patterns: np.ndarray  # [1 + excluded, parts]; the first matches every state


def lacks_structure(metric: Any, labels: np.ndarray) -> bool:
    """Whether the metric has nothing to go by: one unordered factor, in which all states are equally far apart."""
    bare = len(labels) == 1 and bool(labels[0])
    return bare and isinstance(metric, Metric) and metric.kind in ("auto", "hamming") and metric.tables is None


def is_plain(metric: Any) -> bool:
    """Whether a metric is "auto", and says nothing of its own about which states are alike."""
    return not names_levels(metric) and metric.kind == "auto" and metric.weights is None


def names_levels(metric: Any) -> bool:
    """Whether a metric goes by each factor's number of levels, which therefore must not change."""
    return callable(metric) or metric.tables is not None or len(metric.excluded) > 0


def build_geometry(metric: Any, factors: Factors, radius: float, fitted: np.ndarray, labels: np.ndarray) -> Geometry:
    """`fitted` marks the factors whose cuts came from data, and `labels` those whose levels have no order."""
    if callable(metric):
        parts, power = [((WHOLE_STATE, 1), _all_distances(metric, factors))], 1
        excluded = np.empty((0, len(factors.sizes)), dtype=np.int64)
    else:
        power = 2 if metric.kind == "euclidean" else 1
        parts, excluded = _parts(metric, factors, radius, fitted, labels), _patterns(metric, factors)
    reach = radius**power + _TOLERANCE
    totals = np.zeros(1)
    for _, table in parts:
        totals = np.add.outer(totals, _distinct(table[table <= radius + _TOLERANCE] ** power))
        totals = _distinct(totals[totals <= reach])

    def ranks(costs: np.ndarray) -> np.ndarray:
        rank = np.searchsorted(totals, costs - _TOLERANCE).astype(np.int16)
        rank[rank == len(totals)] = -1
        return rank

    firsts = np.cumsum([0, *(table.size for _, table in parts)])
    layout = np.array([(*key, len(table), first) for (key, table), first in zip(parts, firsts, strict=False)])
    levels = excluded[:, layout[:, SOURCE]]
    patterns = np.where(levels == ANY, ANY, levels // layout[:, DIVISOR] % layout[:, SIZE])
    return Geometry(
        parts=layout,
        costs=np.concatenate([ranks(table.ravel() ** power) for _, table in parts]),
        sums=ranks(np.add.outer(totals, totals)),
        distances=totals ** (1 / power),
        patterns=np.ascontiguousarray(np.vstack([np.full(len(parts), ANY), patterns])),
    )


def _distinct(values: np.ndarray) -> np.ndarray:
    values = np.unique(values)
    values = values[np.diff(values, prepend=-1.0) > _TOLERANCE]
    if len(values) > MAX_DISTANCES:
        raise InputError(
            f"the neighbourhood has over {MAX_DISTANCES:,} distinct distances; lower the radius or round the metric"
        )
    return values


def _parts(
    metric: Metric, factors: Factors, radius: float, fitted: np.ndarray, labels: np.ndarray
) -> list[tuple[tuple[int, int], np.ndarray]]:
    count = len(factors.sizes)
    weights = per_axis("the metric's weights", 1 if metric.weights is None else metric.weights, count)
    tables = [None] * count if metric.tables is None else metric.tables
    if (weights < 0).any() or not isinstance(tables, Sequence | np.ndarray) or len(tables) != count:
        raise InputError(f"a metric needs weights of 0 or more, and any tables one per factor ({count})")
    exact, graded, entries = [], [], 0
    for axis, (size, weight) in enumerate(zip(factors.sizes, weights, strict=True)):
        if weight == math.inf or lacks_structure(metric, labels):
            equal = np.where(np.eye(_BRANCHES, dtype=bool), 0.0, math.inf)
            places = range(max(1, -(-(size - 1).bit_length() // (_BRANCHES.bit_length() - 1))))
            exact += [((axis, _BRANCHES**place), equal) for place in places]
            continue
        entries += size**2
        if entries > MAX_VALUES**2:
            raise InputError(
                f"the neighbourhood is too large at factor {axis}, which has {size:,} values: squared sizes may add "
                f"up to {MAX_VALUES:,}**2; split the factor, or give it the weight inf (must be equal)"
            )
        kind = "hamming" if metric.kind == "auto" and labels[axis] else metric.kind
        gaps = _gaps(kind, factors, axis) if tables[axis] is None else float_array("a table", tables[axis])
        _check_table(gaps, size, f"the metric's table for factor {axis}")
        gaps = gaps * weight if weight else np.zeros_like(gaps)
        if fitted[axis] and radius and metric.kind in ("manhattan", "euclidean"):
            gaps = np.round(gaps * (_ROUNDED_GAPS / radius)) * (radius / _ROUNDED_GAPS)  # or all would be distinct
        graded.append(((axis, 1), gaps))
    return exact + graded  # exact parts prune the search most, so they go first


def _gaps(kind: str, factors: Factors, axis: int) -> np.ndarray:
    if kind == "hamming":
        return 1 - np.eye(factors.sizes[axis])
    positions = np.arange(float(factors.sizes[axis])) if kind == "auto" else factors.centres(axis)
    return np.abs(np.subtract.outer(positions, positions))


def _check_table(table: np.ndarray, size: int, name: str) -> None:
    if table.shape != (size, size):
        raise InputError(f"{name} needs shape {(size, size)}, not {table.shape}")
    if not (table >= 0).all() or table.diagonal().any() or not np.array_equal(table, table.T):
        raise InputError(f"{name} must be symmetric, never negative or NaN, and 0 from a state to itself")


def _patterns(metric: Metric, factors: Factors) -> np.ndarray:
    if (given := float_array("excluded", metric.excluded)).size and given.ndim != 2:
        raise InputError(f"excluded must be a list of patterns, such as [[0, -1]], not {metric.excluded!r:.60}")
    patterns = np.full((len(metric.excluded), len(factors.sizes)), ANY)
    for row, pattern in enumerate(metric.excluded):
        if len(pattern) != len(factors.sizes):
            raise InputError(f"excluded pattern {row} needs {len(factors.sizes)} entries, not {len(pattern)}")
        name = f"an entry of excluded pattern {row}"
        patterns[row] = [whole(name, level, ANY, size - 1) for level, size in zip(pattern, factors.sizes, strict=True)]
        earlier = patterns[:row]
        if ((earlier == patterns[row]) | (earlier == ANY) | (patterns[row] == ANY)).all(axis=1).any():
            raise InputError(f"excluded pattern {row} overlaps an earlier one; each state may match only one")
    return patterns


def _all_distances(metric: Callable[[Any, Any], float], factors: Factors) -> np.ndarray:
    """Call a Python metric on every pair of states, so that training never has to."""
    if factors.states > MAX_VALUES:
        raise InputError(
            f"a Python metric is called on every pair of states, so it allows {MAX_VALUES:,} states, not "
            f"{factors.states:,}; use Metric(weights=..., tables=...), which has no such limit"
        )
    centres = itertools.product(*map(factors.centres, range(len(factors.sizes))))
    states = [factors.axes.value(np.array(vector)) for vector in centres]
    table = np.zeros((len(states), len(states)))
    for row, state in enumerate(states):
        table[row, row:] = table[row:, row] = [metric(state, other) for other in states[row:]]
    table[-1] = [metric(states[-1], other) for other in states]  # one row both ways round, to catch asymmetry
    _check_table(table, len(states), "the metric function")
    return table
