"""A policy's exact return, by carrying the distribution over states forward a step at a time."""

import math
from typing import NamedTuple

import numpy as np

from sbq_torch.jit import Packed, inline, native, unsigned

_NEGLIGIBLE = 1e-20  # a chance of being in a state


class Score(NamedTuple):
    mean_return: float
    std_return: float
    mean_length: float


class Moves(NamedTuple):
    """A model's reachable states, numbered among themselves.

    A move is a state's next state and reward. Where actions slip, many entries of the model share one.
    """

    start: np.ndarray
    first_entry: np.ndarray  # by pair
    probability: np.ndarray  # by entry
    move: np.ndarray
    first_move: np.ndarray  # by state
    reward: np.ndarray  # by move
    next_state: np.ndarray  # the number of states, if the episode ends
    reward_decay: float


class _Chain(NamedTuple):
    """Scratch: the moves that a policy makes, and two distributions over states."""

    first: np.ndarray
    chance: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    now: np.ndarray  # [state, (the chance of being there, that chance times the mean return so far)]
    later: np.ndarray


@inline
def _follow(moves: Moves, chances: np.ndarray, chain: _Chain) -> None:
    actions, kept = chances.shape[1], 0
    for state in range(len(chances)):
        for action in range(actions):
            pair, chance = state * actions + action, chances[state, action]
            for entry in range(moves.first_entry[pair], moves.first_entry[pair + 1] if chance else 0):
                chain.chance[moves.move[entry]] += chance * moves.probability[entry]
        for move in range(moves.first_move[state], moves.first_move[state + 1]):
            if chain.chance[move]:
                chain.chance[kept], chain.reward[kept] = chain.chance[move], moves.reward[move]
                chain.next_state[kept], kept = moves.next_state[move], kept + 1
        chain.first[state + 1] = kept


@native
def _moments(moves: Moves, chances: np.ndarray, max_steps: int, chain: _Chain) -> tuple[float, float, float]:
    _follow(moves, chances, chain)
    now, later, mean, square, length = chain.now, chain.later, 0.0, 0.0, 0.0
    for state in range(len(chances)):
        now[state, 0] = moves.start[state]
    for step in range(1, max_steps + 1):
        scale, under_way = 1.0 - moves.reward_decay * step, 0.0
        for state in range(len(chances)):
            mass, earned = now[state, 0], now[state, 1]
            now[state, 0] = now[state, 1] = 0.0
            if mass <= _NEGLIGIBLE:
                continue
            first = second = 0.0  # moments of this step's reward
            for move in range(unsigned(chain.first[state]), unsigned(chain.first[state + 1])):
                chance, reward, reached = chain.chance[move], scale * chain.reward[move], chain.next_state[move]
                first, second = first + chance * reward, second + chance * reward * reward
                later[reached, 0] += chance * mass
                later[reached, 1] += chance * (earned + mass * reward)
            under_way, mean, square = under_way + mass, mean + mass * first, square + mass * second + 2 * earned * first
        if under_way == 0.0:
            break
        length += under_way
        now, later = later, now
    return mean, math.sqrt(max(square - mean * mean, 0.0)), length


def score(moves: Moves, chances: np.ndarray, max_steps: int) -> Score:
    """`chances` are the policy's, as [states, actions]."""
    states, count = len(chances), len(moves.reward)
    columns = np.zeros(count), np.empty(count), np.empty(count, np.uint32)
    chain = _Chain(np.zeros(states + 1, np.int64), *columns, *np.zeros((2, states + 1, 2)))
    return Score(*_moments(Packed(moves), np.ascontiguousarray(chances, float), max_steps, Packed(chain)))
