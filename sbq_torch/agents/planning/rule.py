"""A step: count the transition, value its pair anew, and pass the change back by priority (Moore and Atkeson 1993).

A change reaches each pair that leads to a state as one small backup (van Seijen and Sutton 2013).
"""

import math
from typing import Any

import numpy as np

from sbq_torch.agents import health
from sbq_torch.agents.rules import Rules
from sbq_torch.agents.tabular.table import sample
from sbq_torch.exploration import acting_on, allows
from sbq_torch.jit import inline, outline
from sbq_torch.spaces.index import find, insert

from .guessing import note_trial
from .kernel.trees import ACTION, STATE, chance_of, reward_of
from .model import cautious_q, describe, samples_for, store, unseen_values, write_digits
from .queue import pop, raise_priority
from .state import HOPEFUL, SOBER, State

_QUEUE_SHARE = 0.25  # of `planning`; the rest is saved up for whole plans


@outline
def _row_for(agent: State, obs: np.ndarray) -> int:
    table = agent.table
    row = find(table.directory, obs)
    if row < 0:
        row = insert(table.directory, row)
        table.values[row, SOBER], table.values[row, HOPEFUL], _ = unseen_values(agent, table.directory.states[row], 0)
    return row


@inline
def _count(agent: State, row: int, action: int, reward: float, next_row: int, ended: bool) -> tuple[int, bool]:
    """Return the transition's link, and whether the pair has just shown a second outcome for the first time."""
    table, ledger = agent.table, agent.ledger[0]
    first = at = table.first_link[row, action]
    while at and not (table.links[at].next_row == next_row and table.links[at].ended == ended):
        at = table.links[at].same_pair
    forked = at == 0 and first > 0
    if not at:
        at = ledger.links = ledger.links + 1
        link = table.links[at]
        link.row, link.action, link.next_row, link.ended, link.same_pair = row, action, next_row, ended, first
        table.first_link[row, action] = at
        if not ended:
            link.same_next, table.rows[next_row].first_in = table.rows[next_row].first_in, at
    link = table.links[at]
    difference = reward - link.reward
    link.count += 1
    link.reward += difference / link.count
    link.squares += difference * (reward - link.reward)
    table.visits[row, action] += 1
    return at, forked


@outline
def predict(agent: State, link: Any) -> tuple[float, float, float, bool]:
    """What the kernel makes of a link: its chance, its reward, the doubt, and whether the reward is held certain."""
    if not len(agent.kernel.nodes):
        return 0.0, 0.0, 0.0, False
    context, states = agent.spread.contexts[0], agent.table.directory.states
    factors, context[ACTION], context[-1] = states.shape[1], link.action, link.ended
    write_digits(context, STATE, states[link.row], 0, factors)
    write_digits(context, STATE + factors, states[link.next_row], 0, factors)
    (chance, doubt), (reward, leaf_doubt, _, _) = chance_of(agent.kernel, context), reward_of(agent.kernel, context)
    return chance, reward, doubt + leaf_doubt, agent.ledger[0].reward_beta == 0


@inline
def _weigh_news(agent: State, link: Any, reward: float, forked: bool) -> None:
    """A surprise calls for a new plan. So does enough that the kernel doubted."""
    ledger = agent.ledger[0]
    chance, expected, doubt, certain = predict(agent, link)
    agent.table.surplus[link.row, link.action] += reward - expected
    surprised = not ledger.lowest_reward <= reward <= ledger.highest_reward
    surprised |= forked and ledger.beta < 1e-3
    surprised |= len(agent.kernel.nodes) > 0 and chance == 0
    surprised |= certain and abs(reward - expected) > 1e-4 * (ledger.highest_reward - ledger.lowest_reward)
    ledger.news += 1.0 if surprised else agent.knobs[4] * doubt * (link.count == 1)


@inline
def _take_mask(agent: State, row: int) -> None:
    table, about = agent.table, agent.table.rows[row]
    for action in range(len(agent.policy.values)):
        if table.forbidden[row, action] == allows(agent.policy, action):
            table.forbidden[row, action], about.samples = not table.forbidden[row, action], 0
    about.has_mask = True


