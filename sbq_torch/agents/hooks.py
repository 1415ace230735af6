"""What the trainer and the tuner ask of an agent. A subclass may override any of these, and need override none."""

from typing import Any, NamedTuple

import torch

from sbq_torch.errors import DivergenceError, InputError
from sbq_torch.overriding import overrides

from .configured import Configured


class ValueScale(NamedTuple):
    """The range in which a task's values may lie. `sbq tune` gives it as `trial.user_attrs["value_scale"]`."""

    low: float = -100.0
    high: float = 100.0
    continuing: bool = False


def draw_initial_value(trial: Any) -> float | None:
    """None, for the agent's default, or a value on the task's scale."""
    low, high, continuing = trial.user_attrs.get("value_scale", ValueScale())
    start = trial.suggest_categorical("start", ["default", "between"] + ["above 0", "below 0"] * (not continuing))
    if start in ("default", "between"):
        return trial.suggest_float("initial_value", low, high) if start == "between" else None
    # Endings pin values to 0, and then the side of 0 can matter more than the distance.
    size = max(abs(low), abs(high))
    return trial.suggest_float("initial_size", 1e-5 * size, size, log=True) * (1 if start == "above 0" else -1)


class Hooks(Configured):
    def diagnostics(self) -> dict[str, float]:
        """Scalars to log, by TensorBoard tag."""
        tag = "rollout/temperature" if self.exploration == "boltzmann" else "rollout/exploration_rate"
        return {} if callable(self.exploration) else {tag: self._acting[0].rate(self.steps)}

    def value_parts(self, obs: Any) -> dict[str, torch.Tensor]:
        """Named [batch, actions] tensors to draw side by side as maps. The first is the one acted on."""
        return {"Q": self(obs)} if has_values(self) else {}

    def heat_maps(self) -> dict[str, torch.Tensor]:
        """Matrices to log as pictures, by TensorBoard tag."""
        return {}

    def labelled_maps(self, factor_names: list[str]) -> dict[str, tuple[torch.Tensor, list[str], list[str]]]:
        """Like `heat_maps`, with the names of each matrix's rows and columns."""
        return {}

    def evaluates_in_batches(self) -> bool:
        """Whether to evaluate through `predict` on many episodes at once, rather than through `act` on each."""
        return False

    def check_values(self) -> None:
        """Raise DivergenceError if learning has blown up."""
        for name, parameter in self.named_parameters():
            if not parameter.isfinite().all():
                raise DivergenceError(f"{name} is no longer finite at step {self.steps:,}; lower the learning rate")

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        """Draw settings from an Optuna trial. `sbq tune` calls this."""
        raise InputError(f"{cls.__name__} has nothing to tune; give it a search_space(cls, trial) class method")

    def forward(self, obs: Any) -> torch.Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define act or forward")


def has_values(agent: Hooks) -> bool:
    return overrides(agent, Hooks, "forward")
