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


class Entries(NamedTuple):
    """The arrays of a `FiniteModel`."""

    offsets: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    reward_variance: np.ndarray  # by pair, or empty


class Chain(NamedTuple):
    """Where a policy leads. It has the states that the policy can reach, numbered in the order found."""

    start: np.ndarray
    mean: np.ndarray  # by state: of the next reward
    square: np.ndarray  # and of its square
    first: np.ndarray  # its first link
    next_state: np.ndarray  # by link; those that end the episode are left out
    chance: np.ndarray
    earned: np.ndarray  # the link's chance times its mean reward


class _Walk(NamedTuple):
    states: np.ndarray  # the model's states, in the order found
    number: np.ndarray  # the inverse, or -1
    link: np.ndarray  # the latest link to each of the model's states


@inline
def _add_pair(model: Entries, pair: int, share: float, at: int, found: int, chain: Chain, walk: _Walk) -> int:
    """Add a pair's outcomes to the chain's state `at`. Return the number of states found."""
    links, mean, square = chain.first[at + 1], 0.0, model.reward_variance[pair] if len(model.reward_variance) else 0.0
    for entry in range(unsigned(model.offsets[pair]), unsigned(model.offsets[pair + 1])):
        chance, reward, reached = model.probability[entry], model.reward[entry], unsigned(model.next_state[entry])
        mean, square = mean + chance * reward, square + chance * reward * reward
        if model.terminated[entry] or not share * chance:
            continue
        if walk.number[reached] < 0:
            walk.states[found], walk.number[reached], found = reached, found, found + 1
        if walk.link[reached] < chain.first[at]:
            walk.link[reached], chain.next_state[links], links = links, walk.number[reached], links + 1
        chain.chance[walk.link[reached]] += share * chance
        chain.earned[walk.link[reached]] += share * chance * reward
    chain.mean[at] += share * mean
    chain.square[at] += share * square
    chain.first[at + 1] = links
    return found


@native
def _follow(model: Entries, chances: np.ndarray, chain: Chain, walk: _Walk) -> int:
    actions, at, found = chances.shape[1], 0, len(chain.start)
    while at < found:
        state, chain.first[at + 1] = walk.states[at], chain.first[at]
        for action in range(actions):
            if chances[state, action]:
                found = _add_pair(model, state * actions + action, chances[state, action], at, found, chain, walk)
        at += 1
    return found


def chain_of(model: Entries, start: np.ndarray, chances: np.ndarray) -> Chain:
    """`chances` are the policy's, as [states, actions]."""
    states, starts = len(start), np.flatnonzero(start)
    links = int(np.diff(model.offsets)[chances.ravel() > 0].sum())
    walk = _Walk(*np.full((3, states), -1))
    walk.states[: len(starts)], walk.number[starts] = starts, range(len(starts))
    by_link = np.zeros(links, np.int32), np.zeros(links), np.zeros(links)
    chain = Chain(start[starts].astype(float), np.zeros(states), np.zeros(states), np.zeros(states + 1, int), *by_link)
    found = _follow(Packed(model), np.ascontiguousarray(chances, float), Packed(chain), Packed(walk))
    by_state = np.pad(chain.start, (0, found - len(starts))), chain.mean[:found], chain.square[:found]
    return Chain(*by_state, chain.first[: found + 1], *(column[: chain.first[found]] for column in by_link))


@native
def _moments(chain: Chain, max_steps: int, reward_decay: float, scratch: np.ndarray) -> tuple[float, float, float]:
    """`now` and `later` hold, by state, the chance of being there and that chance times the mean return so far."""
    now, later, mean, square, length = scratch[0], scratch[1], 0.0, 0.0, 0.0
    for step in range(1, max_steps + 1):
        scale, under_way = 1.0 - reward_decay * step, 0.0
        for state in range(len(now)):
            mass, earned = now[state, 0], now[state, 1]
            now[state, 0] = now[state, 1] = 0.0
            if mass <= _NEGLIGIBLE:
                continue
            for link in range(unsigned(chain.first[state]), unsigned(chain.first[state + 1])):
                chance, reached = chain.chance[link], unsigned(chain.next_state[link])
                later[reached, 0] += chance * mass
                later[reached, 1] += chance * earned + mass * scale * chain.earned[link]
            first, second = scale * chain.mean[state], scale * scale * chain.square[state]
            under_way, mean, square = under_way + mass, mean + mass * first, square + mass * second + 2 * earned * first
        if under_way == 0.0:
            break
        length += under_way
        now, later = later, now
    return mean, math.sqrt(max(square - mean * mean, 0.0)), length


def score(chain: Chain, max_steps: int, reward_decay: float) -> Score:
    scratch = np.zeros((2, len(chain.start), 2))
    scratch[0, :, 0] = chain.start
    return Score(*_moments(Packed(chain), max_steps, float(reward_decay), scratch))
