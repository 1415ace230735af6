"""Stable-Baselines3's DQN as an agent.

The networks, replay buffer, gradient step and target update are that library's own. Only its `learn` loop is
replaced by ours, with exploration and sampling on the agent's streams. So evaluating, pausing and resuming cannot
change what it learns, and no global generator is touched.
"""

from collections.abc import Callable
from typing import Any, Self

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sbq_torch.agents.base import Agent
from sbq_torch.errors import InputError, flag, number, whole
from sbq_torch.overriding import overrides
from sbq_torch.schedules import linear
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.features import Features

_TAGS = ("train/loss", "train/learning_rate")
_REPLAY_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones")


class _Extractor(BaseFeaturesExtractor):
    divisor: torch.Tensor

    def __init__(self, space: gymnasium.Space, axes: Axes) -> None:
        features = Features(axes)
        super().__init__(space, features.size)
        self.features, pixels = features, axes.where(is_image_space)[~axes.discrete]
        self.scales = False
        divisor = np.concatenate([np.ones(features.size - len(pixels)), np.where(pixels, 255.0, 1.0)])
        self.register_buffer("divisor", torch.tensor(divisor, dtype=torch.float32), persistent=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.scaled(self.features.encode(vectors))

    def scaled(self, features: torch.Tensor) -> torch.Tensor:
        return features / self.divisor if self.scales else features


class _Replay(ReplayBuffer):
    """Samples on the agent's stream, and keeps forbidden actions out of the target of the batch just sampled."""

    rng: np.random.Generator
    forbidden: np.ndarray | None = None  # at each row's next observation, once there has been a mask
    _sampled: np.ndarray

    def note_mask(self, mask: np.ndarray | None) -> None:
        """For the row about to be added."""
        if self.forbidden is None and mask is not None:
            self.forbidden = np.zeros((self.buffer_size, len(mask)), dtype=bool)
        if self.forbidden is not None:
            self.forbidden[self.pos] = False if mask is None else ~mask

    def sample(self, batch_size: int, env: Any = None) -> Any:
        self._sampled = self.rng.integers(self.size(), size=batch_size)
        return self._get_samples(self._sampled)

    def mask_target(self, _network: Any, _inputs: Any, values: torch.Tensor) -> torch.Tensor:
        if self.forbidden is None:
            return values
        return values.masked_fill(torch.from_numpy(self.forbidden[self._sampled]).to(values.device), -torch.inf)


def _has_images(axes: Axes) -> bool:
    return bool(axes.where(is_image_space).any())


def _widths(name: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must list the widths of the hidden layers, such as [64, 64], not {value!r}")
    return [whole(f"a width in {name}", width, 1, 2**14) for width in value]


class DQN(Agent):
    """The neural baseline. Settings have Stable-Baselines3's names, apart from `epsilon`.

    Discrete factors are one-hot encoded, and images divided by 255. `model` is the Stable-Baselines3 object.
    """

    epsilon = Agent.epsilon.with_default("linear(1.0, 0.05, 10000.0)")
    learning_rate = Setting(1e-3, number, 0, above=True, fixed=True)
    buffer_size = Setting(50_000, whole, 1, 10**8, fixed=True)
    learning_starts = Setting(1000, whole)
    batch_size = Setting(64, whole, 1, 2**16)
    train_freq = Setting(4, whole, 1)
    gradient_steps = Setting(1, whole, 1)
    target_update_interval = Setting(500, whole, 1, fixed=True)
    max_grad_norm = Setting(10.0, number, 0, above=True, fixed=True)
    net_arch = Setting((64, 64), _widths, fixed=True)
    normalize_images = Setting(None, flag, fixed=True, automatic=lambda agent: _has_images(agent.axes))
    model: Any
    networks: Any

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.actions.continuous:
            raise InputError(f"DQN needs discrete actions, not {action_space}; use QMeasure")
        if np.abs(self.axes.limits[self.axes.discrete]).max(initial=0) > 2**24:
            raise InputError("DQN stores observations as float32, so discrete values must be within 2**24 of 0")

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
        self._add_optional_buffer("actions_tried", np.zeros(self.actions.count, dtype=bool))
        self._scale_images()

    def _scale_images(self) -> None:
        for network in (self.networks.q_net, self.networks.q_net_target):
            network.features_extractor.scales = self.normalize_images

    def act(self, obs: Any, explore: bool = True, mask: Any = None) -> Any:
        if explore and self.steps < self.learning_starts and not callable(self.exploration):
            self.axes.require(obs)
            allowed = np.arange(self.actions.count) if mask is None else np.flatnonzero(self.actions.mask(mask))  # type: ignore[arg-type]
            return self.actions.action(allowed[self.rng.integers(len(allowed))])
        return super().act(obs, explore, mask)

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        model, replay, steps = self.model, self.model.replay_buffer, self.steps + 1
        code = np.array([self.actions.code(action)])
        self._arrays["actions_tried"][code[0] : code[0] + 1] = True
        replay.note_mask(next_mask)
        replay.add(self.axes.vector(obs), self.axes.vector(next_obs), code, reward, terminated, [{}])
        model.gamma, model.num_timesteps, model._n_calls = self.gamma, steps, steps - 1
        model._on_step()
        if steps % self.train_freq == 0 and steps > self.learning_starts:
            with torch.enable_grad(), model.q_net_target.register_forward_hook(replay.mask_target):
                model.train(self.gradient_steps, self.batch_size)

    def forward(self, obs: Any) -> torch.Tensor:
        network = self.networks.q_net
        return network.q_net(network.features_extractor.scaled(network.features_extractor.features(obs)))

    def greedy_values(self, obs: Any) -> torch.Tensor:
        """An action that has never been taken has had no gradient, so it ranks below the others."""
        values, tried = self(obs), self.get_buffer("actions_tried")
        if tried.all() or not tried.any():
            return values
        tried = tried.to(values.device)
        return torch.where(tried, values, values.detach().amin(dim=1, keepdim=True) - values.detach().abs().max() - 1)

    def evaluates_in_batches(self) -> bool:
        return self._greedy_on() is not None

    def _greedy_on(self) -> Callable[[Any], torch.Tensor] | None:
        return None if overrides(self, DQN, "act") else self.greedy_values

    def _act_rows(self, rows: np.ndarray, explore: bool, masks: np.ndarray | None) -> np.ndarray:
        if explore or self._greedy_on() is None:
            return super()._act_rows(rows, explore, masks)
        with torch.no_grad():
            values = self.greedy_values(self.axes.batch(rows)).cpu().double().numpy()
        return self.actions.batch((values if masks is None else np.where(masks, values, -np.inf)).argmax(axis=1))

    def diagnostics(self) -> dict[str, float]:
        logged = self.model.logger.name_to_value
        return super().diagnostics() | {tag: float(logged[tag]) for tag in logged if tag in _TAGS}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.model.device = self.model.replay_buffer.device = self._result_like.device
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # which casts its state to match the weights
        return self

    def checkpoint_extras(self) -> dict[str, Any]:
        replay = self.model.replay_buffer
        columns = {name: torch.from_numpy(getattr(replay, name)[: replay.size()]) for name in _REPLAY_COLUMNS}
        logged = {tag: value for tag, value in self.diagnostics().items() if tag in _TAGS}
        forbidden = None if replay.forbidden is None else torch.from_numpy(replay.forbidden[: replay.size()])
        return {"replay": columns, "forbidden": forbidden, "position": replay.pos, "logged": logged}

    def restore_extras(self, snapshot: dict[str, Any]) -> None:
        replay, rows = self.model.replay_buffer, len(snapshot["replay"]["rewards"])
        if rows > self.buffer_size:
            raise InputError(f"the checkpoint holds {rows:,} transitions, over buffer_size={self.buffer_size:,}")
        for name in _REPLAY_COLUMNS:
            getattr(replay, name)[:rows] = snapshot["replay"][name].numpy()
        replay.forbidden = None
        if snapshot["forbidden"] is not None:
            replay.forbidden = np.pad(snapshot["forbidden"].numpy(), ((0, self.buffer_size - rows), (0, 0)))
        replay.full = rows == self.buffer_size
        replay.pos = snapshot["position"] if replay.full else rows
        self.model.logger.name_to_value.update(snapshot["logged"])
        self._scale_images()

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        width = trial.suggest_categorical("width", [64, 128])
        return {
            "learning_rate": trial.suggest_float("learning_rate", 3e-4, 5e-3, log=True),
            "target_update_interval": trial.suggest_int("target_update_interval", 50, 1000, log=True),
            "epsilon": linear(1, 0.05, trial.suggest_float("epsilon_steps", 2000, 20_000, log=True)),
            "net_arch": [width, width],
        }
