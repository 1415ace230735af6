"""How values depend on the action: q(s, a) = parts[0] + the other parts times a few basis functions of a.

The parts depend on the state alone, and all actions share the first. Finite actions have cosines over their codes,
which span any values. A Box has Legendre polynomials on each axis and the products of pairs of axes, and its best
action is found one axis at a time.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from sbq_torch.jit import inline, native, outline
from sbq_torch.spaces.actions import Actions

MAX_ACTIONS = 65  # that can all have values of their own. With more, each axis adds a term, and near levels share it
_DEGREES, _MAX_DEGREE = (6, 6, 4, 3, 2), 10  # by the number of axes, and where a narrow bandwidth asks for more
_MAX_PAIRED_AXES = 6
PAIR_SIZE = 3.0  # which gives a product of two axes a variance of 1, like the rest
SCANNED, NEWTON_STEPS, ROUNDS = 17, 3, 3


class ActionBasis(NamedTuple):
    table: np.ndarray  # [actions, parts - 1] for finite actions
    polynomials: np.ndarray  # [degree, powers]: the basis on an axis of a Box, which runs from -1 to 1
    pairs: np.ndarray  # [pairs, 2]: the axes whose products have the last parts
    scan: np.ndarray  # [axes, points]: where the search on each axis starts
    box: np.ndarray  # [(middle, half the range), axes]
    whole: np.ndarray  # per axis, whether it is a discrete part
    powers: np.ndarray  # scratch


def _cosines(actions: Actions, bandwidth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sizes = (actions.count,) if actions.count <= MAX_ACTIONS else actions.sizes
    columns, shares = [], []
    for levels, size, width in zip(np.indices(sizes).reshape(len(sizes), -1), sizes, bandwidth, strict=False):
        waves = np.pi * np.arange(1, min(size, 1 + (MAX_ACTIONS - 1) // len(sizes))) / size
        columns.append(math.sqrt(2) * np.cos(np.outer(levels + 0.5, waves)))
        shares.append(np.exp(-0.5 * (waves * width) ** 2) + 1e-6)
    return np.hstack(columns), np.concatenate(shares)


def action_basis(actions: Actions, bandwidth: np.ndarray | None) -> tuple[ActionBasis, np.ndarray]:
    """Also returns each basis function's share of the prior variance."""
    axes = actions.axes
    half, table, polynomials = (axes.high - axes.low) / 2, np.zeros((0, 0)), np.zeros((0, 1))
    paired = range(axes.size if actions.continuous and axes.size <= _MAX_PAIRED_AXES else 0)
    pairs = np.array([*itertools.combinations(paired, 2)], dtype=np.int64).reshape(-1, 2)
    if actions.continuous:
        wanted = np.where(axes.discrete, 2 * half, 0 if bandwidth is None else half / bandwidth)
        degree = int(np.clip(np.ceil(wanted.max()), _DEGREES[min(axes.size, len(_DEGREES)) - 1], _MAX_DEGREE))
        scaled = np.diag(np.sqrt(2 * np.arange(degree + 1) + 1))[1:]
        polynomials = np.array([np.pad(legendre.leg2poly(row), (0, degree))[: degree + 1] for row in scaled])
        by_degree = [1.0, 0.5, *(0.004 for _ in range(degree - 2))]  # over a short step, values are nearly quadratic
        shares = np.append(np.tile(by_degree, axes.size), np.full(len(pairs), 0.5))
    else:
        table, shares = _cosines(actions, np.zeros(axes.size) if bandwidth is None else bandwidth)
    scan, steps = np.linspace(-1, 1, SCANNED), np.maximum(half, 0.5)[:, None]
    scan = np.where(axes.discrete[:, None], np.round((scan + 1) * half[:, None]) / steps - 1, scan)
    box = np.array([axes.low + half, half])
    basis = ActionBasis(table, polynomials, pairs, scan, box, axes.discrete, np.zeros(polynomials.shape[1]))
    return basis, shares / max(shares.sum(), 1e-300)


@inline
def advantage(basis: ActionBasis, parts: np.ndarray, action: int) -> float:
    total = 0.0
    for part in range(basis.table.shape[1]):
        total += basis.table[action, part] * parts[1 + part]
    return total


@inline
def _evaluate(powers: np.ndarray, point: float) -> tuple[float, float, float]:
    """A polynomial's value, slope and half its curvature, by Horner's rule."""
    value = slope = bend = 0.0
    for power in range(len(powers) - 1, -1, -1):
        value, slope, bend = value * point + powers[power], slope * point + value, bend * point + slope
    return value, slope, bend


@inline
def _peak_on(basis: ActionBasis, axis: int) -> tuple[float, float]:
    """Where the polynomial in `basis.powers` is highest, and its value there. A tie goes to the middle."""
    powers, point = basis.powers, basis.scan[axis, SCANNED // 2]
    best = _evaluate(powers, point)[0]
    for attempt in range(SCANNED + (0 if basis.whole[axis] else NEWTON_STEPS)):
        if attempt < SCANNED:
            trial = basis.scan[axis, attempt]
        else:
            _, slope, bend = _evaluate(powers, point)
            trial = min(max(point - slope / (2 * bend), -1.0), 1.0) if bend < 0 else point
        value = _evaluate(powers, trial)[0]
        if value > best:
            best, point = value, trial
    return point, best


@outline
def peak(basis: ActionBasis, parts: np.ndarray, out: np.ndarray) -> float:
    """Write the best action in a Box, and return its advantage. The first round passes over the pairs."""
    powers, degree, pairs, total = basis.powers, len(basis.polynomials), basis.pairs, 0.0
    first_pair = len(parts) - len(pairs)
    for turn in range(1 + ROUNDS * (len(pairs) > 0)):
        total = 0.0
        for axis in range(len(out)):
            for power in range(len(powers)):
                powers[power] = 0.0
                for part in range(degree):
                    powers[power] += parts[1 + axis * degree + part] * basis.polynomials[part, power]
            pull = 0.0
            for pair in range(len(pairs) if turn else 0):
                if pairs[pair, 0] == axis or pairs[pair, 1] == axis:
                    pull += PAIR_SIZE * parts[first_pair + pair] * out[pairs[pair, 0] + pairs[pair, 1] - axis]
            powers[1] += pull
            out[axis], value = _peak_on(basis, axis)
            total += value - pull * out[axis]
    for pair in range(len(pairs)):
        total += PAIR_SIZE * parts[first_pair + pair] * out[pairs[pair, 0]] * out[pairs[pair, 1]]
    for axis in range(len(out)):
        out[axis] = basis.box[0, axis] + basis.box[1, axis] * out[axis]
    return total


@native
def _find_best(basis: ActionBasis, parts: np.ndarray, allowed: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(parts)):
        best = -math.inf if len(basis.table) else peak(basis, parts[row], out[row, 1:])
        for action in range(len(basis.table)):
            value = advantage(basis, parts[row], action)
            if allowed[row, action] and value > best:
                best, out[row, 1] = value, action
        out[row, 0] = parts[row, 0] + best


def best_of(basis: ActionBasis, parts: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of parts: the largest value among the actions allowed, and the code of its action as a vector."""
    out = np.zeros((len(parts), 2 if len(basis.table) else 1 + len(basis.whole)))
    _find_best(basis, np.ascontiguousarray(parts, float), allowed, out)
    return out[:, 0], out[:, 1:]
