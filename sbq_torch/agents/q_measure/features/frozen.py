"""q in feature space, in torch."""

import math

import numpy as np
import torch

from sbq_torch.agents.frozen import Constants, demoted, in_chunks

from ..frozen import FrozenQ
from .actions import NEWTON_STEPS, PAIR_SIZE, ROUNDS, SCANNED, ActionBasis
from .rule import GREEDY, State
from .waves import FAR, by_part


class ActionsInTorch(Constants):
    """`actions.py` for a batch."""

    def __init__(self, basis: ActionBasis) -> None:
        super().__init__(**basis._replace(scan=np.roll(basis.scan, -(SCANNED // 2), axis=1))._asdict())

    def _powers(self, points: torch.Tensor) -> torch.Tensor:
        return torch.stack([points**power for power in range(len(self.powers))], dim=-1)

    def coefficients(self, codes: torch.Tensor) -> torch.Tensor:
        """[rows, parts]: what the parts are multiplied by. A finite action's code is a vector of one number."""
        if len(self.table):
            rest = self.table[codes[:, 0].long()]
        else:
            points = (codes - self.box[0]) / self.box[1].clamp(min=1e-30)
            products = PAIR_SIZE * points[:, self.pairs[:, 0]] * points[:, self.pairs[:, 1]]
            rest = torch.cat([(self._powers(points) @ self.polynomials.T).flatten(1), products], dim=1)
        return torch.nn.functional.pad(rest, (1, 0), value=1.0)

    def among(self, parts: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        """[rows, choices], for codes of shape [rows, choices, axes]."""
        coefficients = self.coefficients(codes.flatten(0, 1)).unflatten(0, (-1, codes.shape[1]))
        return (coefficients @ parts[..., None])[..., 0]

    def values(self, parts: torch.Tensor) -> torch.Tensor:
        """[rows, actions], or the supremum in a Box as [rows, 1]."""
        if len(self.table):
            return parts[:, :1] + parts[:, 1:] @ self.table.T
        return (parts * self.coefficients(self.best(parts.detach()))).sum(dim=1, keepdim=True)

    def _peak_on(self, powers: torch.Tensor, axis: int) -> torch.Tensor:
        orders = torch.arange(len(self.powers), device=powers.device)
        slopes = (powers * orders).roll(-1, -1)
        derivatives = torch.stack([powers, slopes, (slopes * orders).roll(-1, -1)])
        point = self.scan[axis][(powers @ self._powers(self.scan[axis]).T).argmax(dim=1)]
        for _ in range(NEWTON_STEPS):
            value, slope, bend = (derivatives * point[:, None] ** orders).sum(dim=-1)
            trial = (point - slope / bend).clamp(-1, 1)
            better = (bend < 0) & ((powers * trial[:, None] ** orders).sum(dim=-1) > value) & ~self.whole[axis]
            point = torch.where(better, trial, point)
        return point

    def best(self, parts: torch.Tensor) -> torch.Tensor:
        axes, first_pair = len(self.scan), 1 + len(self.scan) * len(self.polynomials)
        powers = parts[:, 1:first_pair].unflatten(1, (axes, -1)) @ self.polynomials
        points = [self._peak_on(powers[:, axis], axis) for axis in range(axes)]
        is_linear = torch.arange(len(self.powers), device=parts.device) == 1
        for axis in [*range(axes)] * (ROUNDS if len(self.pairs) else 0):
            others = torch.stack(points, dim=1)[:, (self.pairs.sum(dim=1) - axis) % axes] * (self.pairs == axis).any(
                dim=1
            )
            pull = PAIR_SIZE * (parts[:, first_pair:] * others).sum(dim=1, keepdim=True)
            points[axis] = self._peak_on(powers[:, axis] + pull * is_linear, axis)
        codes = self.box[0] + self.box[1] * torch.stack(points, dim=1)
        return torch.where(self.whole, codes.round(), codes)


class FromParts(FrozenQ):
    """`rule.py` for a batch. A subclass says how the parts are found."""

    def __init__(self, state: State, **arrays: object) -> None:
        known = state.waiting.tried | (not state.needs_evidence)
        super().__init__(known=known, **arrays)
        self._unit, self._level, _, self._lowest, self._highest = state.scale[0].item()
        self.actions = ActionsInTorch(state.actions)

    def parts(self, vectors: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _bounded(self, values: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
        return (self._level + self._unit * best).clamp(self._lowest, self._highest) + (values - best) * self._unit

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        values = self.actions.values(self.parts(vectors))
        values = self._bounded(values, values.amax(dim=1, keepdim=True))
        return demoted(values, self.known) if greedy and len(self.known) else values

    def best(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.actions.best(self.parts(vectors))

    def among(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        parts = self.parts(vectors)
        return self._bounded(self.actions.among(parts, actions), self.actions.values(parts))


class FrozenFeatures(FromParts):
    weights: torch.Tensor

    def __init__(self, state: State) -> None:
        weights = by_part(state.waves.cuts, state.weights[GREEDY] * state.waves.amplitudes)
        super().__init__(state, weights=weights, **state.waves._asdict())

    def widen(self, bandwidth: torch.Tensor, smoothed: torch.Tensor) -> None:
        """Smooth q by the Gaussian that takes its kernel to this bandwidth. That only damps each wave."""
        growth = torch.where(smoothed, (bandwidth * self.scale) ** 2 - 1, 0.0)
        self.weights = self.weights * torch.exp(-0.5 * growth @ (math.tau * self.directions.double()) ** 2)[:, None]

    def _parts(self, vectors: torch.Tensor) -> torch.Tensor:
        turns = ((vectors - self.centre) * self.scale).clamp(-FAR, FAR) @ self.directions.double() + self.phases
        return torch.cos(math.tau * turns) @ self.weights

    def parts(self, vectors: torch.Tensor) -> torch.Tensor:
        return in_chunks(self._parts, vectors, len(self.weights))
