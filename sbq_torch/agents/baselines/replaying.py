"""What Stable-Baselines3's off-policy methods share as agents.

The networks, replay buffer, gradient step and target update are that library's own. Only its `learn` loop is
replaced by ours, with exploration and sampling on the agent's streams. So evaluating, pausing and resuming cannot
change what it learns, and no global generator is touched.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sbq_torch.agents.base import Agent
from sbq_torch.errors import InputError, flag, number, whole
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.features import Features

_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones")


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
        features = self.features.encode(vectors)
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


def _has_images(agent: Agent) -> bool:
    return bool(agent.axes.where(is_image_space).any())


def _widths(name: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must list the widths of the hidden layers, such as [64, 64], not {value!r}")
    return [whole(f"a width in {name}", width, 1, 2**14) for width in value]


class Replaying(Agent):
    """Settings have Stable-Baselines3's names, and `model` is its object.

    Discrete factors are one-hot encoded, and images divided by 255.
    """

    learning_rate = Setting(1e-3, number, 0, above=True, fixed=True)
    buffer_size = Setting(50_000, whole, 1, 10**8, fixed=True)
    learning_starts = Setting(1000, whole)
    batch_size = Setting(64, whole, 1, 2**16)
    train_freq = Setting(4, whole, 1)
    gradient_steps = Setting(1, whole, 1)
    net_arch = Setting((64, 64), _widths, fixed=True)
    normalize_images = Setting(None, flag, fixed=True, automatic=_has_images)
    _tags: ClassVar[tuple[str, ...]]  # of those that the model logs, the ones to pass on
    model: Any
    networks: Any

    def _build(self, method: Any, actions: gymnasium.Space, policy: dict[str, Any], **settings: Any) -> None:
        if np.abs(self.axes.limits[self.axes.discrete]).max(initial=0) > 2**24:
            name = type(self).__name__
            raise InputError(f"{name} stores observations as float32, so discrete values must be within 2**24 of 0")
        shapes: gymnasium.Env = gymnasium.Env()
        shapes.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.axes.size,))
        shapes.action_space = actions
        policy = policy | {
            "net_arch": self.net_arch,
            "features_extractor_class": _Extractor,
            "features_extractor_kwargs": {"axes": self.axes},
            "optimizer_kwargs": {"fused": True},
        }
        settings |= {"learning_rate": self.learning_rate, "buffer_size": self.buffer_size, "policy_kwargs": policy}
        with self.seeded_torch():
            model = method("MlpPolicy", shapes, replay_buffer_class=_Replay, device="cpu", **settings)
        model.env, model.replay_buffer.rng = None, self.rng
        model.set_logger(Logger(None, []))
        self.model, self.networks = model, model.policy
        self._scale_images()

    def _scale_images(self) -> None:
        for module in self.networks.modules():
            if isinstance(module, _Extractor):
                module.scales = self.normalize_images

    def _is_warming_up(self, explore: bool) -> bool:
        return explore and self.steps < self.learning_starts and not callable(self.exploration)

    def _remember(self, obs: Any, action: np.ndarray, reward: float, next_obs: Any, terminated: bool) -> bool:
        """Add a transition to the buffer, and return whether it is time for gradient steps."""
        model, steps = self.model, self.steps + 1
        model.replay_buffer.add(self.axes.vector(obs), self.axes.vector(next_obs), action, reward, terminated, [{}])
        model.gamma, model.num_timesteps = self.gamma, steps
        return steps % self.train_freq == 0 and steps > self.learning_starts

    def diagnostics(self) -> dict[str, float]:
        logged = self.model.logger.name_to_value
        return super().diagnostics() | {tag: float(logged[tag]) for tag in logged if tag in self._tags}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.model.device = self.model.replay_buffer.device = self._result_like.device
        return self

    def checkpoint_extras(self) -> dict[str, Any]:
        replay = self.model.replay_buffer
        columns = {name: torch.from_numpy(getattr(replay, name)[: replay.size()]) for name in _COLUMNS}
        logged = {tag: value for tag, value in self.diagnostics().items() if tag in self._tags}
        forbidden = None if replay.forbidden is None else torch.from_numpy(replay.forbidden[: replay.size()])
        return {"replay": columns, "forbidden": forbidden, "position": replay.pos, "logged": logged}

    def restore_extras(self, snapshot: dict[str, Any]) -> None:
        replay, rows = self.model.replay_buffer, len(snapshot["replay"]["rewards"])
        if rows > self.buffer_size:
            raise InputError(f"the checkpoint holds {rows:,} transitions, over buffer_size={self.buffer_size:,}")
        for name in _COLUMNS:
            getattr(replay, name)[:rows] = snapshot["replay"][name].numpy()
        replay.forbidden = None
        if snapshot["forbidden"] is not None:
            replay.forbidden = np.pad(snapshot["forbidden"].numpy(), ((0, self.buffer_size - rows), (0, 0)))
        replay.full = rows == self.buffer_size
        replay.pos = snapshot["position"] if replay.full else rows
        self.model.logger.name_to_value.update(snapshot["logged"])
        self._scale_images()
