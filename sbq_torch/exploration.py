"""From Q-values to an allowed action: epsilon-greedy or Boltzmann, with ties broken at random."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .jit import count_ones, inline, signed
from .schedules import Schedule, value_at
from .streams import below, uniform

Values = Callable[[Any, np.ndarray, np.ndarray], None]
VISIBLE_GAP, SMALLEST_GAP = 1e-6, 1e-30  # a difference that float32 still shows


class Policy(NamedTuple):
    """What every compiled agent is given, as the `policy` field of its state."""

    steps: np.ndarray  # one entry: updates so far, not counting the one in progress
    env_index: np.ndarray  # one entry: which of a vector's environments the call is about
    stream: np.ndarray
    greedy_stream: np.ndarray  # apart, so that asking for a greedy action never changes training
    values: np.ndarray  # scratch, one entry per action
    boltzmann: bool
    rate: Schedule  # the temperature if `boltzmann`, otherwise epsilon
    masked: bool  # whether `mask` applies
    mask: np.ndarray  # the actions allowed: at `obs` during `act`, and at `next_obs` during `update`


@inline
def acts_at_random(policy: Policy, explore: bool) -> bool:
    if policy.boltzmann or not explore:
        return False
    return uniform(policy.stream) < value_at(policy.rate, policy.steps[0], 1)


@inline
def allows(policy: Policy, action: int) -> bool:
    return not policy.masked or policy.mask[action]


@inline
def random_action(policy: Policy) -> int:
    """Uniformly among those allowed."""
    count = len(policy.values)
    if not policy.masked:
        return below(policy.stream, count)
    allowed = 0
    for action in range(count):
        allowed += int(policy.mask[action])
    rank, passed, chosen = below(policy.stream, allowed), 0, 0
    for action in range(count):
        passed += int(policy.mask[action])
        chosen += int(passed <= rank)
    return chosen


@inline
def _larger(first: float, second: float) -> float:
    return second if second > first else first  # one instruction, unlike max()


@inline
def largest(values: np.ndarray, count: int) -> float:
    """The largest of the first `count` values. Four running maxima keep the processor's pipeline full."""
    a = b = c = d = values[0]
    for first in range(0, count - 3, 4):
        a, b = _larger(a, values[first]), _larger(b, values[first + 1])
        c, d = _larger(c, values[first + 2]), _larger(d, values[first + 3])
    for action in range(count & ~3, count):
        a = _larger(a, values[action])
    return _larger(_larger(b, c), _larger(d, a))


@inline
def largest_where(values: np.ndarray, mask: np.ndarray, count: int) -> float:
    best = -math.inf
    for action in range(count):
        value = values[action]  # read either way, so that there is no branch to mispredict
        best = _larger(best, value if mask[action] else -math.inf)
    return best


@inline
def best_allowed(policy: Policy, values: np.ndarray) -> float:
    """The largest value among the actions allowed. In `update`, given the values at `next_obs`, this is V(s')."""
    count = len(policy.values)
    return largest_where(values, policy.mask, count) if policy.masked else largest(values, count)


@inline
def _any_equal(values: np.ndarray, best: float, stream: np.ndarray) -> int:
    """A uniformly random position of `best`."""
    if len(values) < 64:  # as a bit mask, without branching: exact ties are common and hard to predict
        tied = 0
        for action in range(len(values)):
            tied |= signed(values[action] == best) << action
        if tied & (tied - 1):
            for _ in range(below(stream, count_ones(tied))):
                tied &= tied - 1
        return count_ones((tied - 1) & ~tied) if tied else 0
    ties = chosen = 0
    for action in range(len(values)):
        if values[action] == best:
            ties += 1
            chosen = action if below(stream, ties) == 0 else chosen
    return chosen


@inline
def pick(policy: Policy, explore: bool) -> int:
    """Choose by `policy.values`, which this overwrites."""
    values = policy.values
    for action in range(len(values) if policy.masked else 0):
        value = values[action]
        values[action] = value if policy.mask[action] else -math.inf
    best = largest(values, len(values))
    temperature = value_at(policy.rate, policy.steps[0], 1) if explore and policy.boltzmann else 0.0
    if temperature > 0.0:
        total = 0.0
        for action in range(len(values)):
            total += math.exp((values[action] - best) / temperature)
            values[action] = total
        threshold, chosen = uniform(policy.stream) * total, 0
        while chosen < len(values) - 1 and values[chosen] <= threshold:
            chosen += 1
        return chosen
    return _any_equal(values, best, policy.stream if explore else policy.greedy_stream)


@inline
def demote(values: np.ndarray, known: np.ndarray) -> None:
    """Put the actions about which nothing is `known` just below all the others."""
    lowest = math.inf
    for action in range(len(values)):
        lowest = min(lowest, values[action] if known[action] else math.inf)
    for action in range(len(values) if lowest < math.inf else 0):
        if not known[action]:
            values[action] = min(values[action], lowest - max(VISIBLE_GAP * abs(lowest), SMALLEST_GAP))


@functools.cache
def acting_on(q_values: Values, greedy_values: Values | None = None) -> Callable[[Any, np.ndarray, bool], int]:
    """Build a compiled `act` from `q_values(agent, obs, out)`, for an agent that has a `policy` field.

    When it does not explore, it goes by `greedy_values` if those are given.
    """
    judged, apart = greedy_values or q_values, greedy_values is not None

    @inline
    def act(agent: Any, obs: np.ndarray, explore: bool) -> int:
        policy = agent.policy
        if acts_at_random(policy, explore):
            return random_action(policy)
        if apart and not explore:
            judged(agent, obs, policy.values)
        else:
            q_values(agent, obs, policy.values)
        return pick(policy, explore)

    act.greedy_values = judged  # type: ignore[attr-defined]
    return act
