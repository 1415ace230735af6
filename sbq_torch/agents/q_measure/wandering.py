"""Exploration in a Box of actions that is correlated in time.

Independent draws cancel before a system with any inertia has moved. So each environment has a point that wanders
through the box, and an exploring action lies between it and the greedy one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.exploration import Policy, acts_at_random
from sbq_torch.jit import inline, outline
from sbq_torch.schedules import value_at
from sbq_torch.streams import normal, uniform


class Wandering(NamedTuple):
    noise: np.ndarray  # [environments, axes]: a standard normal process, whose quantile is the point
    persistence: float  # the steps over which it forgets, at an epsilon of 1; 0 for plain epsilon-greedy
    box: np.ndarray  # [(low, high), axes]
    whole: np.ndarray  # per axis, whether it is a discrete part


def wandering_of(agent: Any) -> Wandering:
    axes = agent.actions.axes
    if agent.actions.continuous and agent.exploration == "boltzmann":
        raise InputError("Boltzmann exploration needs discrete actions; use epsilon-greedy")
    return Wandering(
        agent._arrays["wandering_noise"], float(agent.persistence), np.array([axes.low, axes.high]), axes.discrete
    )


@inline
def draws_afresh(wandering: Wandering, policy: Policy, explore: bool) -> bool:
    """Whether to ignore the greedy action and draw a uniform one."""
    return not wandering.persistence and acts_at_random(policy, explore)


@outline
def finish_action(wandering: Wandering, policy: Policy, explore: bool, at_random: bool, action: np.ndarray) -> None:
    """Turn the greedy action into the one to take. With `at_random`, there is no greedy one to go by."""
    stream, wanders = policy.stream if explore else policy.greedy_stream, explore and wandering.persistence > 0
    # Going the root of epsilon of the way gives the same mean squared departure as epsilon-greedy.
    share = 1.0 if at_random else math.sqrt(value_at(policy.rate, policy.steps[0], 1)) if wanders else 0.0
    # Long excursions find new states, and short ones show best what an action does.
    kept = math.exp(-1.0 / (wandering.persistence * share)) if wanders and share else 0.0
    noise = wandering.noise[policy.env_index[0]]
    for axis in range(len(action)):
        low, high, margin = wandering.box[0, axis], wandering.box[1, axis], 0.5 * wandering.whole[axis]
        wanted, quantile, weight = action[axis], 0.5, share
        if wanders:
            noise[axis] = kept * noise[axis] + math.sqrt(1.0 - kept * kept) * normal(stream)
            quantile = 0.5 + 0.5 * math.erf(noise[axis] / math.sqrt(2.0))
            weight = 1.0 * (uniform(stream) < share * share) if margin else share  # a short step would round to none
        elif at_random:
            quantile = uniform(stream)
        if weight:
            point = low - margin + (high - low + 2 * margin) * quantile
            wanted = point if weight == 1.0 else wanted + weight * (point - wanted)
        action[axis] = min(max(float(math.floor(wanted + margin)) if margin else wanted, low), high)
