"""What the logged policy does in any state, and so which actions the log supports there."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster.vq import vq

from sbq_torch.agents.caution import CHILD, Caution, Cells
from sbq_torch.agents.planning.fading import beta_of
from sbq_torch.agents.planning.kernel.cells import groups
from sbq_torch.agents.planning.kernel.sample import Sample
from sbq_torch.agents.planning.kernel.trees import ZERO
from sbq_torch.errors import InputError
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.factors import Factors

from .rows import Log, distinct

MAX_PAIRS = 2**24
_BINS = 128  # for a Box axis
_MOST_ROWS, _MOST_FACTORS = 200_000, 256  # on which to grow a tree
_LARGEST_WEIGHTS = (1, 8)  # in each sum of factors that it may split on
_CLOUD_ENTRIES, _CLOUD_DIRECTIONS = 500_000, 32
_FEWEST_ROWS = 3  # of an action in a leaf, for it to be supported in the leaf's other states
_KINDS_OF_ACTION, _CLUSTERING_ROUNDS = 16, 10  # in a Box; twice as many kinds with several axes


class Doubt(NamedTuple):
    """The errors of fitted values."""

    noise: float = 0.0  # their standard error, if all the rows near a state had one action
    misfit: float = 0.0  # what would be left with endless rows


class Habits(NamedTuple):
    """A choice is a finite action, or a kind of action in a Box."""

    cells: Cells
    find: Callable[[np.ndarray], np.ndarray]  # vectors -> their cells
    shares: np.ndarray  # [cells, choices]: how often the logged policy makes each
    supported: np.ndarray  # likewise
    choices: np.ndarray  # [cells, choices, axes] in a Box: the mean of the actions of each kind
    visits: np.ndarray  # [states with a cell, choices]
    whitening: np.ndarray  # see `caution.remoteness`
    made: np.ndarray  # by row of the log, its choice

    def penalties(self, doubt: Doubt, cells: Any = slice(None)) -> np.ndarray:
        """How much more than the usual choice luck may favour each. Infinite without support."""
        supported, usual = self.supported[cells], self.shares[cells].max(axis=1, keepdims=True)
        shares = np.where(supported, self.shares[cells], usual)
        errors = doubt.noise * (shares**-0.5 - usual**-0.5) + doubt.misfit * (1 - shares / usual)
        return np.where(supported, luck(shares.shape[1]) * errors, np.inf)

    def caution(self, doubt: Doubt, unit: float) -> Caution:
        return Caution(self.cells, -unit * self.penalties(doubt), self.choices, self.visits, self.whitening)


def luck(choices: int) -> float:
    """About the most standard errors by which chance favours one of this many choices."""
    return math.sqrt(2 * math.log(max(choices, 3)))


def even_factors(axes: Axes, obs: np.ndarray) -> Factors:
    """Box axes cut into bins that hold about equally many rows."""
    cuts = []
    for discrete, column in zip(axes.discrete, obs[: 100 * _BINS].T, strict=True):
        levels, counts = np.unique(column[: 0 if discrete else None], return_counts=True)
        crossed = np.diff(np.cumsum(counts) * _BINS // len(column), prepend=0)[:-1] > 0
        cuts.append((levels[:-1] / 2 + levels[1:] / 2)[crossed | (len(levels) <= _BINS)])
    return Factors(axes, cuts)


def tree_for(factors: Factors, digits: np.ndarray, classes: np.ndarray, counts: np.ndarray, size: int) -> Cells:
    """The leaves of a tree that predicts the classes, with every split that the evidence pays for."""
    digits, classes, counts = digits[:_MOST_ROWS], classes[:_MOST_ROWS], counts[:_MOST_ROWS]
    heeded = np.sort(np.argsort(-digits.std(axis=0), kind="stable")[:_MOST_FACTORS])
    sums = np.zeros((len(_LARGEST_WEIGHTS), digits.shape[1]), np.int64)
    sums[:, heeded] = _whole_slopes(digits[:, heeded], classes, counts)
    columns = np.append(heeded, digits.shape[1] + np.arange(len(sums)))
    sample = Sample(np.column_stack([0 * classes, digits[:, heeded], digits @ sums.T]), counts, counts)
    offered = sample.add_columns([(1 + at, ZERO) for at in range(len(columns))])
    found = sample.tree(offered, np.unique(classes, return_inverse=True)[1], size).nodes
    nodes = np.column_stack([columns[found["plus"] - 1], found["low"], found["high"], found["child"]])
    leaves, whole = np.flatnonzero(found["child"] == 0), np.iinfo(np.int64)
    nodes[leaves, :CHILD], nodes[leaves, CHILD] = (0, whole.min, whole.max), leaves
    return Cells(factors, digits[:0], sums, nodes)


def _whole_slopes(digits: np.ndarray, classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Rules of thumb often go by a sum, such as the stock on hand and on order, which single splits follow badly."""
    roots = np.sqrt(counts)
    centred = roots[:, None] * (digits - np.average(digits, axis=0, weights=counts))
    slopes = np.linalg.lstsq(centred.T @ centred, (roots * classes) @ centred)[0]
    return np.outer(_LARGEST_WEIGHTS, slopes / (np.abs(slopes).max() or 1.0)).round()