@outline
def _settle(agent: State, row: int) -> None:
    """Bring a state's values up to date with its actions', and tell the pairs that lead to it."""
    table, ledger, sober, hopeful = agent.table, agent.ledger[0], -math.inf, -math.inf
    for action in range(table.q.shape[1]):
        if not table.forbidden[row, action]:
            sober, hopeful = max(sober, table.q[row, action]), max(hopeful, table.hopeful_q[row, action])
    agent.queue.priorities[row] *= agent.queue.places[row] > 0
    agent.graph.cursor[0].work += 20 + table.q.shape[1]
    sober, hopeful = sober - table.values[row, SOBER], hopeful - table.values[row, HOPEFUL]
    urgency = max(abs(sober) / ledger.tolerance[SOBER], abs(hopeful) / ledger.tolerance[HOPEFUL])
    if not 1.0 < urgency < math.inf:
        return
    table.values[row, SOBER] += sober
    table.values[row, HOPEFUL] += hopeful
    at = table.rows[row].first_in
    while at:
        link = table.links[at]
        if table.rows[link.row].samples and not table.forbidden[link.row, link.action]:
            shares = table.shares[link.row, link.action]
            table.q[link.row, link.action] += link.count * shares[SOBER] * sober
            table.hopeful_q[link.row, link.action] += link.count * shares[HOPEFUL] * hopeful
            raise_priority(agent.queue, link.row, link.count * shares[SOBER] * urgency, 1.0)
        at = link.same_next
        agent.graph.cursor[0].work += 10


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


@inline
def _note_start(agent: State, row: int) -> None:
    """A state that is left without having been reached began an episode. Keep a mean of what such states promise."""
    about, ledger, values = agent.table.rows[row], agent.ledger[0], agent.table.values[row]
    if about.waiting:
        about.waiting -= 1
        return
    about.starts += 1
    if not about.samples:
        _revalue(agent, row, 0, 0)
    promise = values[HOPEFUL] - values[SOBER]
    ledger.news += agent.knobs[20] * (promise < ledger.restart)
    if about.starts == 1:
        ledger.starts += 1
        ledger.promise += max(1 / ledger.starts, agent.knobs[18]) * (promise - ledger.promise)


@outline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table, ledger, cursor, actions = agent.table, agent.ledger[0], agent.graph.cursor[0], agent.table.q.shape[1]
    cursor.work = 0.0
    row = _row_for(agent, obs)
    next_row = _row_for(agent, next_obs)
    error = reward + agent.gamma * table.values[next_row, SOBER] * (not terminated) - table.q[row, action]
    _note_start(agent, row)
    at, forked = _count(agent, row, action, reward, next_row, terminated)
    _weigh_news(agent, table.links[at], reward, forked)
    table.forbidden[row, action] = False
    if len(agent.guess.tried) and table.visits[row, action] == 1:
        note_trial(agent.guess, table.directory.states[row], action)
    table.action_counts[action] += 1
    if not terminated:
        table.rows[next_row].arrivals += 1
        table.rows[next_row].waiting += 1
        _take_mask(agent, next_row)
    _revalue(agent, row, action, action + 1)
    # The queue follows real links only, so what the kernel expects of the actions not yet tried is looked at afresh.
    if not terminated and (table.rows[next_row].arrivals <= actions or not table.rows[next_row].samples):
        _revalue(agent, next_row, 0, actions)
    while agent.queue.size[0] and cursor.work < _QUEUE_SHARE * agent.planning:
        _settle(agent, pop(agent.queue))

    ledger.savings += max(agent.planning - cursor.work, _QUEUE_SHARE * agent.planning)
    wanted = (ledger.news >= 1.0 or agent.policy.steps[0] >= ledger.next_plan) and agent.policy.steps[0] >= ledger.earliest_plan
    ledger.due = wanted and ledger.savings >= ledger.price
    has_room = table.directory.used[0] <= table.directory.row_limit and ledger.links + 1 < len(table.links)
    sampled = sample(agent, obs, action, reward, next_obs, terminated)
    return health.record(table.health, reward, error) and has_room and sampled and not ledger.due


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
            out[action] = cautious_q(agent, agent.graph.pairs[action], view)


@inline
def sober_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    _values(agent, obs, out, SOBER)


@inline
def hopeful_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    ledger = agent.ledger[0]
    if math.sqrt(agent.policy.steps[0]) * agent.knobs[1] % 1 < agent.knobs[29]:
        _values(agent, obs, out, SOBER)
        if out.max() > ledger.good:
            return
    _values(agent, obs, out, HOPEFUL)


RULES = Rules(acting_on(hopeful_values, sober_values), update, sober_values, masks=True)
