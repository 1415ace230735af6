"""From Q-values to an action: epsilon-greedy or Boltzmann, with ties broken at random."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .intrinsics import count_ones
from .jit import inline, signed
from .schedules import Schedule, value_at
from .streams import below, uniform


class Policy(NamedTuple):
    steps: np.ndarray  # one entry: updates so far
    stream: np.ndarray
    greedy_stream: np.ndarray  # apart, so that asking for a greedy action never changes training
    values: np.ndarray  # scratch, one entry per action
    boltzmann: bool
    rate: Schedule  # the temperature if `boltzmann`, otherwise epsilon


@inline
def acts_at_random(policy: Policy, explore: bool) -> bool:
    if policy.boltzmann or not explore:
        return False
    return uniform(policy.stream) < value_at(policy.rate, policy.steps[0], 1)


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
    values, best = policy.values, largest(policy.values, len(policy.values))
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


def acting_on(q_values: Callable[[Any, np.ndarray, np.ndarray], None]) -> Callable[[Any, np.ndarray, bool], int]:
    """Build a compiled `act` from `q_values(agent, obs, out)`, for an agent that has a `policy` field."""

    @inline
    def act(agent: Any, obs: np.ndarray, explore: bool) -> int:
        policy = agent.policy
        if acts_at_random(policy, explore):
            return below(policy.stream, len(policy.values))
        q_values(agent, obs, policy.values)
        return pick(policy, explore)

    return act
