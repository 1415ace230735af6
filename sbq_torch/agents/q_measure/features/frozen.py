"""q in feature space, in torch."""

import math

import torch

from sbq_torch.agents.frozen import demoted, in_chunks

from ..frozen import FrozenQ
from .actions import ActionsInTorch
from .rule import GREEDY, State
from .waves import FAR, by_part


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

    def at(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        parts = self.parts(vectors)
        return self._bounded((parts * self.actions.coefficients(actions)).sum(dim=1), self.actions.values(parts)[:, 0])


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
