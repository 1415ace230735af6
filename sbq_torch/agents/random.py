"""The floor for any comparison."""

from typing import Any

from .base import Agent


class RandomAgent(Agent):
    """Acts uniformly at random, in evaluation too, and learns nothing."""

    def act(self, obs: Any, explore: bool = True) -> Any:
        actions = self.actions
        if actions.continuous:
            return actions.action(self.rng.uniform(actions.axes.low, actions.axes.high))
        return actions.action(int(self.rng.random() * actions.count))

    def update(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        pass

    def diagnostics(self) -> dict[str, float]:
        return {}
