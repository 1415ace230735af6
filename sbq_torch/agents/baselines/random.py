"""The floor for any comparison."""

from collections.abc import Callable
from typing import Any

import torch

from sbq_torch.agents.base import Agent
from sbq_torch.overriding import overrides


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
