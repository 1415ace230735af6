"""A compiled agent's rules, and the entry points through which Python calls them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.exploration import Policy
from sbq_torch.jit import Packed, inline, is_compilable, native
from sbq_torch.spaces.axes import within

from .transitions import Transitions


@inline
def _nothing(agent: Any, terminated: bool) -> None:
    pass


class Rules(NamedTuple):
    """Functions marked `inline` or `numba.njit`. `agent` is what `compiled_state` returned, and `obs` a vector.

    act(agent, obs, explore) -> the index of a finite action, or a vector for a Box.
    update(agent, obs, action, reward, next_obs, terminated) -> True, or False to have `attend` called next.
    q_values(agent, obs, out): write one value per action.
    end_episode(agent, terminated): called after the last update of a training episode.
    masks: True once `update` bootstraps only from allowed actions, as `exploration.best_allowed` does.
    """

    act: Callable[..., Any]
    update: Callable[..., bool]
    q_values: Callable[..., None]
    end_episode: Callable[..., None] = _nothing
    masks: bool = False


class Batch(NamedTuple):
    obs: np.ndarray
    masks: np.ndarray
    actions: np.ndarray


class _EntryPoints(NamedTuple):
    act: Any
    update: Any
    end_episode: Any
    act_rows: Any
    fit_rows: Any
    value_rows: Any


class _Call(NamedTuple):
    agent: Any
    limits: np.ndarray
    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray


_REFUSED, _LEARNED, _NEEDS_ATTENTION = range(3)
_ARGUMENTS = {
    "act": "agent, obs, explore",
    "update": "agent, obs, action, reward, next_obs, terminated",
    "q_values": "agent, obs, out",
    "end_episode": "agent, terminated",
}


@inline
def _take_mask(policy: Policy, masks: np.ndarray, row: int) -> None:
    for action in range(len(policy.mask) if policy.masked else 0):
        policy.mask[action] = masks[row, action]


def _check_rules(rules: Rules) -> None:
    """Numba would report these mistakes from deep inside the loop."""
    for name, arguments in _ARGUMENTS.items():
        rule = getattr(rules, name)
        if not is_compilable(rule):
            raise InputError(f"the rule {name} must be marked with sbq_torch.jit.inline or numba.njit")
        if getattr(rule, "py_func", rule).__code__.co_argcount != len(arguments.split(",")):
            raise InputError(f"the rule {name} must take ({arguments})")


@functools.cache
def _entry_points(rules: Rules) -> _EntryPoints:
    """Wrap the rules for calls from Python. Each wrapper compiles when first called."""
    _check_rules(rules)
    act, update, q_values, end_episode, _ = rules
    greedy_values = getattr(act, "greedy_values", q_values)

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
    def end_once(agent: Any, terminated: bool) -> None:
        end_episode(agent, terminated)

    @native
    def act_rows(agent: Any, batch: Batch, explore: bool) -> None:
        for row in range(len(batch.obs)):
            _take_mask(agent.policy, batch.masks, row)
            batch.actions[row] = act(agent, batch.obs[row], explore)

    @native
    def fit_rows(agent: Any, log: Transitions, start: int, stop: int) -> int:
        for row in range(start, stop):
            _take_mask(agent.policy, log.next_masks, row)
            terminated = log.terminated[row]
            carry_on = update(agent, log.obs[row], log.actions[row], log.rewards[row], log.next_obs[row], terminated)
            agent.policy.steps[0] += 1
            if log.ends[row]:
                end_episode(agent, terminated)
            if not carry_on:
                return row + 1
        return stop

    @native
    def value_rows(agent: Any, obs: np.ndarray, out: np.ndarray, greedy: bool) -> None:
        for row in range(len(obs)):
            if greedy:
                greedy_values(agent, obs[row], out[row])
            else:
                q_values(agent, obs[row], out[row])

    return _EntryPoints(act_once, update_once, end_once, act_rows, fit_rows, value_rows)


class Binding:
    """An agent's rules, bound to its present arrays and settings. Masks and rewards given to it are checked already."""

    def __init__(self, agent: Any) -> None:
        self._name, self._axes, self._actions = type(agent).__name__, agent.axes, agent.actions
        self._rules, self.entry, self.value = agent.rules, _entry_points(agent.rules), agent.compiled_state()
        if not (isinstance(self.value, tuple) and "policy" in getattr(self.value, "_fields", ())):
            raise InputError(f"{self._name}.compiled_state must return a NamedTuple with a field named policy")
        self.obs, self.next_obs = np.zeros((2, agent.axes.size))
        self._action, self._mask = agent.actions.empty_codes(1), agent._acting[1].mask
        states = [self.value._replace(policy=policy) for policy in agent._acting]  # type: ignore[attr-defined]
        self._states = [Packed(state) for state in states]
        self.calls = [
            Packed(_Call(state, agent.axes.limits, self.obs, self.next_obs, self._action)) for state in states
        ]
        self.frozen: tuple[Any, Any] | None = None  # the agent's copy in torch, and when it was made
        self.acts_in_python, self.had_log = callable(agent.exploration), agent._is_cautious()
        self.own_forward = agent._overrides_forward() and not agent.actions.continuous

    def state(self, masked: bool = False) -> Packed:
        """The first argument of the rules, for an entry point."""
        return self._states[masked]

    def act(self, obs: Any, explore: bool, mask: np.ndarray | None) -> Any:
        self._axes.write(obs, self.obs)
        if mask is not None:
            self._mask[:] = mask
        if not self.entry.act(self.calls[mask is not None], explore):
            self._axes.require(obs)  # names the fault
        if mask is not None and not mask[self._action[0]]:
            raise InputError(f"{self._name} chose an action that its mask forbids")
        return self._actions.action(self._action[0])

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: np.ndarray | None
    ) -> bool:
        """Return False if the agent must now `attend`."""
        self._axes.write(obs, self.obs)
        self._axes.write(next_obs, self.next_obs)
        return self.learn(self._actions.code(action), reward, terminated, next_mask)

    def learn(self, code: Any, reward: float, terminated: bool, next_mask: np.ndarray | None) -> bool:
        """`update`, on the vectors in `obs` and `next_obs`."""
        self._action[0] = code
        if next_mask is not None:
            self._mask[:] = next_mask
        status = self.entry.update(self.calls[next_mask is not None], reward, terminated)
        if status == _REFUSED:
            self._axes.check(self.obs[None])  # one of these two names the fault
            self._axes.check(self.next_obs[None])
        return status == _LEARNED

    def end_episode(self, terminated: bool) -> None:
        if self._rules.end_episode is not _nothing:
            self.entry.end_episode(self._states[0], terminated)