def tally(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], weights: np.ndarray | None = None
) -> np.ndarray:
    return np.bincount(rows * shape[1] + columns, weights, shape[0] * shape[1]).reshape(shape)


def require_room(states: int, actions: int) -> None:
    if states * actions > MAX_PAIRS:
        raise InputError(
            f"the log has {states:,} states of {actions:,} actions each, and a table from a log takes at most "
            f"{MAX_PAIRS:,} pairs; use QMeasure, or coarser states"
        )


def _kinds_of(actions: Actions, codes: np.ndarray) -> tuple[np.ndarray, int]:
    """Cluster the actions in a Box. SciPy's own k-means would warn of the empty clusters that few actions leave."""
    points = codes / np.maximum(actions.axes.high - actions.axes.low, 1e-300)
    sample = points[:10_000]
    centres = distinct(sample)[0][: _KINDS_OF_ACTION * min(actions.axes.size, 2)]
    for _ in range(_CLUSTERING_ROUNDS):
        nearest = vq(sample, centres)[0]
        centres = np.array([sample[nearest == kind].mean(axis=0) for kind in np.unique(nearest)])
    return vq(points, centres[np.argsort(centres.sum(axis=1))])[0].astype(np.int64), len(centres)


def habits_of(log: Log, actions: Actions, factors: Factors, by_state: bool) -> Habits:
    """A state's shares are its own counts plus its leaf's shares, which fade. Without `by_state`, only leaves count."""
    made, width = _kinds_of(actions, log.actions) if actions.continuous else (log.actions, actions.count)
    states, (of_row,) = distinct(factors.digits(log.obs))
    pairs, pair_of_row = groups(of_row * width + made)
    counts = np.bincount(pair_of_row)
    tree = tree_for(factors, states[of_row[pairs]], made[pairs], counts, width)
    require_room(len(tree.nodes), width)
    leaves = tree.finder()(factors.observations(states))
    in_leaf = tally(leaves[of_row], made, (len(tree.nodes), width))
    in_leaf[in_leaf.sum(axis=1) == 0] = np.bincount(made, minlength=width)  # the nodes that are no leaves
    shares = in_leaf / in_leaf.sum(axis=1, keepdims=True)
    supported = in_leaf >= np.minimum(_FEWEST_ROWS, in_leaf.max(axis=1, keepdims=True))
    cells, visits, cell_of_row = tree, np.zeros((0, width), np.int64), leaves[of_row]

    if by_state and len(states) * width <= MAX_PAIRS:
        cells, visits, cell_of_row = tree._replace(states=states), tally(of_row, made, (len(states), width)), of_row
        varies, totals = len(pairs) > len(states), visits.sum(axis=1, keepdims=True)
        beta = beta_of(of_row[pairs], counts, shares[leaves[of_row[pairs]], made[pairs]]) if varies else 0.0
        shares = np.vstack([(visits + beta * shares[leaves]) / (totals + beta), shares])
        supported = np.vstack([(visits > 0) | (supported[leaves] & (totals <= beta)), supported])

    choices = np.zeros((0, width, actions.axes.size))
    if actions.continuous:
        choices = _mean_actions(log.actions, made, leaves[of_row], (len(tree.nodes), width))
        own = _mean_actions(log.actions, made, cell_of_row, visits.shape) if len(visits) else choices[:0]
        choices = np.vstack([np.where(visits[..., None] > 0, own, choices[leaves[: len(visits)]]), choices])
        choices = np.where(actions.axes.discrete, choices.round(), choices).clip(actions.axes.low, actions.axes.high)
    return Habits(cells, cells.finder(), shares, supported, choices, visits, _whitening(log.obs), made)


def _whitening(obs: np.ndarray) -> np.ndarray:
    sample = obs[: max(_CLOUD_ENTRIES // obs.shape[1], _CLOUD_DIRECTIONS * 10)]
    centre, spread = sample.mean(axis=0), np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), np.inf)
    _, sizes, directions = np.linalg.svd((sample - centre) / spread / math.sqrt(len(sample)), full_matrices=False)
    weights = (directions / sizes.clip(0.01)[:, None] / spread)[:_CLOUD_DIRECTIONS]
    return np.column_stack([weights, -weights @ centre])


def _mean_actions(codes: np.ndarray, made: np.ndarray, cells: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """[cells, kinds, axes]. Where a cell has none of a kind, the mean of all cells stands in."""
    sums = np.stack([tally(cells, made, shape, column) for column in codes.T], axis=-1)
    counts = tally(cells, made, shape)[..., None]
    return np.where(counts > 0, sums / counts.clip(1), sums.sum(axis=0) / counts.sum(axis=0).clip(1))
