"""A policy's exact return, by carrying the distribution over states forward a step at a time."""

import math
from typing import NamedTuple

import numpy as np

from sbq_torch.jit import native, unsigned

_NEGLIGIBLE = 1e-30  # a chance of still being under way


class Score(NamedTuple):
    mean_return: float
    std_return: float
    mean_length: float


class Chain(NamedTuple):
    """A policy's moves among the states that can be reached. Those of state s are `first[s]:first[s + 1]`."""

    start: np.ndarray
    first: np.ndarray
    chance: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray  # the number of states, if the episode ends
    reward_decay: float


@native
def moments(chain: Chain, max_steps: int, now: np.ndarray, later: np.ndarray) -> tuple[float, float, float]:
    """The fields of a `Score`. The scratch arrays are zeros of shape [states + 1, 2].

    They hold the chance of being in a state, and that chance times the mean return so far.
    """
    mean = square = length = 0.0
    for state in range(len(chain.start)):
        now[state, 0] = chain.start[state]
    for step in range(1, max_steps + 1):
        scale, under_way = 1.0 - chain.reward_decay * step, 0.0
        for state in range(len(chain.start)):
            mass, earned = now[state, 0], now[state, 1]
            now[state, 0] = now[state, 1] = 0.0
            if mass <= _NEGLIGIBLE:
                continue
            under_way += mass
            for move in range(unsigned(chain.first[state]), unsigned(chain.first[state + 1])):
                chance, reward, reached = chain.chance[move], scale * chain.reward[move], chain.next_state[move]
                mean += chance * mass * reward
                square += chance * reward * (mass * reward + 2.0 * earned)
                later[reached, 0] += chance * mass
                later[reached, 1] += chance * (earned + mass * reward)
        if under_way == 0.0:
            break
        length += under_way
        now, later = later, now
    return mean, math.sqrt(max(square - mean * mean, 0.0)), length
