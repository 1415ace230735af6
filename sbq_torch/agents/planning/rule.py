"""A step: count the transition, value its pair anew, and pass the change back by priority (Moore and Atkeson 1993).

A change reaches each pair that leads to a state as one small backup (van Seijen and Sutton 2013).
"""

import math

import numpy as np

from sbq_torch.agents import health
from sbq_torch.agents.rules import Rules
from sbq_torch.agents.tabular.table import sample
from sbq_torch.exploration import acting_on, best_allowed
from sbq_torch.jit import inline, outline
from sbq_torch.spaces.index import find

from .counting import count, row_for
from .model import charge, choice_value, describe, samples_for, store
from .queue import pop, raise_priority
from .state import HOPEFUL, SOBER, State

_QUEUE_SHARE = 0.25  # of `planning`; the rest is saved up for whole plans
_TURNS = 0.6  # rounds of being greedy and then hopeful, for each unit of the root of the steps


@outline
def _settle(agent: State, row: int) -> None:
    """Bring a state's values up to date with its actions', and tell the pairs that lead to it."""
    table, tolerance, sober, hopeful = agent.table, agent.outlook[0].tolerance, -math.inf, -math.inf
    for action in range(table.q.shape[1]):
        if not table.forbidden[row, action]:
            sober, hopeful = max(sober, table.q[row, action]), max(hopeful, table.hopeful_q[row, action])
    agent.queue.priorities[row] *= agent.queue.places[row] > 0
    charge(agent, 20 + table.q.shape[1])
    sober, hopeful = sober - table.values[row, SOBER], hopeful - table.values[row, HOPEFUL]
    urgency = max(abs(sober) / tolerance[SOBER], abs(hopeful) / tolerance[HOPEFUL])
    if not 1.0 < urgency < math.inf:
        return
    table.values[row, SOBER] += sober
    table.values[row, HOPEFUL] += hopeful
    at = table.rows[row].first_in
    while at:
        link = table.links[at]
        if table.rows[link.row].samples and not table.forbidden[link.row, link.action]:
            shares = table.shares[link.row, link.action]
            weight = link.count + table.pooled[link.row, link.action] * link.chance
            table.q[link.row, link.action] += weight * shares[SOBER] * sober
            table.hopeful_q[link.row, link.action] += weight * shares[HOPEFUL] * hopeful
            raise_priority(agent.queue, link.row, weight * shares[SOBER] * urgency, 1.0)
        at = link.same_next
        charge(agent, 15)


@outline
def _revalue(agent: State, row: int, first: int, stop: int) -> None:
    """Work out some of a state's actions from the model, or all of them if they are out of date."""
    about = agent.table.rows[row]
    if not about.samples:
        about.samples, first, stop = samples_for(agent, row), 0, agent.table.q.shape[1]
    describe(agent, row, agent.table.directory.states[row], agent.graph.pairs, first, stop, about.samples)
    for action in range(first, stop):
        store(agent, row, action, agent.graph.pairs[action])
    _settle(agent, row)


@outline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table, schedule, cursor, actions = agent.table, agent.schedule[0], agent.graph.cursor[0], agent.table.q.shape[1]
    cursor.work = 0.0
    row = row_for(agent, obs)
    next_row = row_for(agent, next_obs)
    before = table.q[row, action] if table.rows[row].samples else table.values[row, SOBER]
    error = reward + (0.0 if terminated else agent.gamma * table.values[next_row, SOBER]) - before
    count(agent, row, action, reward, next_row, terminated)
    _revalue(agent, row, action, action + 1)
    # The queue follows real links only, so what the kernel expects of the actions not yet tried is looked at afresh.
    if not terminated and (table.rows[next_row].arrivals <= actions or not table.rows[next_row].samples):
        _revalue(agent, next_row, 0, actions)
    while agent.queue.size[0] and cursor.work < _QUEUE_SHARE * agent.planning:
        _settle(agent, pop(agent.queue))

    steps = agent.policy.steps[0]
    schedule.savings += max(agent.planning - cursor.work, _QUEUE_SHARE * agent.planning)
    wanted = schedule.news >= 1.0 or steps >= schedule.latest
    schedule.due = wanted and steps >= schedule.earliest and schedule.savings >= schedule.price
    schedule.due |= schedule.urgent and schedule.savings > 0
    has_room = table.directory.used[0] <= table.directory.row_limit and table.link_count[0] + 1 < len(table.links)
    sampled = sample(agent, obs, action, reward, next_obs, terminated)
    return health.record(table.health, reward, error) and has_room and sampled and not schedule.due


@outline
def _values(agent: State, obs: np.ndarray, out: np.ndarray, view: int) -> None:
    table = agent.table
    row = find(table.directory, obs)
    if row >= 0 and table.rows[row].samples:
        for action in range(len(out)):
            out[action] = table.hopeful_q[row, action] if view == HOPEFUL else table.q[row, action]
    else:
        digits, row = table.directory.states[row] if row >= 0 else table.directory.digits, max(row, -1)
        describe(agent, row, digits, agent.graph.pairs, 0, len(out), samples_for(agent, row))
        for action in range(len(out)):
            out[action] = choice_value(agent, agent.graph.pairs[action], view)


@inline
def sober_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    _values(agent, obs, out, SOBER)


@inline
def exploring_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    """Where it knows a way to a good end, the agent takes it for part of the time.

    That tests the very policy that it will answer with, and brings new episodes, whose starts hope alone cannot reach.
    """
    promising = agent.outlook[0].promising
    if promising < math.inf and math.sqrt(agent.policy.steps[0]) * _TURNS % 1 < agent.greedy_share:
        _values(agent, obs, out, SOBER)
        if best_allowed(agent.policy, out) > promising:
            return
    _values(agent, obs, out, HOPEFUL)


RULES = Rules(acting_on(exploring_values, sober_values), update, sober_values, masks=True)
