"""Stable-Baselines3's SAC as an agent."""

import copy
import functools
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.frozen import Frozen
from sbq_torch.errors import InputError, flag, number, one_of
from sbq_torch.overriding import overrides
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.tensors import codes_of, vectors_of

from .replaying import Replaying

_SAMPLED = (
    "distribution",
    "gaussian_actions",
    "weights_dist",
    "exploration_mat",
    "exploration_matrices",
    "_latent_sde",
)


def _entropy_weight(name: str, value: Any) -> str | float:
    return one_of(name, value, ("auto",)) if isinstance(value, str) else number(name, value, 0)


class _Networks(Frozen):
    """The actor's mean action and the lower critic, in the Box's own units. It shares the agent's layers."""

    def __init__(self, networks: Any, box: Axes) -> None:
        super().__init__(box=[box.low, box.high])
        actor, self.critic = networks.actor, networks.critic
        self.layers = torch.nn.Sequential(actor.features_extractor, actor.latent_pi, actor.mu, torch.nn.Tanh())

    def in_box(self, unit: torch.Tensor) -> torch.Tensor:
        low, high = self.box.to(unit.device)
        return torch.lerp(low, high, (unit.double() + 1) / 2)

    def to_unit(self, codes: torch.Tensor) -> torch.Tensor:
        low, high = self.box.to(codes.device)
        return 2 * (codes - low) / torch.where(high > low, high - low, 1.0) - 1

    def best(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.in_box(self.layers(vectors))

    def critics(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """[rows, choices, critics], for actions of shape [rows, choices, axes]."""
        features = self.critic.features_extractor(vectors)[:, None].expand(-1, actions.shape[1], -1)
        pairs = torch.cat([features, self.to_unit(actions).to(features)], dim=2)
        return torch.cat([network(pairs) for network in self.critic.q_networks], dim=2)

    def among(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.critics(vectors, actions).amin(dim=2)


class SAC(Replaying):
    """The neural baseline for a Box of actions, with Stable-Baselines3's defaults."""

    epsilon = Agent.epsilon.with_default(0.0)
    learning_rate = Replaying.learning_rate.with_default(3e-4)
    buffer_size = Replaying.buffer_size.with_default(1_000_000)
    learning_starts = Replaying.learning_starts.with_default(100)
    batch_size = Replaying.batch_size.with_default(256)
    train_freq = Replaying.train_freq.with_default(1)
    net_arch = Replaying.net_arch.with_default((256, 256))
    tau = Setting(0.005, number, 0, 1, fixed=True)
    ent_coef = Setting("auto", _entropy_weight, fixed=True)
    use_sde = Setting(False, flag, fixed=True)
    use_expln = Setting(False, flag, fixed=True)
    log_std_init = Setting(-3.0, number, fixed=True)
    _tags = ("train/actor_loss", "train/critic_loss", "train/ent_coef", "train/learning_rate")

    def __init__(self, observation_space: gymnasium.Space, action_space: gymnasium.Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.actions.axes.discrete.any():
            raise InputError(f"SAC needs a Box of actions, not {action_space}; use DQN or QMeasure")
        unit_box = gymnasium.spaces.Box(-1.0, 1.0, (self.actions.axes.size,))
        policy = {"use_expln": self.use_expln, "log_std_init": self.log_std_init}
        self._build(stable_baselines3.SAC, unit_box, policy, tau=self.tau, ent_coef=self.ent_coef, use_sde=self.use_sde)
        model = self.model
        self.actor_optimizer, self.critic_optimizer = model.actor.optimizer, model.critic.optimizer
        if self.ent_coef == "auto":
            self.log_ent_coef = model.log_ent_coef = torch.nn.Parameter(model.log_ent_coef.detach())
            self.ent_coef_optimizer = model.ent_coef_optimizer = torch.optim.Adam(
                [self.log_ent_coef], self.learning_rate
            )
        self.add_buffer("noise_seed", self.rng.integers(2**62, size=1))
        self._drop_graphs()

    def act(self, obs: Any, explore: bool = True, mask: Any = None) -> Any:
        if explore and callable(self.exploration):
            return super().act(obs, explore, mask)
        vector, _ = self.axes.vector(obs), self.actions.mask(mask)
        if explore and self.exploration == "boltzmann":
            raise InputError("Boltzmann exploration needs discrete actions; SAC explores through its own policy")
        if self._is_warming_up(explore) or (explore and self.rng.random() < self._acting[0].rate(self.steps)):
            return self.actions.random(self.rng)
        vectors = torch.from_numpy(vector[None]).to(self._result_like.device)
        with torch.no_grad():
            return self.actions.action((self._sample(vectors) if explore else self._greedy_codes(vectors, None))[0])

    def _sample(self, vectors: torch.Tensor) -> np.ndarray:
        """State-dependent noise is held from one round of gradient steps to the next."""
        with self.seeded_torch(self._arrays["noise_seed"].item() + self.env_index if self.use_sde else None):
            if self.use_sde:
                self.networks.actor.reset_noise()
            codes = self._in_box.in_box(self.networks.actor(vectors)).cpu().numpy()
        self._drop_graphs()
        return codes

    @functools.cached_property
    def _in_box(self) -> _Networks:
        return _Networks(self.networks, self.actions.axes)

    @functools.cached_property
    def _greedy(self) -> Frozen:
        return self._guarded(lambda: self._in_box).on(self._result_like.device)

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        for name in ("_in_box", "_greedy"):
            vars(self).pop(name, None)

    def _freeze(self) -> Frozen:
        return super()._freeze() if overrides(self, SAC, "act") else copy.deepcopy(self._guarded(lambda: self._in_box))

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        unit = self._in_box.to_unit(torch.from_numpy(self.actions.code(action))).numpy()
        if self._remember(obs, unit, reward, next_obs, terminated):
            with torch.enable_grad(), self.seeded_torch():
                self.model.train(self.gradient_steps, self.batch_size)
            self._arrays["noise_seed"][0] = self.rng.integers(2**62)
            self._drop_graphs()

    def _drop_graphs(self) -> None:
        """The actor keeps its last distribution, whose graph could not be copied or pickled."""
        distribution = self.networks.actor.action_dist
        for name in _SAMPLED:
            setattr(distribution, name, None)

    def forward(self, obs: Any, actions: Any = None) -> torch.Tensor:
        """The lower critic's values: [batch] for the given `actions`, or else [batch, 1] for the policy's own."""
        vectors = vectors_of(self.axes, obs).to(self._result_like.device)
        chosen = self._best(vectors) if actions is None else codes_of(self.actions, actions).to(vectors.device)
        values = self._in_box.among(vectors, chosen[:, None])
        return values if actions is None else values[:, 0]

    def _best(self, vectors: torch.Tensor) -> torch.Tensor:
        return (self._greedy if self._is_cautious() else self._in_box).best(vectors)

    def evaluates_in_batches(self) -> bool:
        return not overrides(self, SAC, "act")

    def _predicts_on_device(self, batch: Any) -> bool:
        return self.evaluates_in_batches()

    def _greedy_codes(self, vectors: torch.Tensor, masks: np.ndarray | None) -> np.ndarray:
        return self._best(vectors).cpu().numpy()

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        width = trial.suggest_categorical("width", [64, 256])
        return {
            "learning_rate": trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True),
            "tau": trial.suggest_float("tau", 0.002, 0.05, log=True),
            "net_arch": [width, width],
        }
