"""Q-measure-learning as an agent: its settings, buffers and tensors. The rule is in `rule.py`."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents import early, health
from sbq_torch.agents.compiled import CompiledAgent
from sbq_torch.agents.level import (
    Lift,
    calls_for_restart,
    end_search,
    level_for,
    level_of,
    steady_level,
    value_of_level,
)
from sbq_torch.agents.rules import Rules
from sbq_torch.errors import InputError, flag, number, one_of, whole
from sbq_torch.jit import Packed
from sbq_torch.overriding import overrides
from sbq_torch.schedules import linear
from sbq_torch.settings.declared import Setting

from .atoms import UNDERFLOW, Kernel, user_exponents
from .choices import action_kernel, auto_bandwidth, checked_bandwidth, choose_store
from .rule import make_rules
from .smoothing import kernel_sums
from .state import MEMO, PENDING, RUNNING, SMALLEST_SCALE, TRAIL, State, Window, fallback, units
from .step_sizes import build_steps, checked_step_sizes, needs_next_block
from .store import ATOM, MU, NEGLIGIBLE, NU, Measures, Moving, depositor
from .supremum import new_search

_OUTGROWN = 4.0
_CONTROL_STEPS, _CONTROL_SHARPEN, _CONTROL_C = 6, 0.9, 20.0
_SHARPENED_HORIZON = 6.0
_ADVICE = "use step_sizes='tied', or lower sharpen"


def _kernel(name: str, value: Any) -> Kernel:
    if not callable(value):
        raise InputError(f"{name} must be a function of two sets of states, not {value!r}")
    return value


def _may_depart(agent: "QMeasure") -> bool:
    """A given bandwidth, like the paper's step sizes, asks for the paper's limit."""
    return agent.step_sizes is None and agent.bandwidth is None


def _default_n_steps(agent: "QMeasure") -> int:
    return _CONTROL_STEPS if _may_depart(agent) and agent.actions.count != 1 else 1


def _default_sharpen(agent: "QMeasure") -> float:
    return _CONTROL_SHARPEN * (_may_depart(agent) and agent.n_steps > 1)


class QMeasure(CompiledAgent):
    """Kernel-smoothed Q-learning for continuous states, from one trajectory.

    bandwidth: sigma in the observation's units, one number or one per axis. Given, the agent converges to the paper's
        limit for it. Left out, it is chosen from the bounds or the first 512 transitions. `sigma` holds the one in use.
    bandwidth_scale: multiplies a bandwidth that is chosen automatically.
    action_bandwidth: sigma for a Box of actions. Given for discrete actions, it makes them ordered.
    step_sizes: "tied", "paper", or a pair (alpha, beta) of numbers, schedules or functions of n = 1, 2, ...
    c: of the tied steps c / (n + c - 1). By default 1 / (1 - gamma), at most 20 with multi-step returns.
    n_steps: the longest return. By default 6 with tied steps, a choice of actions and no `bandwidth`, and otherwise 1.
    sharpen: from 0 to 1, how much of the smoothing error to undo. By default 0.9 with multi-step returns and no
        `bandwidth`, and otherwise 0.
    store: "auto", "exact" (atoms) or "lattice".
    max_atoms: merge near atoms to stay within this many.
    kernel: in place of the Gaussian on states: `(x[m, axes], y[n, axes]) -> [m, n]`, in torch.
    initial_value: where there is no data. By default, the value nearest the level in the range of the targets so far.
        The level comes from the first transitions, or is 0 if `bandwidth` or `step_sizes` is given.
    needs_evidence: a greedy choice passes over the actions that have no data near, unless that is all of them.
    """

    epsilon = CompiledAgent.epsilon.with_default("linear(1.0, 0.03, 2000.0)")
    bandwidth: Setting[Any] = Setting(None, fixed=True)
    bandwidth_scale = Setting(1.0, number, 1e-3, 1e3, fixed=True)
    action_bandwidth: Setting[Any] = Setting(None, fixed=True)
    step_sizes = Setting("tied", checked_step_sizes, fixed=True)
    c: Setting[float | None] = Setting(None, number, 1, 1e6, fixed=True)
    n_steps = Setting(None, whole, 1, 1000, fixed=True, automatic=_default_n_steps)
    sharpen = Setting(None, number, 0, 1, fixed=True, automatic=_default_sharpen)
    store = Setting("auto", one_of, ("auto", "exact", "lattice"), fixed=True)
    max_atoms: Setting[int | None] = Setting(None, whole, 2, fixed=True)
    kernel: Setting[Kernel | None] = Setting(None, _kernel, fixed=True)
    initial_value: Setting[float | None] = Setting(None, number, fixed=True)
    needs_evidence = Setting(True, flag)
    sigma: torch.Tensor

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        axes, given = self.axes, self.bandwidth is not None
        if self.step_sizes is not None and (self.sharpen or self.c):
            raise InputError("c and sharpen need step_sizes='tied'")
        if self.kernel:
            sample = torch.tensor(np.clip(0.0, axes.low, axes.high))
            user_exponents(self.kernel, sample.repeat(2, 1), sample.repeat(3, 1))

        on_actions = self._kernel_on_actions = action_kernel(self.actions, self.action_bandwidth)
        chosen = auto_bandwidth(axes, np.empty((0, axes.size)), self.bandwidth_scale)
        sigma = checked_bandwidth("bandwidth", self.bandwidth, axes.size) if given else chosen
        self.add_buffer("sigma", sigma, layout=given)
        reach = _SHARPENED_HORIZON if self.sharpen else UNDERFLOW
        self._store = choose_store(self, on_actions.box if self.actions.continuous else None, reach)
        self._measures_bandwidth = not given and not axes.discrete.all()
        centres = self.initial_value is None and _may_depart(self)
        self._add_optional_buffer("centring", steady_level()[: int(centres)])
        early.add_sample(self, on_actions.place_size, early.STEPS if self._measures_bandwidth or centres else 0)
        layout = np.concatenate([[self.actions.count], on_actions.sigma, on_actions.box.ravel()])
        self.add_buffer("layout", layout, layout=True)
        self._start()

    def _start(self) -> None:
        """Begin with nothing learned."""
        self._store.clear(self)
        self.add_buffer("running", np.array([1, 1, math.inf, -math.inf]))
        self.add_buffer("health", health.new_health())
        self._add_window()

    def _add_window(self) -> None:
        pair = self.axes.size + self._kernel_on_actions.place_size
        self.add_buffer("trails", np.zeros(1, TRAIL).view(float), per_env=True)
        self.add_buffer("pending", np.zeros((self.n_steps, 1), PENDING).view(float), per_env=True)
        self.add_buffer("pairs", np.zeros((self.n_steps, pair)), per_env=True)
        self.add_buffer("expected", np.zeros(self.axes.size), per_env=True)
        self.add_buffer("allowed", np.ones(self.actions.count, dtype=bool), per_env=True)

    def _check_state(self, theirs: dict[str, torch.Tensor], prefix: str) -> None:
        if self._arrays["pairs"].shape[1] != self.n_steps:  # a stored run's setting has replaced the default
            self._add_window()
        super()._check_state(theirs, prefix)

    # For compiled code

    @property
    def rules(self) -> Rules:  # type: ignore[override]
        return make_rules(self._store.read, self._store.deposit, self.actions.continuous)

    def compiled_state(self) -> State:
        arrays, on_actions, action_axes = self._arrays, self._kernel_on_actions, self.actions.axes
        if self.actions.continuous and self.exploration == "boltzmann":
            raise InputError("Boltzmann exploration needs discrete actions; use epsilon-greedy")
        if not 0 <= arrays["used"][0] <= min(len(arrays[name]) for name in self._store.buffers):
            raise InputError("the agent's buffers have different lengths; load a whole state_dict")
        store, sums = self._store.compiled(self)
        c = self.c or min(1 / max(1 - self.gamma, 1e-3), _CONTROL_C if self.n_steps > 1 else math.inf)
        records = arrays["trails"].view(TRAIL), arrays["pending"].view(PENDING)
        return State(
            policy=self._acting[0],
            store=store,
            sums=sums,
            search=new_search(on_actions.box, sums if self._store.spread and self.actions.continuous else None),
            steps=build_steps(self.step_sizes, c, self.steps),
            running=arrays["running"].view(RUNNING),
            window=Window(*records, arrays["pairs"], arrays["expected"], arrays["allowed"]),
            early=early.sample_of(self),
            health=arrays["health"],
            mixing=on_actions.mixing,
            action_bandwidth=on_actions.sigma,
            action_box=np.array([action_axes.low, action_axes.high]),
            whole_action=action_axes.discrete,
            gamma=self.gamma,
            sharpen=self.sharpen,
            initial_value=math.nan if self.initial_value is None else self.initial_value,
            level=level_of(self),
            needs_evidence=self.needs_evidence,
            memo=np.zeros(1, MEMO),
            known=np.zeros(self.actions.count, dtype=bool),
            query=np.zeros(self.axes.size),
            values=np.zeros(self.actions.count),
            place=np.zeros(on_actions.place_size),
            atom=np.zeros(1, ATOM),
            chosen=np.zeros(action_axes.size),
        )

    def attend(self) -> None:
        state = self._bound().value
        state.memo[0].fresh = 0.0
        if lift := end_search(self):
            self._lift(state, lift)
        self._fold_scales(state)
        health.check_overflow(state.health, _ADVICE)
        if needs_next_block(state.steps, self.steps):
            self._forget_views()
        if self._store.is_full(self) and self._measures_bandwidth and self.steps > early.STEPS:
            self._widen_bandwidth()
        self._store.attend(self)
        self._review()

    def _lift(self, state: State, lift: Lift) -> None:
        targets = self._arrays["running"][2:]  # the lowest and the highest
        for weights in (self._arrays[name] for name in self._store.weight_buffers):
            for change in (lift.charge, lift.credit):
                change(weights[..., NU], weights[..., MU] / units(state))
        lift.charge(targets)
        targets[:] = targets.min(), targets.max() + max(lift.rate, 0.0) * lift.horizon

    def _fold_scales(self, state: State) -> None:
        """Move the running scales into the weights before they underflow."""
        running = state.running[0]
        if min(running.mu_scale, running.nu_scale) <= SMALLEST_SCALE:
            for weights in (self._arrays[name] for name in self._store.weight_buffers):
                weights *= running.mu_scale, running.nu_scale
                weights[np.abs(weights).max(axis=-1) < NEGLIGIBLE] = 0.0
            state.window.pending["weight"] *= running.nu_scale
            running.mu_scale = running.nu_scale = 1.0

    def _review(self) -> None:
        observations = early.observations_to_review(self)
        if observations is None:
            return
        sigma, sample = auto_bandwidth(self.axes, observations, self.bandwidth_scale), early.taken_so_far(self)
        level = level_for(sample, sample.obs, sample.next_obs, self.gamma, False)[: len(self._arrays["centring"])]
        if not np.array_equal(sigma, self.sigma) or (len(level) and calls_for_restart(level, self)):
            places, continuous = early.sample_of(self).actions, self.actions.continuous
            self._hold("sigma", sigma)
            self._hold("centring", level)
            self._start()
            early.learn_again(self, places * self._kernel_on_actions.sigma if continuous else places[:, 0].astype(int))
        early.drop_if_complete(self)

    def _widen_bandwidth(self) -> None:
        """If the states have spread far past the early ones, move both measures to a bandwidth that suits them."""
        sigma = self._arrays["sigma"]
        suited = auto_bandwidth(self.axes, self._store.positions(self), self.bandwidth_scale)
        if (suited < _OUTGROWN * sigma).all():
            return
        atoms = Moving(*(np.ascontiguousarray(column) for column in self._store.contents(self)))
        self._hold("sigma", np.where(suited < _OUTGROWN * sigma, sigma, suited))
        self._store.clear(self)
        done = 0
        while done < len(atoms.states):
            done = depositor(self._store.deposit)(self._bound().state(), Packed(atoms), done)
            self._store.attend(self)

    # Tensors

    @property
    def store_in_use(self) -> str:
        return "lattice" if self._store.spread else "exact"

    @property
    def value_level(self) -> float:
        """The value from which the targets in nu are measured."""
        return value_of_level(self)

    def measures(self) -> Measures:
        """A copy of both measures. On a lattice, the atoms are its nodes."""
        running, (states, places, weights) = self._bound().value.running[0], self._store.contents(self)
        sigma = torch.from_numpy(self._kernel_on_actions.sigma)
        actions = places * sigma if self.actions.continuous else places[:, 0].long()
        tensors = states, actions, weights[:, MU] * running.mu_scale, weights[:, NU] * running.nu_scale
        return Measures(*(tensor.to(self._result_like.device, copy=True) for tensor in tensors))

    def forward(self, obs: Any, actions: Any = None, bandwidth: Any = None) -> torch.Tensor:
        """Q-values as [batch, actions], or as [batch] for the given `actions`. For a Box, no `actions` gives the
        supremum, as [batch, 1].

        The result is differentiable in `obs`, continuous `actions` and `bandwidth`, which overrides `sigma`.
        """
        wants_torch = bandwidth is not None or self.kernel or self._result_like.device.type != "cpu"
        wants_torch = wants_torch or (getattr(obs, "requires_grad", False) and torch.is_grad_enabled())
        if not self.actions.continuous:
            values = self._in_torch(obs, None, bandwidth) if wants_torch else super().forward(obs)
            return values if actions is None else values[torch.arange(len(values)), self.actions.codes(actions)]
        if actions is not None:
            return self._in_torch(obs, _as_tensor(actions, self.actions.codes(actions)), bandwidth)[:, 0]
        return self._in_torch(obs, self._peaks(obs), bandwidth) if wants_torch else super().forward(obs)

    def _overrides_forward(self) -> bool:
        return overrides(self, QMeasure, "forward")

    def _peaks(self, obs: Any) -> torch.Tensor:
        """Where the compiled search finds each supremum. Unlike `act`, this rounds nothing and draws nothing."""
        rows, binding = self.axes.checked(obs), self._bound()
        peaks = self.actions.empty_codes(len(rows))
        for row, peak in zip(rows, peaks, strict=True):
            binding.entry.value_rows(binding.state(), row[None], np.empty((1, 1)), False)
            peak[:] = binding.value.search.best * self._kernel_on_actions.sigma
        return torch.from_numpy(peaks)

    def _in_torch(self, obs: Any, actions: torch.Tensor | None, bandwidth: Any) -> torch.Tensor:
        state, device, axes, sigma = self._bound().value, self._result_like.device, self.axes.size, self.sigma
        queries = _as_tensor(obs, self.axes.checked(obs)).to(device)
        if bandwidth is not None:
            checked = checked_bandwidth("bandwidth", bandwidth, axes)
            sigma = _as_tensor(bandwidth.expand(axes) if torch.is_tensor(bandwidth) else None, checked)
        if actions is not None:
            queries = torch.hstack([queries, actions.to(device) / queries.new_tensor(self._kernel_on_actions.sigma)])
        sums = kernel_sums(self._store.view(self, sigma.to(device)), queries, self.actions.count)
        sums = sums.new_tensor(state.mixing) @ sums if state.mixing.size else sums
        known = sums[..., MU] > NEGLIGIBLE
        ratio = sums[..., NU] / torch.where(known, sums[..., MU], 1.0) * units(state)
        return (torch.where(known, ratio, fallback(state)) + self.value_level).to(self._result_like)

    # For the trainer and the tuner

    def check_values(self) -> None:
        super().check_values()
        health.check_growth(
            self._arrays["health"], self.gamma, self.steps, self.initial_value or self.value_level, _ADVICE
        )

    def diagnostics(self) -> dict[str, float]:
        return super().diagnostics() | {
            "train/td_error": health.mean_error(self._arrays["health"], self.steps),
            "train/atoms": int(np.count_nonzero(self._arrays["weights"][: self._arrays["used"][0], ..., MU])),
        }

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        epsilon_end = trial.suggest_float("epsilon_end", 0.002, 0.3, log=True)
        return {
            "epsilon": linear(1, epsilon_end, trial.suggest_float("epsilon_steps", 10, 2e4, log=True)),
            "c": trial.suggest_float("c", 2, 50, log=True),
            "n_steps": trial.suggest_int("n_steps", 1, 32, log=True),
            "sharpen": trial.suggest_float("sharpen", 0.5, 1),
            "bandwidth_scale": trial.suggest_float("bandwidth_scale", 0.3, 2, log=True),
        }


def _as_tensor(given: Any, checked: np.ndarray) -> torch.Tensor:
    """The checked values, still attached to their gradient if they came as a tensor."""
    return given.double().reshape(checked.shape) if torch.is_tensor(given) else torch.from_numpy(checked)
