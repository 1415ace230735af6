"""A step in feature space: read q, act, and put the transition by for `measures.py`."""

import functools
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.rules import Rules
from sbq_torch.exploration import Policy, acting_on, demote, largest
from sbq_torch.jit import inline, outline

from ..wandering import Wandering, draws_afresh, finish_action
from . import block
from .actions import ActionBasis, advantage, peak
from .scale import bounded
from .waves import Waves, add_up, embed

GREEDY, ACTING, LATEST = range(3)  # the rows of the weights: a long average, a short one, and the last sweep's


class State(NamedTuple):
    policy: Policy
    wandering: Wandering
    waiting: block.Waiting
    actions: ActionBasis
    waves: Waves
    weights: np.ndarray  # [3, features]; no features behind an encoder, where torch fills in the parts
    scale: np.ndarray  # one record
    needs_evidence: bool
    features: np.ndarray  # scratch, like the rest
    parts: np.ndarray
    chosen: np.ndarray


@outline
def _look(agent: State, obs: np.ndarray, explore: bool) -> None:
    if len(agent.features):
        embed(agent.waves, obs, agent.features)
        add_up(agent.waves.cuts, agent.features, agent.weights[ACTING if explore else GREEDY], agent.parts)


@inline
def _advantages(agent: State, obs: np.ndarray, out: np.ndarray, explore: bool) -> None:
    _look(agent, obs, explore)
    for action in range(len(out)):
        out[action] = advantage(agent.actions, agent.parts, action)


@inline
def _exploring_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    _advantages(agent, obs, out, True)
    for action in range(len(out)):
        out[action] *= agent.scale[0].unit


@outline
def _finite_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    """All of a state's values are moved together into the bounds, which keeps their order."""
    _advantages(agent, obs, out, False)
    gain = largest(out, len(out))
    best = bounded(agent.scale[0], agent.parts[0] + gain)
    for action in range(len(out)):
        out[action] = best + (out[action] - gain) * agent.scale[0].unit


@inline
def _greedy_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    _finite_values(agent, obs, out)
    if agent.needs_evidence:
        demote(out, agent.waiting.tried)


@inline
def _finite_update(agent: State, obs: np.ndarray, action: int, reward: float, after: np.ndarray, ended: bool) -> bool:
    agent.waiting.block.codes[block.next_row(agent.waiting), 0], agent.waiting.tried[action] = action, True
    return block.add(agent.waiting, agent.policy, obs, reward, after, ended)


@inline
def _supremum(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    _look(agent, obs, False)
    out[0] = bounded(agent.scale[0], agent.parts[0] + peak(agent.actions, agent.parts, agent.chosen))


@inline
def _act_in_box(agent: State, obs: np.ndarray, explore: bool) -> np.ndarray:
    at_random = draws_afresh(agent.wandering, agent.policy, explore)
    _look(agent, obs, explore)
    peak(agent.actions, agent.parts, agent.chosen)
    finish_action(agent.wandering, agent.policy, explore, at_random, agent.chosen)
    return agent.chosen


@inline
def _box_update(agent: State, obs: np.ndarray, action: Any, reward: float, after: np.ndarray, ended: bool) -> bool:
    for axis in range(len(action)):
        agent.waiting.block.codes[block.next_row(agent.waiting), axis] = action[axis]
    return block.add(agent.waiting, agent.policy, obs, reward, after, ended)


@inline
def _end_episode(agent: State, terminated: bool) -> None:
    agent.waiting.expected[agent.policy.env_index[0], 0] = np.nan


@functools.cache
def make_rules(continuous: bool) -> Rules:
    if continuous:
        return Rules(_act_in_box, _box_update, _supremum, _end_episode, masks=True)
    return Rules(acting_on(_exploring_values, _greedy_values), _finite_update, _finite_values, _end_episode, masks=True)
