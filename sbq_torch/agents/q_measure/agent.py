"""Q-measure-learning as an agent: its settings and tensors.

What it has learned is kept as the paper's ratio (`ratio.py`, with the rule in `rule.py`), or in feature space
(`features/store.py`, with the rule in `features/measures.py`), perhaps behind an encoder (`features/encoded.py`).
"""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents import health, snapshots
from sbq_torch.agents.compiled import CompiledAgent
from sbq_torch.agents.frozen import GreedyPolicy
from sbq_torch.agents.rules import Rules
from sbq_torch.errors import InputError, flag, number, one_of, whole
from sbq_torch.overriding import overrides
from sbq_torch.schedules import linear
from sbq_torch.settings.declared import Setting, declared
from sbq_torch.spaces.tensors import codes_of, is_tracing, vectors_of

from .atoms import Kernel, user_exponents
from .choices import action_kernel, checked_bandwidth, may_depart, wants_features
from .features.encoded import Encoded
from .features.network import checked_encoder
from .features.prior import prior_for
from .features.store import FeatureStore
from .frozen import FrozenQ
from .ratio import ADVICE, Ratio
from .step_sizes import checked_step_sizes
from .store import Measures

_CONTROL_STEPS, _CONTROL_SHARPEN = 6, 0.9


def _kernel(name: str, value: Any) -> Kernel:
    if not callable(value):
        raise InputError(f"{name} must be a function of two sets of states, not {value!r}")
    return value


def _default_epsilon(agent: "QMeasure") -> str:
    return prior_for(agent).epsilon if wants_features(agent) else "linear(1.0, 0.03, 2000.0)"


def _default_n_steps(agent: "QMeasure") -> int:
    longest = prior_for(agent).n_steps if wants_features(agent) else _CONTROL_STEPS
    return longest if may_depart(agent) and agent.actions.count != 1 else 1


def _default_sharpen(agent: "QMeasure") -> float:
    return _CONTROL_SHARPEN * (may_depart(agent) and agent.n_steps > 1 and not wants_features(agent))


def _default_features(agent: "QMeasure") -> int | None:
    if not wants_features(agent):
        return None
    fewest = 768 if agent.actions.continuous else 512
    return 512 if agent.encoder is not None else min(max(128 * agent.axes.size, fewest), 1024)


