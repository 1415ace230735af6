"""Q-measure-learning as an agent: its settings, buffers and tensors. The rule itself is in `measures/rule.py`."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space

from ..errors import InputError, number, one_of, whole
from ..measures import rule
from ..measures.atoms import UNDERFLOW, Kernel, user_exponents
from ..measures.choices import auto_bandwidth, checked_bandwidth, choose_store
from ..measures.smoothing import gaussian, kernel_sums
from ..measures.store import HIGHEST, MU, NEGLIGIBLE, NU, Measures, Moving, depositor
from ..measures.supremum import new_search
from ..packing import Packed
from ..schedules import Schedule, as_schedule, linear, polynomial
from ..settings import Setting, unchecked
from . import health
from .compiled import CompiledAgent, Rules

_PAPER_STEPS = (polynomial(1, 0.9), polynomial(1, 1))
_EARLY_STEPS = 512
_OUTGROWN = 4.0
_LISTED_STEPS = 1024
_MAX_MIXED_ACTIONS = 4096
_CONTROL_STEPS, _CONTROL_SHARPEN, _CONTROL_C = 6, 0.9, 20.0
_ACTION_SHARE = 1 / 8  # of a Box's range
_SHARPENED_HORIZON = 6.0
_ADVICE = "use step_sizes='tied', or lower sharpen"


def _optional(check: Callable[..., Any], *limits: float) -> Setting[Any]:
    return Setting(lambda name, value: None if value is None else check(name, value, *limits), fixed=True)


def _step_sizes(name: str, value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, str):
        return None if one_of(name, value, ("tied", "paper")) == "tied" else _PAPER_STEPS
    if not isinstance(value, list | tuple) or isinstance(value, Schedule) or len(value) != 2:
        raise InputError(f"{name} must be 'tied', 'paper' or a pair (alpha, beta), not {value!r}")
    return tuple(step if _is_function(step) else as_schedule(name, step, 1) for step in value)


def _is_function(step: Any) -> bool:
    return callable(step) and not isinstance(step, Schedule)


def _kernel(name: str, value: Any) -> Kernel:
    if not callable(value):
        raise InputError(f"{name} must be a function of two sets of states, not {value!r}")
    return value


class QMeasure(CompiledAgent):
    """Kernel-smoothed Q-learning for continuous states, from one trajectory.

    bandwidth: sigma in the observation's units, one number or one per axis. Left out, it is chosen from the bounds
        or the first 512 transitions. `sigma` holds the one in use.
    bandwidth_scale: multiplies a bandwidth that is chosen automatically.
    action_bandwidth: sigma for a Box of actions. Given for discrete actions, it makes them ordered.
    step_sizes: "tied", "paper", or a pair (alpha, beta) of numbers, schedules or functions of n = 1, 2, ...
    c: of the tied steps c / (n + c - 1). By default 1 / (1 - gamma), at most 20 with multi-step returns.
    n_steps: the longest return. By default 6 with tied steps and a choice of actions, and otherwise 1.
    sharpen: from 0 to 1, how much of the smoothing error to undo. By default 0.9 with multi-step returns and no
        `bandwidth` given, and otherwise 0, which converges to the paper's limit for that bandwidth.
    store: "auto", "exact" (atoms) or "lattice".
    max_atoms: merge near atoms to stay within this many.
    kernel: in place of the Gaussian on states: `(x[m, axes], y[n, axes]) -> [m, n]`, in torch.
    initial_value: where there is no data. By default, the value nearest 0 in the range of the targets so far.
    """

    bandwidth = Setting(unchecked, fixed=True)
    bandwidth_scale = Setting(number, 1e-3, 1e3, fixed=True)
    action_bandwidth = Setting(unchecked, fixed=True)
    step_sizes = Setting(_step_sizes, fixed=True)
    store = Setting(one_of, ("auto", "exact", "lattice"), fixed=True)
    c = _optional(number, 1, 1e6)
    n_steps = _optional(whole, 1, 1000)
    sharpen = _optional(number, 0, 1)
    max_atoms = _optional(whole, 2)
    kernel = _optional(_kernel)
    initial_value = _optional(number)
    sigma: torch.Tensor
    weights: torch.Tensor
    used: torch.Tensor
    running: torch.Tensor
    window: torch.Tensor
    early: torch.Tensor
    health: torch.Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        bandwidth: Any = None,
        bandwidth_scale: float = 1.0,
        action_bandwidth: Any = None,
        step_sizes: Any = "tied",
        c: float | None = None,
        n_steps: int | None = None,
        sharpen: float | None = None,
        store: str = "auto",
        max_atoms: int | None = None,
        kernel: Kernel | None = None,
        initial_value: float | None = None,
        epsilon: float | str | Schedule = "linear(1.0, 0.03, 2000.0)",
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, epsilon=epsilon, **settings)
        self.bandwidth, self.action_bandwidth, self.step_sizes, self.c = bandwidth, action_bandwidth, step_sizes, c
        self.store, self.max_atoms, self.kernel, self.initial_value = store, max_atoms, kernel, initial_value
        self.bandwidth_scale = bandwidth_scale
        tied, axes = self.step_sizes is None, self.axes
        self.n_steps = (_CONTROL_STEPS if tied and self.actions.count != 1 else 1) if n_steps is None else n_steps
        self.sharpen = (
            _CONTROL_SHARPEN * (tied and self.n_steps > 1 and bandwidth is None) if sharpen is None else sharpen
        )
        if not tied and (self.sharpen or self.c):
            raise InputError("c and sharpen need step_sizes='tied'")
        if self.kernel:
            sample = torch.tensor(np.clip(0.0, axes.low, axes.high))
            user_exponents(self.kernel, sample.repeat(2, 1), sample.repeat(3, 1))

        self._describe_actions()
        chosen = auto_bandwidth(axes, np.empty((0, axes.size)), self.bandwidth_scale)
        self.add_buffer("sigma", chosen if bandwidth is None else checked_bandwidth("bandwidth", bandwidth, axes.size))
        self._horizon = _SHARPENED_HORIZON if self.sharpen else UNDERFLOW
        self._store = choose_store(self, self._box if self.actions.continuous else None, self._horizon)
        early_steps = _EARLY_STEPS if bandwidth is None and not axes.discrete.all() else 0
        self.add_buffer("early", np.zeros((early_steps, 2 + 2 * axes.size + self.place_size)))
        self.add_buffer("layout", np.concatenate([[self.actions.count], self._action_sigma, self._box.ravel()]))
        self._relearning = False
        self._clear()

    def _describe_actions(self) -> None:
        actions, given = self.actions, self.action_bandwidth
        self.place_size = actions.axes.size if actions.continuous else 1
        self._action_box = np.array([actions.axes.low, actions.axes.high])
        default = np.maximum(_ACTION_SHARE * np.ptp(self._action_box, axis=0), 1e-100)
        self._action_sigma = (
            default if given is None else checked_bandwidth("action_bandwidth", given, actions.axes.size)
        )
        self._box = self._action_box / self._action_sigma if actions.continuous else np.zeros((2, 1))
        self._mixing = np.empty((0, 0))
        if given is not None and not actions.continuous:
            if actions.count > _MAX_MIXED_ACTIONS:
                raise InputError(f"at most {_MAX_MIXED_ACTIONS:,} ordered actions can share a kernel; use a Box")
            vectors = torch.from_numpy(actions.vectors(np.arange(actions.count)))
            self._mixing = torch.exp(-gaussian(torch.from_numpy(self._action_sigma))(vectors, vectors)).numpy()

    def _clear(self) -> None:
        self._store.clear(self)
        self.add_buffer("running", np.array([1, 1, math.inf, -math.inf, 0, 0, 0]))
        self.add_buffer("window", np.zeros((self.n_steps, rule.PAIR + self.axes.size + self.place_size)))
        self.add_buffer("expected", np.zeros(self.axes.size))
        self.add_buffer("health", health.new_health())

    # For compiled code

    @property
    def rules(self) -> Rules:  # type: ignore[override]
        return rule.make_rules(self._store.read, self._store.deposit, self.actions.continuous)

    def compiled_state(self) -> rule.State:
        if self.actions.continuous and self.exploration == "boltzmann":
            raise InputError("Boltzmann exploration needs discrete actions; use epsilon-greedy")
        if not 0 <= int(self.used) <= min(len(self.get_buffer(name)) for name in self._store.buffers):
            raise InputError("the agent's buffers have different lengths; load a whole state_dict")
        store, sums = self._store.compiled(self)
        saved: dict[str, Any] = {
            name: self.get_buffer(name).numpy() for name in ("running", "window", "expected", "early", "health")
        }
        return rule.State(
            **saved,
            policy=self.policy,
            store=store,
            sums=sums,
            search=new_search(self._box, sums if self._store.spread and self.actions.continuous else None),
            steps=self._steps(),
            mixing=self._mixing,
            action_bandwidth=self._action_sigma,
            action_box=self._action_box,
            gamma=self.gamma,
            sharpen=self.sharpen,
            initial_value=math.nan if self.initial_value is None else self.initial_value,
            memo=np.zeros(rule.QUERY + self.axes.size),
            values=np.zeros(self.actions.count),
            place=np.zeros(self.place_size),
            atom=np.zeros(HIGHEST + 1),
            chosen=np.zeros(self.actions.axes.size),
        )

    def _steps(self) -> rule.Steps:
        c = self.c or min(1 / max(1 - self.gamma, 1e-3), _CONTROL_C if self.n_steps > 1 else math.inf)
        if self.step_sizes is None:
            return rule.Steps(rule.TIED, c, *_PAPER_STEPS, np.zeros((1, 2)))
        if not any(map(_is_function, self.step_sizes)):
            return rule.Steps(rule.SCHEDULED, c, self.step_sizes[0], self.step_sizes[1], np.zeros((1, 2)))
        return rule.Steps(rule.LISTED, c, *_PAPER_STEPS, self._listed_steps(self.step_sizes[0], self.step_sizes[1]))

    def _listed_steps(self, alpha: Any, beta: Any) -> np.ndarray:
        """Compiled code cannot call a user's functions, so it gets their values a block at a time."""
        first = self.steps - self.steps % _LISTED_STEPS
        sizes = [(alpha(n + _is_function(alpha)), beta(n) if n else 1.0) for n in range(first, first + _LISTED_STEPS)]
        return np.array([[number("a step size", size, 0, 1) for size in pair] for pair in sizes])

    def attend(self) -> None:
        state, steps = self.bound.state.value, self.steps
        state.memo[rule.FRESH] = 0.0
        scales = state.running[: rule.LOWEST_TARGET]
        if scales.min() <= rule.SMALLEST_SCALE:  # fold the scales into the weights before they underflow
            for name in self._store.weight_buffers:
                weights = self.get_buffer(name).numpy()
                weights *= scales
                weights[np.abs(weights).max(axis=-1) < NEGLIGIBLE] = 0.0
            state.window[:, rule.WEIGHT] *= scales[NU]
            scales[:] = 1.0
        health.check_overflow(state.health, _ADVICE)
        if state.steps.kind == rule.LISTED and steps % _LISTED_STEPS == 0:
            self.forget_views()
        if self._store.is_full(self) and 0 < len(self.early) < steps and not self._relearning:
            self._widen_bandwidth()
        self._store.attend(self)
        if 0 < steps <= len(self.early) and steps & (steps - 1) == 0 and not self._relearning:
            self._choose_bandwidth()

    def _choose_bandwidth(self) -> None:
        """Measure the transitions so far, and if that changes the bandwidth, learn from them again."""
        early, axes = self.early.numpy()[: self.steps], self.axes.size
        rewards, ended, next_obs, obs, places = map(
            np.ascontiguousarray, np.split(early, [1, 2, 2 + axes, 2 + 2 * axes], 1)
        )
        sigma = auto_bandwidth(self.axes, np.vstack([obs, next_obs]), self.bandwidth_scale)
        if np.array_equal(sigma, self.sigma):
            return
        codes = places * self._action_sigma if self.actions.continuous else places[:, 0].astype(np.int64)
        columns = [column.copy() for column in (obs, codes, rewards[:, 0], next_obs, ended[:, 0].astype(bool))]
        self.add_buffer("sigma", sigma)
        self._clear()
        self.step_count.zero_()
        self._relearning = True
        try:
            self.fit_compiled(*columns)
        finally:
            self._relearning = False

    def _widen_bandwidth(self) -> None:
        """If the states have spread far past the early ones, move both measures to a bandwidth that suits them."""
        sigma = self.sigma.numpy()
        suited = auto_bandwidth(self.axes, self._store.positions(self), self.bandwidth_scale)
        if (suited < _OUTGROWN * sigma).all():
            return
        atoms = [np.ascontiguousarray(column) for column in self._store.contents(self)]
        self.add_buffer("sigma", np.where(suited < _OUTGROWN * sigma, sigma, suited))
        self._store.clear(self)
        done = 0
        while done < len(atoms[0]):
            done = depositor(self._store.deposit)(self.bound.state, Packed(Moving(atoms[0], atoms[1], atoms[2])), done)
            self._store.attend(self)

    def resizable_buffers(self) -> list[str]:
        return list(self._store.buffers)

    def layout_buffers(self) -> list[str]:
        return ["layout"] if self.bandwidth is None else ["layout", "sigma"]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.forget_views()  # a user's kernel runs on the agent's device
        return super()._apply(fn, recurse)

    # Tensors

    @property
    def store_in_use(self) -> str:
        return "lattice" if self._store.spread else "exact"

    def measures(self) -> Measures:
        """A copy of both measures. On a lattice, the atoms are its nodes."""
        states, places, weights = self._store.contents(self)
        actions = places * torch.from_numpy(self._action_sigma) if self.actions.continuous else places[:, 0].long()
        mu, nu = (weights * self.running[: rule.LOWEST_TARGET]).unbind(dim=1)
        return Measures(*(tensor.to(self.output.device, copy=True) for tensor in (states, actions, mu, nu)))

    def forward(self, obs: Any, actions: Any = None, bandwidth: Any = None) -> torch.Tensor:
        """Q-values as [batch, actions], or as [batch] for the given `actions`. For a Box, no `actions` gives the
        supremum, as [batch, 1].

        The result is differentiable in `obs`, continuous `actions` and `bandwidth`, which overrides `sigma`.
        """
        wants_torch = bandwidth is not None or self.kernel or self.output.device.type != "cpu"
        wants_torch = wants_torch or (getattr(obs, "requires_grad", False) and torch.is_grad_enabled())
        if self.actions.continuous:
            if actions is None and not wants_torch:
                return super().forward(obs)
            chosen = self._act_rows(self.axes.checked(obs), False) if actions is None else actions
            values = self._smoothed(obs, chosen, bandwidth)
            return values if actions is None else values[:, 0]
        values = self._smoothed(obs, None, bandwidth) if wants_torch else super().forward(obs)
        return values if actions is None else values[torch.arange(len(values)), self.actions.codes(actions)]

    def overrides_forward(self) -> bool:
        return self.overrides(QMeasure, "forward")

    def _smoothed(self, obs: Any, actions: Any, bandwidth: Any) -> torch.Tensor:
        def on_device(given: Any, checked: np.ndarray) -> torch.Tensor:
            source = given.double().reshape(checked.shape) if torch.is_tensor(given) else torch.from_numpy(checked)
            return source.to(self.output.device)

        states, places, weights = (tensor.to(self.output.device) for tensor in self._store.contents(self))
        queries, axes, spread = on_device(obs, self.axes.checked(obs)), self.axes.size, self._store.spread
        own = sigma = self.sigma.to(states)
        if bandwidth is not None:
            checked = checked_bandwidth("bandwidth", bandwidth, axes)
            sigma = on_device(bandwidth.expand(axes) if torch.is_tensor(bandwidth) else None, checked)
            if (sigma**2 <= spread * own**2).any():
                raise InputError(
                    "a lattice is already smoothed, so bandwidth must exceed 0.71 sigma; use store='exact'"
                )
        width = (sigma**2 - spread * own**2).sqrt()
        on_states = (lambda x, y: user_exponents(self.kernel, x, y)) if self.kernel else gaussian(width)
        horizon = UNDERFLOW if spread else self._horizon
        if self.actions.continuous:
            wanted = on_device(actions, self.actions.codes(actions)) / states.new_tensor(self._action_sigma)
            on_actions = gaussian(states.new_tensor(math.sqrt(1 - spread)))
            sums = kernel_sums(
                torch.hstack([queries, wanted]),
                torch.hstack([states, places]),
                lambda x, y: on_states(x[:, :axes], y[:, :axes]) + on_actions(x[:, axes:], y[:, axes:]),
                *(weights, torch.zeros_like(places[:, 0]).long(), 1, UNDERFLOW),
            )
        else:
            sums = kernel_sums(queries, states, on_states, weights, places[:, 0].long(), self.actions.count, horizon)
            sums = sums.new_tensor(self._mixing) @ sums if self._mixing.size else sums
        state, known = self.bound.state.value, sums[..., MU] > NEGLIGIBLE
        ratio = sums[..., NU] / torch.where(known, sums[..., MU], 1.0) * rule.units(state)
        return torch.where(known, ratio, rule.fallback(state)).to(self.output)

    # For the trainer and the tuner

    def check_values(self) -> None:
        super().check_values()
        health.check_growth(self.health.numpy(), self.gamma, self.steps, self.initial_value or 0.0, _ADVICE)

    def diagnostics(self) -> dict[str, float]:
        return super().diagnostics() | {
            "train/td_error": health.mean_error(self.health.numpy(), self.steps),
            "train/atoms": int(np.count_nonzero(self.weights.numpy()[: int(self.used), ..., MU])),
        }

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        epsilon_end = trial.suggest_float("epsilon_end", 0.002, 0.3, log=True)
        return {
            "epsilon": linear(1, epsilon_end, trial.suggest_float("epsilon_steps", 10, 2e4, log=True)),
            "gamma": 1 - trial.suggest_float("one_minus_gamma", 0.003, 0.1, log=True),
            "c": trial.suggest_float("c", 2, 50, log=True),
            "n_steps": trial.suggest_int("n_steps", 1, 32, log=True),
            "sharpen": trial.suggest_float("sharpen", 0.5, 1),
            "bandwidth_scale": trial.suggest_float("bandwidth_scale", 0.3, 2, log=True),
        }
