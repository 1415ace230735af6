"""The floor for any comparison."""

from collections.abc import Callable
from typing import Any

import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.frozen import Frozen
from sbq_torch.overriding import overrides
from sbq_torch.spaces.actions import Actions


class _Draws(Frozen):
    def __init__(self, actions: Actions) -> None:
        axes, self._count = actions.axes, actions.count
        super().__init__(low=axes.low, extent=axes.high - axes.low + axes.discrete, whole=axes.discrete)

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        return torch.rand(vectors.shape[0], self._count, device=vectors.device)

    def best(self, vectors: torch.Tensor) -> torch.Tensor:
        drawn = self.low + self.extent * torch.rand(vectors.shape[0], len(self.low), device=vectors.device)
        return torch.where(self.whole, drawn.floor(), drawn)


class RandomAgent(Agent):
    """Acts uniformly at random, in evaluation too, and learns nothing."""

    def act(self, obs: Any, explore: bool = True, mask: Any = None) -> Any:
        return self.actions.random(self.rng, self.actions.mask(mask))

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        pass

    def diagnostics(self) -> dict[str, float]:
        return {}

    def _greedy_on(self) -> Callable[[Any], torch.Tensor] | None:
        return None if overrides(self, RandomAgent, "act") else lambda obs: torch.zeros(len(obs), self.actions.count)

    def _freeze(self) -> Frozen:
        return super()._freeze() if overrides(self, RandomAgent, "act") else _Draws(self.actions)