class QMeasure(CompiledAgent):
    """Kernel-smoothed Q-learning for continuous states, from one trajectory.

    store: "auto", "features", "lattice" or "exact" (atoms). "auto" is "features" from two continuous axes on, unless a
        bandwidth or a setting of the other two is given.
    bandwidth: sigma in the observation's units, one number or one per axis. Given, the lattice and the exact store
        converge to the paper's limit for it. Left out, it follows the data. `sigma` holds the one in use.
    bandwidth_scale: multiplies a bandwidth that is chosen automatically.
    action_bandwidth: sigma for a Box of actions. Given for discrete actions, it makes them ordered.
    c: of the tied steps c / (n + c - 1). By default 1 / (1 - gamma), at most 20 with multi-step returns.
    n_steps: the longest return, or in feature space their mean length. By default 6, or 1 with a `bandwidth`,
        `step_sizes` or a single action. `features/prior.py` has the defaults of both in feature space.
    persistence: the steps over which exploration in a Box is correlated. 0 is plain epsilon-greedy.
    needs_evidence: a greedy choice passes over the actions that have no data, unless that is all of them.

    In feature space:

    features: about how many. By default 128 for each axis, from 512, or 768 in a Box, to 1,024.
    encoder: a torch module, or a function that makes one, to train in front of the kernel.
    encoder_rate: the first learning rate of the encoder and of q's weights behind it.

    For the lattice and the exact store:

    step_sizes: "tied", "paper", or a pair (alpha, beta) of numbers, schedules or functions of n = 1, 2, ...
    sharpen: from 0 to 1, how much of the smoothing error to undo. By default 0.9 with multi-step returns and no
        `bandwidth`, and otherwise 0.
    max_atoms: merge near atoms to stay within this many.
    kernel: in place of the Gaussian on states: `(x[m, axes], y[n, axes]) -> [m, n]`, in torch.
    initial_value: where there is no data. By default, the value nearest the level in the range of the targets so far.
        The level comes from the first transitions, or is 0 if `bandwidth` or `step_sizes` is given.
    """

    epsilon = CompiledAgent.epsilon.with_default(None, _default_epsilon)
    bandwidth: Setting[Any] = Setting(None, fixed=True)
    bandwidth_scale = Setting(1.0, number, 1e-3, 1e3, fixed=True)
    action_bandwidth: Setting[Any] = Setting(None, fixed=True)
    step_sizes = Setting("tied", checked_step_sizes, fixed=True)
    c: Setting[float | None] = Setting(None, number, 1, 1e6, fixed=True)
    n_steps = Setting(None, whole, 1, 1000, fixed=True, automatic=_default_n_steps)
    sharpen = Setting(None, number, 0, 1, fixed=True, automatic=_default_sharpen)
    store = Setting("auto", one_of, ("auto", "exact", "lattice", "features"), fixed=True)
    max_atoms: Setting[int | None] = Setting(None, whole, 2, fixed=True)
    kernel: Setting[Kernel | None] = Setting(None, _kernel, fixed=True)
    initial_value: Setting[float | None] = Setting(None, number, fixed=True)
    needs_evidence = Setting(True, flag)
    persistence = Setting(10.0, number, 0, 1e6)
    encoder: Setting[Any] = Setting(None, checked_encoder, fixed=True)
    features = Setting(None, whole, 32, 8192, fixed=True, automatic=_default_features)
    encoder_rate = Setting(1e-3, number, 0, above=True, fixed=True)
    sigma: torch.Tensor
    _keeper: Any
    _loaded_a_ratio = False

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        axes = self.axes
        if self.step_sizes is not None and (self.sharpen or self.c):
            raise InputError("c and sharpen need step_sizes='tied'")
        if self.kernel:
            sample = torch.tensor(np.clip(0.0, axes.low, axes.high))
            user_exponents(self.kernel, sample.repeat(2, 1), sample.repeat(3, 1))

        self._kernel_on_actions = action_kernel(self.actions, self.action_bandwidth)
        self.add_buffer("wandering_noise", np.zeros(self._kernel_on_actions.place_size), per_env=True)
        self._common_buffers = set(self._arrays)
        in_features = FeatureStore if self.encoder is None else Encoded
        self._keeper = in_features(self) if wants_features(self) else Ratio(self)

    def _check_state(self, theirs: dict[str, torch.Tensor], prefix: str) -> None:
        """A state keeps the store that "auto" chose for it, and a stored run's `n_steps` replaces the default."""
        if self.store == "auto" and "running" in theirs and isinstance(self._keeper, FeatureStore):
            twin = copy.deepcopy(self)  # so that a state which is refused changes nothing
            for agent in (twin, self):
                agent._take_up_ratio()
                QMeasure._check_state(agent, theirs, prefix)
        if isinstance(self._keeper, Ratio) and self._arrays["pairs"].shape[1] != self.n_steps:
            self._keeper.add_window(self)
        super()._check_state(theirs, prefix)

    def _take_up_ratio(self) -> None:
        """Settings that followed from the store follow from the new one."""
        following = {
            name: setting.automatic
            for name, setting in declared(type(self)).items()
            if setting.automatic and self._setting_entries[name] == setting.entry(setting.automatic(self), chosen=False)
        }
        self._loaded_a_ratio = True
        for name, automatic in following.items():
            snapshots.adopt(self, {name: automatic(self)})
        self._drop_buffers(self._arrays.keys() - self._common_buffers)
        self._keeper = Ratio(self)

    # For compiled code

    @property
    def rules(self) -> Rules:  # type: ignore[override]
        return self._keeper.rules(self)

    def compiled_state(self) -> Any:
        return self._keeper.compiled_state(self)

    def attend(self) -> None:
        self._keeper.attend(self)

    # Behind an encoder, torch gives the rules their values

    @property
    def _is_encoded(self) -> bool:
        return isinstance(self._keeper, Encoded)

    def _runs_compiled(self, explore: bool) -> bool:
        return not self._is_encoded and super()._runs_compiled(explore)

    def _look(self, obs: Any) -> None:
        if self._is_encoded:
            self._keeper.look(self, obs)

    def _foresee(self, observations: list[Any]) -> None:
        if self._is_encoded:
            self._keeper.foresee(self, observations)

    def _reads_on_device(self, batch: Any) -> bool:
        return self._is_encoded or super()._reads_on_device(batch)

    def evaluates_in_batches(self) -> bool:
        return (self._is_encoded or self._is_cautious()) and self._acts_by_rules()

    # Tensors

    @property
    def store_in_use(self) -> str:
        return self._keeper.name

    @property
    def value_level(self) -> float:
        """The value from which the targets in nu are measured."""
        return self._keeper.value_level(self)

    def measures(self) -> Measures:
        """A copy of both measures. The atoms are a lattice's nodes, and in feature space a sample of the pairs."""
        return Measures._make(tensor.to(self._result_like.device) for tensor in self._keeper.measures(self))

    def forward(self, obs: Any, actions: Any = None, bandwidth: Any = None) -> torch.Tensor:
        """Q-values as [batch, actions], or as [batch] for the given `actions`. For a Box, no `actions` gives the
        supremum, as [batch, 1].

        The result is differentiable in `obs`, continuous `actions` and `bandwidth`, which overrides `sigma`.
        """
        at_actions = actions is not None and self.actions.continuous
        wants_gradient = getattr(obs, "requires_grad", False) and torch.is_grad_enabled()
        if not (at_actions or wants_gradient or bandwidth is not None or self.kernel):
            values = super().forward(obs)
        else:
            frozen, vectors = self._widened(bandwidth), vectors_of(self.axes, obs).to(self._result_like.device)
            if at_actions:
                codes = codes_of(self.actions, actions).to(vectors.device)
                return frozen.at(vectors, _one_each(codes, vectors)).to(self._result_like)
            values = frozen.values(vectors, False).to(self._result_like)
        if actions is None:
            return values
        return values.gather(1, _one_each(codes_of(self.actions, actions), values).to(values.device)[:, None])[:, 0]

    def _widened(self, bandwidth: Any) -> Any:
        if bandwidth is None:
            return self._freeze().on(self._result_like.device) if is_tracing() else self._on_device()
        sigma = torch.from_numpy(checked_bandwidth("bandwidth", bandwidth, self.axes.size))
        if torch.is_tensor(bandwidth):  # which may carry a gradient
            sigma = bandwidth.to(sigma).expand(self.axes.size)
        return self._keeper.frozen(self, sigma).to(self._result_like.device)

    def _overrides_forward(self) -> bool:
        return overrides(self, QMeasure, "forward")

    def _torch_obstacle(self) -> str | None:
        return None if self.rules is self._keeper.rules(self) else super()._torch_obstacle()

    def greedy_policy(self) -> GreedyPolicy:
        policy = super().greedy_policy()
        return copy.deepcopy(policy) if self._is_encoded else policy  # it would share the encoder

    def _in_torch(self) -> FrozenQ:
        return self._keeper.frozen(self)

    # For the trainer and the tuner

    def check_values(self) -> None:
        super().check_values()
        health.check_growth(
            self._arrays["health"], self.gamma, self.steps, self.initial_value or self.value_level, ADVICE
        )

    def diagnostics(self) -> dict[str, float]:
        error = health.mean_error(self._arrays["health"], self.steps)
        return super().diagnostics() | {"train/td_error": error} | self._keeper.diagnostics(self)

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        epsilon_end = trial.suggest_float("epsilon_end", 0.002, 0.3, log=True)
        return {
            "epsilon": linear(1, epsilon_end, trial.suggest_float("epsilon_steps", 10, 2e4, log=True)),
            "c": trial.suggest_float("c", 2, 50, log=True),
            "n_steps": trial.suggest_int("n_steps", 1, 32, log=True),
            "bandwidth_scale": trial.suggest_float("bandwidth_scale", 0.3, 2, log=True),
        }


def _one_each(actions: Any, rows: torch.Tensor) -> Any:
    if actions.shape[0] != rows.shape[0]:
        raise InputError(f"{len(rows)} observations need as many actions, not {len(actions)}")
    return actions
