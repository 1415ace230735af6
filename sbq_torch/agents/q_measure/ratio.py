"""The paper's ratio of two smoothed measures, on atoms or on a lattice: its buffers and their upkeep."""

import math
from typing import Any

import numpy as np
import torch

from sbq_torch.agents import early, health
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
from sbq_torch.errors import InputError
from sbq_torch.jit import Packed

from .atoms import UNDERFLOW, Atoms
from .choices import auto_bandwidth, checked_bandwidth, checked_widening, choose_store, may_depart
from .frozen import AtomSums, FrozenRatio, LatticeSums, WidenedSums
from .rule import make_rules
from .state import MEMO, PENDING, RUNNING, SMALLEST_SCALE, TRAIL, State, Window, units
from .step_sizes import build_steps, needs_next_block
from .store import ATOM, MU, NEGLIGIBLE, NU, Contents, Measures, depositor
from .supremum import new_search
from .wandering import wandering_of

ADVICE = "use step_sizes='tied', or lower sharpen"
_OUTGROWN = 4.0
_CONTROL_C = 20.0
_SHARPENED_HORIZON = 6.0


class Ratio:
    def __init__(self, agent: Any) -> None:
        axes, given, on_actions = agent.axes, agent.bandwidth is not None, agent._kernel_on_actions
        chosen = auto_bandwidth(axes, np.empty((0, axes.size)), agent.bandwidth_scale)
        sigma = checked_bandwidth("bandwidth", agent.bandwidth, axes.size) if given else chosen
        agent.add_buffer("sigma", sigma, layout=given)
        reach = _SHARPENED_HORIZON if agent.sharpen else UNDERFLOW
        self._store = choose_store(agent, on_actions.box if agent.actions.continuous else None, reach)
        self._measures_bandwidth = not given and not axes.discrete.all()
        centres = agent.initial_value is None and may_depart(agent)
        agent._add_optional_buffer("centring", steady_level()[: int(centres)])
        early.add_sample(agent, on_actions.place_size, early.STEPS if self._measures_bandwidth or centres else 0)
        layout = np.concatenate([[agent.actions.count], on_actions.sigma, on_actions.box.ravel()])
        agent.add_buffer("layout", layout, layout=True)
        self._start(agent)

    def _start(self, agent: Any) -> None:
        """Begin with nothing learned."""
        self._store.clear(agent)
        agent.add_buffer("running", np.array([1, 1, math.inf, -math.inf]))
        agent.add_buffer("health", health.new_health())
        self.add_window(agent)

    def add_window(self, agent: Any) -> None:
        pair = agent.axes.size + agent._kernel_on_actions.place_size
        agent.add_buffer("trails", np.zeros(1, TRAIL).view(float), per_env=True)
        agent.add_buffer("pending", np.zeros((agent.n_steps, 1), PENDING).view(float), per_env=True)
        agent.add_buffer("pairs", np.zeros((agent.n_steps, pair)), per_env=True)
        agent.add_buffer("expected", np.zeros(agent.axes.size), per_env=True)
        agent.add_buffer("allowed", np.ones(agent.actions.count, dtype=bool), per_env=True)

    @property
    def name(self) -> str:
        return "lattice" if self._store.spread else "exact"

    def rules(self, agent: Any) -> Rules:
        return make_rules(self._store.read, self._store.deposit, agent.actions.continuous)

    def compiled_state(self, agent: Any) -> State:
        arrays, on_actions, action_axes = agent._arrays, agent._kernel_on_actions, agent.actions.axes
        if not 0 <= arrays["used"][0] <= min(len(arrays[name]) for name in self._store.buffers):
            raise InputError("the agent's buffers have different lengths; load a whole state_dict")
        store, sums = self._store.compiled(agent)
        c = agent.c or min(1 / max(1 - agent.gamma, 1e-3), _CONTROL_C if agent.n_steps > 1 else math.inf)
        records = arrays["trails"].view(TRAIL), arrays["pending"].view(PENDING)
        return State(
            policy=agent._acting[0],
            store=store,
            sums=sums,
            search=new_search(on_actions.box, sums if self._store.spread and agent.actions.continuous else None),
            steps=build_steps(agent.step_sizes, c, agent.steps),
            running=arrays["running"].view(RUNNING),
            window=Window(*records, arrays["pairs"], arrays["expected"], arrays["allowed"]),
            early=early.sample_of(agent),
            health=arrays["health"],
            mixing=on_actions.mixing,
            action_bandwidth=on_actions.sigma,
            wandering=wandering_of(agent),
            gamma=agent.gamma,
            sharpen=agent.sharpen,
            initial_value=math.nan if agent.initial_value is None else agent.initial_value,
            level=level_of(agent),
            needs_evidence=agent.needs_evidence,
            memo=np.zeros(1, MEMO),
            known=np.zeros(agent.actions.count, dtype=bool),
            query=np.zeros(agent.axes.size),
            values=np.zeros(agent.actions.count),
            place=np.zeros(on_actions.place_size),
            atom=np.zeros(1, ATOM),
            chosen=np.zeros(action_axes.size),
        )

    def attend(self, agent: Any) -> None:
        state = agent._bound().value
        state.memo[0].fresh = 0.0
        if lift := end_search(agent):
            self._lift(agent, state, lift)
        self._fold_scales(agent, state)
        health.check_overflow(state.health, ADVICE)
        if needs_next_block(state.steps, agent.steps):
            agent._forget_views()
        if self._store.is_full(agent) and self._measures_bandwidth and agent.steps > early.STEPS:
            self._widen_bandwidth(agent)
        self._store.attend(agent)
        self._review(agent)

    def _lift(self, agent: Any, state: State, lift: Lift) -> None:
        targets = agent._arrays["running"][2:]  # the lowest and the highest
        for weights in (agent._arrays[name] for name in self._store.weight_buffers):
            for change in (lift.charge, lift.credit):
                change(weights[..., NU], weights[..., MU] / units(state))
        lift.charge(targets)
        targets[:] = targets.min(), targets.max() + max(lift.rate, 0.0) * lift.horizon

    def _fold_scales(self, agent: Any, state: State) -> None:
        """Move the running scales into the weights before they underflow."""
        running = state.running[0]
        if min(running.mu_scale, running.nu_scale) <= SMALLEST_SCALE:
            for weights in (agent._arrays[name] for name in self._store.weight_buffers):
                weights *= running.mu_scale, running.nu_scale
                weights[np.abs(weights).max(axis=-1) < NEGLIGIBLE] = 0.0
            state.window.pending["weight"] *= running.nu_scale
            running.mu_scale = running.nu_scale = 1.0

    def _review(self, agent: Any) -> None:
        observations = early.observations_to_review(agent)
        if observations is None:
            return
        sigma, sample = auto_bandwidth(agent.axes, observations, agent.bandwidth_scale), early.taken_so_far(agent)
        level = level_for(sample, sample.obs, sample.next_obs, agent.gamma, False)[: len(agent._arrays["centring"])]
        if not np.array_equal(sigma, agent.sigma) or (len(level) and calls_for_restart(level, agent)):
            places, continuous = early.sample_of(agent).actions, agent.actions.continuous
            agent._hold("sigma", sigma)
            agent._hold("centring", level)
            self._start(agent)
            early.learn_again(
                agent, places * agent._kernel_on_actions.sigma if continuous else places[:, 0].astype(int)
            )
        early.drop_if_complete(agent)

    def _widen_bandwidth(self, agent: Any) -> None:
        """If the states have spread far past the early ones, move both measures to a bandwidth that suits them."""
        sigma = agent._arrays["sigma"]
        suited = auto_bandwidth(agent.axes, self._store.positions(agent), agent.bandwidth_scale)
        if (suited < _OUTGROWN * sigma).all():
            return
        atoms = Contents._make(map(np.ascontiguousarray, self._store.contents(agent)))
        agent._hold("sigma", np.where(suited < _OUTGROWN * sigma, sigma, suited))
        self._store.clear(agent)
        self._deposit(agent, atoms)

    def begin_with(self, agent: Any, atoms: Contents, observations: np.ndarray) -> None:
        """Take these atoms in place of any learning. The observations set a bandwidth that was not given."""
        early.add_sample(agent, agent._kernel_on_actions.place_size, 0)
        agent._hold("centring", steady_level()[:0])
        if self._measures_bandwidth:
            agent._hold("sigma", auto_bandwidth(agent.axes, observations, agent.bandwidth_scale))
        self._start(agent)
        targets = atoms.weights[:, NU] / atoms.weights[:, MU]
        agent._arrays["running"][2:] = targets.min(), targets.max()
        self._deposit(agent, atoms)

    def _deposit(self, agent: Any, atoms: Contents) -> None:
        done = 0
        while done < len(atoms.states):
            done = depositor(self._store.deposit)(agent._bound().state(), Packed(atoms), done)
            self._store.attend(agent)

    # Tensors

    def frozen(self, agent: Any, bandwidth: torch.Tensor | None = None) -> FrozenRatio:
        state, own, actions = agent._bound().value, agent._arrays["sigma"], agent.actions.count
        atoms = state.store if isinstance(state.store, Atoms) else state.store.head
        sums: AtomSums | LatticeSums
        if atoms is state.store or atoms.used[0] < len(atoms.states):  # a lattice reads its first atoms while few
            contents = Contents._make(column[: atoms.used[0]] for column in atoms[:3])
            sums = AtomSums(contents, own if bandwidth is None else bandwidth, atoms.horizon, actions, agent.kernel)
        elif bandwidth is None:
            sums = LatticeSums(state.store)
        else:
            sums = WidenedSums(state.store, self._store.contents(agent), own, checked_widening(bandwidth, own), actions)
        return FrozenRatio(state, sums, agent.value_level)

    def value_level(self, agent: Any) -> float:
        return value_of_level(agent)

    def measures(self, agent: Any) -> Measures:
        running, (states, places, weights) = agent._bound().value.running[0], self._store.contents(agent)
        actions = places * agent._kernel_on_actions.sigma if agent.actions.continuous else places[:, 0].astype(np.int64)
        masses = weights[:, MU] * running.mu_scale, weights[:, NU] * running.nu_scale
        return Measures._make(map(torch.tensor, (states, actions, *masses)))

    def diagnostics(self, agent: Any) -> dict[str, float]:
        return {"train/atoms": int(np.count_nonzero(agent._arrays["weights"][: agent._arrays["used"][0], ..., MU]))}
