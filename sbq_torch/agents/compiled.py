"""Agents whose per-step maths is compiled. The same functions serve the fused loop, `act`, `update` and `fit`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..jit import native
from ..packing import Packed
from ..spaces import within
from .base import Agent, finite_reward, truth

_ROWS_PER_CALL = 20_000  # Ctrl-C waits for a compiled call to end


class Rules(NamedTuple):
    """Functions marked `inline` or `numba.njit`. `agent` is what `compiled_state` returned, and `obs` a vector.

    act(agent, obs, explore) -> the index of a finite action, or a vector for a Box.
    update(agent, obs, action, reward, next_obs, terminated) -> True, or False to have `attend` called next.
    q_values(agent, obs, out): write one value per action.
    """

    act: Callable[..., Any]
    update: Callable[..., bool]
    q_values: Callable[..., None]


class _EntryPoints(NamedTuple):
    act: Any
    update: Any
    act_rows: Any
    fit_rows: Any
    value_rows: Any


class _Call(NamedTuple):
    agent: Any
    limits: np.ndarray
    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray


class _Log(NamedTuple):
    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: np.ndarray
    ended: np.ndarray


_REFUSED, _LEARNED, _NEEDS_ATTENTION = range(3)


@functools.cache
def _entry_points(rules: Rules) -> _EntryPoints:
    """Wrap the rules for calls from Python. Each wrapper compiles when first called."""
    act, update, q_values = rules

    @native
    def act_once(call: _Call, explore: bool) -> bool:
        if not within(call.limits, call.obs):
            return False
        call.action[0] = act(call.agent, call.obs, explore)
        return True

    @native
    def update_once(call: _Call, reward: float, terminated: bool) -> int:
        if not (within(call.limits, call.obs) and within(call.limits, call.next_obs)):
            return _REFUSED
        carry_on = update(call.agent, call.obs, call.action[0], reward, call.next_obs, terminated)
        call.agent.policy.steps[0] += 1
        return _LEARNED if carry_on else _NEEDS_ATTENTION

    @native
    def act_rows(agent: Any, obs: np.ndarray, actions: np.ndarray, explore: bool) -> None:
        for row in range(len(obs)):
            actions[row] = act(agent, obs[row], explore)

    @native
    def fit_rows(agent: Any, log: _Log, start: int, stop: int) -> int:
        for row in range(start, stop):
            carry_on = update(
                agent, log.obs[row], log.actions[row], log.rewards[row], log.next_obs[row], log.ended[row]
            )
            agent.policy.steps[0] += 1
            if not carry_on:
                return row + 1
        return stop

    @native
    def value_rows(agent: Any, obs: np.ndarray, out: np.ndarray) -> None:
        for row in range(len(obs)):
            q_values(agent, obs[row], out[row])

    return _EntryPoints(act_once, update_once, act_rows, fit_rows, value_rows)


class _Bound:
    """An agent's views, with scratch arrays and entry points ready for one call per step."""

    def __init__(self, agent: "CompiledAgent") -> None:
        self.state, self.entry = Packed(agent.compiled_state()), _entry_points(agent.rules)
        self.obs, self.next_obs = np.zeros((2, agent.axes.size))
        self.action = agent.actions.empty_codes(1)
        self.call = Packed(_Call(self.state.value, agent.axes.limits, self.obs, self.next_obs, self.action))
        self.acts_in_python = callable(agent.exploration)
        self.own_forward = agent.overrides_forward() and not agent.actions.continuous


class CompiledAgent(Agent):
    """An agent made of `rules` and a `compiled_state`: a NamedTuple of settings and views, with a `policy` field.

    The trainer fuses the rules with a compiled environment unless `act`, `update` or `forward` is overridden.
    """

    rules: Rules

    def compiled_state(self) -> Any:
        """Build the first argument of the rules. It is rebuilt whenever a `Setting` or an added buffer is replaced."""
        raise NotImplementedError(f"{type(self).__name__} must define compiled_state")

    def attend(self) -> None:
        """Do what compiled code cannot, such as growing a buffer. This may be called when nothing needs doing."""

    @functools.cached_property
    def bound(self) -> _Bound:
        return _Bound(self)

    def forget_views(self, buffers_changed: bool = True) -> None:
        super().forget_views(buffers_changed)
        vars(self).pop("bound", None)

    def runs_compiled(self, explore: bool) -> bool:
        """Whether the rules alone say how this agent acts and learns."""
        if explore and callable(self.exploration):
            return False
        return not (self.overrides(CompiledAgent, "act", "update") or self.overrides_forward())

    def overrides_forward(self) -> bool:
        """Whether `forward` may give other values than the rules do."""
        return self.overrides(CompiledAgent, "forward")

    def act(self, obs: Any, explore: bool = True) -> Any:
        bound = self.bound
        if bound.own_forward or (bound.acts_in_python and explore):
            return super().act(obs, explore)
        self.axes.write(obs, bound.obs)
        if not bound.entry.act(bound.call, bool(explore)):
            self.axes.require(obs)  # names the fault
        return self.actions.action(bound.action[0])

    def update(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        bound = self.bound
        self.axes.write(obs, bound.obs)
        self.axes.write(next_obs, bound.next_obs)
        bound.action[0] = self.actions.code(action)
        ended = terminated if type(terminated) is bool else truth(terminated)
        status = bound.entry.update(bound.call, finite_reward(reward), ended)
        if status == _NEEDS_ATTENTION:
            self.attend()
        elif status == _REFUSED:
            self.axes.require(obs)  # one of these two names the fault
            self.axes.require(next_obs)

    update.checks_and_counts = update  # type: ignore[attr-defined]

    def forward(self, obs: Any) -> torch.Tensor:
        rows = self.axes.checked(obs)
        out = np.empty((len(rows), self.actions.count or 1))
        self.bound.entry.value_rows(self.bound.state, rows, out)
        return torch.from_numpy(out).to(self.output)

    def _act_rows(self, rows: np.ndarray, explore: bool) -> np.ndarray:
        if not self.runs_compiled(explore):
            return super()._act_rows(rows, explore)
        codes = self.actions.empty_codes(len(rows))
        self.bound.entry.act_rows(self.bound.state, rows, codes, explore)
        return self.actions.batch(codes)

    def _fit_rows(self, *columns: np.ndarray) -> None:
        if self.overrides(CompiledAgent, "update"):
            return super()._fit_rows(*columns)
        self.fit_compiled(*columns)

    def fit_compiled(self, *columns: np.ndarray) -> None:
        """Apply the rules to checked columns."""
        log, row, rows = Packed(_Log(*columns)), 0, len(columns[0])
        while row < rows:
            row = self.bound.entry.fit_rows(self.bound.state, log, row, min(row + _ROWS_PER_CALL, rows))
            self.attend()
