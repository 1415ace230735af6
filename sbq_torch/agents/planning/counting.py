"""Counting a transition, and judging how much news it brings."""

from typing import Any

import numpy as np

from sbq_torch.exploration import allows
from sbq_torch.jit import inline, outline
from sbq_torch.spaces.index import find, insert

from .fading import LEAST_BETA
from .guessing import note_trial
from .kernel.trees import STATE, chance_of, reward_of, set_action
from .model import pools, unseen_values, write_digits
from .state import HOPEFUL, SOBER, State


@outline
def row_for(agent: State, obs: np.ndarray) -> int:
    table = agent.table
    row = find(table.directory, obs)
    if row < 0:
        row = insert(table.directory, row)
        table.values[row, SOBER], table.values[row, HOPEFUL], _ = unseen_values(agent, table.directory.states[row], 0)
    return row


@inline
def _link_for(agent: State, row: int, action: int, next_row: int, ended: bool) -> Any:
    table = agent.table
    at = table.first_link[row, action]
    while at and not (table.links[at].next_row == next_row and table.links[at].ended == ended):
        at = table.links[at].same_pair
    if not at:
        at = table.link_count[0] = table.link_count[0] + 1
        link = table.links[at]
        link.row, link.action, link.next_row, link.ended = row, action, next_row, ended
        link.same_pair, table.first_link[row, action] = table.first_link[row, action], at
        if not ended:
            link.same_next, table.rows[next_row].first_in = table.rows[next_row].first_in, at
    return table.links[at]


@outline
def predict(agent: State, link: Any) -> tuple[float, float, float]:
    """What the kernel makes of a link: its chance, its reward, and the doubt."""
    if not pools(agent):
        return 0.0, 0.0, 0.0
    context, states = agent.spread.contexts[0], agent.table.directory.states
    factors, context[-1] = states.shape[1], link.ended
    write_digits(context, STATE, states[link.row], 0, factors)
    write_digits(context, STATE + factors, states[link.next_row], 0, factors)
    set_action(agent.kernel, context, link.action)
    (chance, doubt), (reward, reward_doubt, _) = chance_of(agent.kernel, context), reward_of(agent.kernel, context)
    return chance, reward, doubt + reward_doubt


@inline
def _is_surprise(agent: State, link: Any, reward: float, expected: float) -> bool:
    outlook = agent.outlook[0]
    if not outlook.lowest_reward <= reward <= outlook.highest_reward:
        return True
    if link.count == 1 and link.same_pair and outlook.beta == LEAST_BETA:  # the first sign of noise
        return True
    is_off = abs(reward - expected) > 1e-4 * (outlook.highest_reward - outlook.lowest_reward)
    return pools(agent) and (link.chance == 0 or (outlook.reward_beta == 0 and is_off))


@inline
def _arrive(agent: State, row: int) -> None:
    table, about = agent.table, agent.table.rows[row]
    about.arrivals, about.waiting, about.has_mask = about.arrivals + 1, about.waiting + 1, True
    for action in range(len(agent.policy.values)):
        if table.forbidden[row, action] == allows(agent.policy, action):
            table.forbidden[row, action], about.samples = not table.forbidden[row, action], 0


@outline
def count(agent: State, row: int, action: int, reward: float, next_row: int, ended: bool) -> None:
    table, about, link = agent.table, agent.table.rows[row], _link_for(agent, row, action, next_row, ended)
    difference = reward - link.reward
    link.count += 1
    link.reward += difference / link.count
    link.squares += difference * (reward - link.reward)
    table.visits[row, action] += 1
    table.ever_tried[action] = True
    if len(agent.guess.tried) and table.visits[row, action] == 1:
        note_trial(agent.guess, table.directory.states[row], action)

    link.chance, expected, doubt = predict(agent, link)
    table.surplus[row, action] += reward - expected
    schedule, outlook = agent.schedule[0], agent.outlook[0]
    schedule.news += 1.0 if _is_surprise(agent, link, reward, expected) else doubt * (link.count == 1)
    schedule.urgent |= reward - outlook.highest_reward > outlook.highest_reward - outlook.lowest_reward

    about.starts += not about.waiting  # a state that is left without having been reached began an episode
    about.waiting, table.forbidden[row, action] = max(about.waiting - 1, 0), False
    if not ended:
        _arrive(agent, next_row)
