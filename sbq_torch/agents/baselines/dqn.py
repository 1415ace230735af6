"""Stable-Baselines3's DQN as an agent."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.frozen import Frozen, demoted, only_allowed
from sbq_torch.errors import InputError, number, whole
from sbq_torch.overriding import overrides
from sbq_torch.schedules import linear
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.tensors import as_batch, vectors_of

from .replaying import Replaying


class _FrozenNetwork(Frozen):
    def __init__(self, network: Any, tried: torch.Tensor) -> None:
        super().__init__(tried=tried)
        self.layers = copy.deepcopy(torch.nn.Sequential(network.features_extractor, network.q_net))

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        return demoted(self.layers(vectors), self.tried) if greedy else self.layers(vectors)


class DQN(Replaying):
    """The neural baseline for discrete actions."""

    epsilon = Agent.epsilon.with_default("linear(1.0, 0.05, 10000.0)")
    target_update_interval = Setting(500, whole, 1, fixed=True)
    max_grad_norm = Setting(10.0, number, 0, above=True, fixed=True)
    _tags = ("train/loss", "train/learning_rate")

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.actions.continuous:
            raise InputError(f"DQN needs discrete actions, not {action_space}; use SAC or QMeasure")
        own = {"target_update_interval": self.target_update_interval, "max_grad_norm": self.max_grad_norm}
        self._build(stable_baselines3.DQN, gymnasium.spaces.Discrete(self.actions.count), {}, **own)
        self.optimizer = self.networks.optimizer
        self._add_optional_buffer("actions_tried", np.zeros(self.actions.count, dtype=bool))

    def act(self, obs: Any, explore: bool = True, mask: Any = None) -> Any:
        if self._is_warming_up(explore):
            self.axes.require(obs)
            allowed = np.arange(self.actions.count) if mask is None else np.flatnonzero(self.actions.mask(mask))  # type: ignore[arg-type]
            return self.actions.action(allowed[self.rng.integers(len(allowed))])
        return super().act(obs, explore, mask)

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        model, replay, code = self.model, self.model.replay_buffer, self.actions.code(action)
        self._arrays["actions_tried"][code : code + 1] = True
        replay.note_mask(next_mask)
        is_due = self._remember(obs, np.array([code]), reward, next_obs, terminated)
        model._n_calls = self.steps
        model._on_step()
        if is_due:
            with torch.enable_grad(), model.q_net_target.register_forward_hook(replay.mask_target):
                model.train(self.gradient_steps, self.batch_size)

    def forward(self, obs: Any) -> torch.Tensor:
        network = self.networks.q_net
        return network.q_net(network.features_extractor(vectors_of(self.axes, obs)))

    def greedy_values(self, obs: Any) -> torch.Tensor:
        """An action that has never been taken has had no gradient, so it ranks below the others."""
        values = self(obs)
        if self._is_cautious():
            return self._cautious_values(vectors_of(self.axes, obs).to(values.device), lambda: values)
        return demoted(values, self._tried().to(values.device))

    def _tried(self) -> torch.Tensor:
        tried = self._arrays["actions_tried"]
        return torch.tensor(tried if len(tried) else np.ones(self.actions.count, dtype=bool))

    def _freeze(self) -> Frozen:
        if overrides(self, DQN, "act", "forward", "greedy_values"):
            return super()._freeze()
        return self._guarded(lambda: _FrozenNetwork(self.networks.q_net, self._tried()))

    def evaluates_in_batches(self) -> bool:
        return self._greedy_on() is not None

    def _greedy_on(self) -> Callable[[Any], torch.Tensor] | None:
        return None if overrides(self, DQN, "act") else self.greedy_values

    def _predicts_on_device(self, batch: Any) -> bool:
        return self._greedy_on() is not None

    def _greedy_codes(self, vectors: torch.Tensor, masks: np.ndarray | None) -> np.ndarray:
        values = only_allowed(self.greedy_values(as_batch(self.axes, vectors)), masks)
        return values.argmax(dim=1).cpu().numpy()

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        width = trial.suggest_categorical("width", [64, 128])
        return {
            "learning_rate": trial.suggest_float("learning_rate", 3e-4, 5e-3, log=True),
            "target_update_interval": trial.suggest_int("target_update_interval", 50, 1000, log=True),
            "epsilon": linear(1, 0.05, trial.suggest_float("epsilon_steps", 2000, 20_000, log=True)),
            "net_arch": [width, width],
        }
