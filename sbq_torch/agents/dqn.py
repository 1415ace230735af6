"""Stable-Baselines3's DQN as an agent.

The networks, replay buffer, gradient step and target update are that library's own. Only its `learn` loop is
replaced by ours, with exploration and sampling on the agent's streams. So evaluating, pausing and resuming cannot
change what it learns, and no global generator is touched.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from ..errors import InputError, number, whole
from ..features import Features
from ..schedules import Schedule, linear
from ..settings import Setting
from ..spaces import Axes
from .base import Agent

_TAGS = ("train/loss", "train/learning_rate")
_REPLAY_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones")


class _Extractor(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space, axes: Axes) -> None:
        features = Features(axes)
        super().__init__(space, features.size)
        self.features = features

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.features.encode(vectors)


class _Replay(ReplayBuffer):
    rng: np.random.Generator

    def sample(self, batch_size: int, env: Any = None) -> Any:
        return self._get_samples(self.rng.integers(self.size(), size=batch_size))


def _widths(name: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must list the widths of the hidden layers, such as [64, 64], not {value!r}")
    return [whole(f"a width in {name}", width, 1, 2**14) for width in value]


class DQN(Agent):
    """The neural baseline. Settings have Stable-Baselines3's names, apart from `epsilon`.

    Discrete factors are one-hot encoded. `model` is the Stable-Baselines3 object.
    """

    model: Any
    networks: Any
    learning_rate = Setting(number, 0, above=True, fixed=True)
    buffer_size = Setting(whole, 1, 10**8, fixed=True)
    learning_starts = Setting(whole)
    batch_size = Setting(whole, 1, 2**16)
    train_freq = Setting(whole, 1)
    gradient_steps = Setting(whole, 1)
    target_update_interval = Setting(whole, 1, fixed=True)
    max_grad_norm = Setting(number, 0, above=True, fixed=True)
    net_arch = Setting(_widths, fixed=True)

    def __init__(
        self,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        *,
        epsilon: float | str | Schedule = "linear(1.0, 0.05, 10000.0)",
        learning_rate: float = 1e-3,
        buffer_size: int = 50_000,
        learning_starts: int = 1000,
        batch_size: int = 64,
        train_freq: int = 4,
        gradient_steps: int = 1,
        target_update_interval: int = 500,
        max_grad_norm: float = 10.0,
        net_arch: Sequence[int] = (64, 64),
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, epsilon=epsilon, **settings)
        if self.actions.continuous:
            raise InputError(f"DQN needs discrete actions, not {action_space}; use QMeasure")
        if np.abs(self.axes.limits[self.axes.discrete]).max(initial=0) > 2**24:
            raise InputError("DQN stores observations as float32, so discrete values must be within 2**24 of 0")
        self.learning_rate, self.buffer_size, self.learning_starts = learning_rate, buffer_size, learning_starts
        self.batch_size, self.train_freq, self.gradient_steps = batch_size, train_freq, gradient_steps
        self.target_update_interval, self.max_grad_norm, self.net_arch = target_update_interval, max_grad_norm, net_arch

        shapes: gymnasium.Env = gymnasium.Env()
        shapes.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.axes.size,))
        shapes.action_space = gymnasium.spaces.Discrete(self.actions.count)
        with self.seeded_torch():
            model: Any = stable_baselines3.DQN(
                "MlpPolicy",
                shapes,
                learning_rate=self.learning_rate,
                buffer_size=self.buffer_size,
                target_update_interval=self.target_update_interval,
                max_grad_norm=self.max_grad_norm,
                replay_buffer_class=_Replay,
                device="cpu",
                policy_kwargs={
                    "net_arch": self.net_arch,
                    "features_extractor_class": _Extractor,
                    "features_extractor_kwargs": {"axes": self.axes},
                    "optimizer_kwargs": {"fused": True},
                },
            )
        model.env, model.replay_buffer.rng = None, self.rng
        model.set_logger(Logger(None, []))
        self.model, self.networks, self.optimizer = model, model.policy, model.policy.optimizer

    def act(self, obs: Any, explore: bool = True) -> Any:
        if explore and self.steps < self.learning_starts and not callable(self.exploration):
            self.axes.require(obs)
            return self.actions.action(self.rng.integers(self.actions.count))
        return super().act(obs, explore)

    def update(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        model, steps = self.model, self.steps + 1
        code = np.array([self.actions.code(action)])
        model.replay_buffer.add(self.axes.vector(obs), self.axes.vector(next_obs), code, reward, bool(terminated), [{}])
        model.gamma, model.num_timesteps, model._n_calls = self.gamma, steps, steps - 1
        model._on_step()
        if steps % self.train_freq == 0 and steps > self.learning_starts:
            with torch.enable_grad():
                model.train(self.gradient_steps, self.batch_size)

    def forward(self, obs: Any) -> torch.Tensor:
        network = self.networks.q_net
        return network.q_net(network.features_extractor.features(obs))

    def evaluates_in_batches(self) -> bool:
        return not self.overrides(DQN, "act")

    def _act_rows(self, rows: np.ndarray, explore: bool) -> np.ndarray:
        if explore or not self.evaluates_in_batches():
            return super()._act_rows(rows, explore)
        with torch.no_grad():
            values = self(self.axes.batch(rows))
        return self.actions.batch(values.argmax(dim=1).cpu().numpy())

    def diagnostics(self) -> dict[str, float]:
        logged = self.model.logger.name_to_value
        return super().diagnostics() | {tag: float(logged[tag]) for tag in logged if tag in _TAGS}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.model.device = self.model.replay_buffer.device = self.output.device
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # which casts its state to match the weights
        return self

    def snapshot(self) -> dict[str, Any]:
        replay = self.model.replay_buffer
        columns = {name: torch.from_numpy(getattr(replay, name)[: replay.size()]) for name in _REPLAY_COLUMNS}
        logged = {tag: value for tag, value in self.diagnostics().items() if tag in _TAGS}
        return super().snapshot() | {"replay": columns, "position": replay.pos, "logged": logged}

    def restore(self, snapshot: dict[str, Any]) -> None:
        replay, rows = self.model.replay_buffer, len(snapshot.get("replay", {}).get("rewards", ()))
        if rows > self.buffer_size:
            raise InputError(f"the checkpoint holds {rows:,} transitions, over buffer_size={self.buffer_size:,}")
        super().restore(snapshot)
        for name, column in snapshot["replay"].items():
            getattr(replay, name)[:rows] = column.numpy()
        replay.full = rows == self.buffer_size
        replay.pos = snapshot["position"] if replay.full else rows
        self.model.logger.name_to_value.update(snapshot["logged"])

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        width = trial.suggest_categorical("width", [64, 128])
        return {
            "learning_rate": trial.suggest_float("learning_rate", 3e-4, 5e-3, log=True),
            "target_update_interval": trial.suggest_int("target_update_interval", 50, 1000, log=True),
            "epsilon": linear(1, 0.05, trial.suggest_float("epsilon_steps", 2000, 20_000, log=True)),
            "gamma": 1 - trial.suggest_float("one_minus_gamma", 0.01, 0.2, log=True),
            "net_arch": [width, width],
        }
