"""How values depend on the action: q(s, a) = parts[0] + the other parts times a few basis functions of a.

The parts depend on the state alone, and all actions share the first. Finite actions have cosines over their codes,
which span any values. Each axis of a Box has Legendre polynomials of its own, so the best action is found axis by axis.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre

from sbq_torch.agents.frozen import Constants
from sbq_torch.jit import inline, native, outline
from sbq_torch.spaces.actions import Actions

MAX_PARTS = 64  # beside the first. With more finite actions than this, neighbouring codes share their values
_DEGREE, _MAX_DEGREE = 2, 10
_SCANNED, _NEWTON_STEPS = 17, 3


class ActionBasis(NamedTuple):
    table: np.ndarray  # [actions, parts - 1] for finite actions
    polynomials: np.ndarray  # [degree, powers]: the basis on an axis of a Box, which runs from -1 to 1
    scan: np.ndarray  # [axes, points]: where the search on each axis starts
    box: np.ndarray  # [(middle, half the range), axes]
    whole: np.ndarray  # per axis, whether it is a discrete part
    powers: np.ndarray  # scratch


def action_basis(actions: Actions, bandwidth: np.ndarray | None) -> tuple[ActionBasis, np.ndarray]:
    """Also returns each basis function's share of the prior variance."""
    axes = actions.axes
    half, table, polynomials = (axes.high - axes.low) / 2, np.zeros((0, 0)), np.zeros((0, 1))
    if actions.continuous:
        wanted = np.where(axes.discrete, 2 * half, 0 if bandwidth is None else half / bandwidth)
        degree = int(np.clip(np.ceil(wanted.max()), _DEGREE, _MAX_DEGREE))
        scaled = np.diag(np.sqrt(2 * np.arange(degree + 1) + 1))[1:]
        polynomials = np.array([np.pad(legendre.leg2poly(row), (0, degree))[: degree + 1] for row in scaled])
        shares = np.tile(1 / np.arange(1, degree + 1), axes.size)
    else:
        waves = np.pi * np.arange(1, min(actions.count, MAX_PARTS + 1)) / actions.count
        table = math.sqrt(2) * np.cos(np.outer(np.arange(actions.count) + 0.5, waves))
        shares = np.exp(-0.5 * (waves * (0 if bandwidth is None else bandwidth.min())) ** 2) + 1e-6
    scan, steps = np.linspace(-1, 1, _SCANNED), np.maximum(half, 0.5)[:, None]
    scan = np.where(axes.discrete[:, None], np.round((scan + 1) * half[:, None]) / steps - 1, scan)
    box = np.array([axes.low + half, half])
    basis = ActionBasis(table, polynomials, scan, box, axes.discrete, np.zeros(polynomials.shape[1]))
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


@outline
def peak(basis: ActionBasis, parts: np.ndarray, out: np.ndarray) -> float:
    """Write the best action in a Box, and return its advantage."""
    powers, degree, total = basis.powers, len(basis.polynomials), 0.0
    for axis in range(len(out)):
        for power in range(len(powers)):
            powers[power] = 0.0
            for part in range(degree):
                powers[power] += parts[1 + axis * degree + part] * basis.polynomials[part, power]
        point = basis.scan[axis, _SCANNED // 2]
        best = _evaluate(powers, point)[0]
        for attempt in range(_SCANNED + (0 if basis.whole[axis] else _NEWTON_STEPS)):
            if attempt < _SCANNED:
                trial = basis.scan[axis, attempt]
            else:
                _, slope, bend = _evaluate(powers, point)
                trial = min(max(point - slope / (2 * bend), -1.0), 1.0) if bend < 0 else point
            value = _evaluate(powers, trial)[0]
            if value > best:
                best, point = value, trial
        out[axis], total = basis.box[0, axis] + basis.box[1, axis] * point, total + best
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


class ActionsInTorch(Constants):
    def __init__(self, basis: ActionBasis) -> None:
        super().__init__(**basis._asdict())

    def coefficients(self, codes: torch.Tensor) -> torch.Tensor:
        """[rows, parts]: what the parts are multiplied by. A finite action's code is a vector of one number."""
        if len(self.table):
            rest = self.table[codes[:, 0].long()]
        else:
            rest = (self._powers((codes - self.box[0]) / self.box[1].clamp(min=1e-30)) @ self.polynomials.T).flatten(1)
        return torch.nn.functional.pad(rest, (1, 0), value=1.0)

    def _powers(self, points: torch.Tensor) -> torch.Tensor:
        return torch.stack([points**power for power in range(len(self.powers))], dim=-1)

    def values(self, parts: torch.Tensor) -> torch.Tensor:
        """[rows, actions], or the supremum in a Box as [rows, 1]."""
        if len(self.table):
            return parts[:, :1] + parts[:, 1:] @ self.table.T
        return (parts * self.coefficients(self.best(parts.detach()))).sum(dim=1, keepdim=True)

    def best(self, parts: torch.Tensor) -> torch.Tensor:
        """`peak`, for a batch."""
        powers = parts[:, 1:].unflatten(1, (len(self.scan), -1)) @ self.polynomials
        orders = torch.arange(len(self.powers), device=parts.device)
        slopes = (powers * orders).roll(-1, -1)
        bends = (slopes * orders).roll(-1, -1)

        def at(coefficients: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
            return (coefficients * self._powers(points)).sum(dim=-1)

        scan = self.scan.roll(-(_SCANNED // 2), 1)  # a tie goes to the middle
        point = scan[torch.arange(len(scan), device=parts.device), at(powers[:, :, None], scan).argmax(dim=-1)]
        for _ in range(_NEWTON_STEPS):
            trial = (point - at(slopes, point) / at(bends, point)).clamp(-1, 1)
            better = (at(bends, point) < 0) & (at(powers, trial) > at(powers, point)) & ~self.whole
            point = torch.where(better, trial, point)
        codes = self.box[0] + self.box[1] * point
        return torch.where(self.whole, codes.round(), codes)
