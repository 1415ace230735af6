"""What the compiled rules of all tabular agents share."""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents import health
from sbq_torch.agents.early import Early, is_sampling, keep
from sbq_torch.exploration import Policy
from sbq_torch.jit import inline
from sbq_torch.schedules import Schedule, value_at
from sbq_torch.spaces.index import Index, find

from .search import is_searching, note_step

_MAX_VISITS = 2**31 - 1  # counts stop here; wider ones would crowd the cache


class Table(NamedTuple):
    directory: Index  # from an observation to its row
    q: np.ndarray
    visits: np.ndarray
    health: np.ndarray
    early: Early
    alpha: Schedule
    gamma: float
    initial_value: float
    level: np.ndarray  # one record, from which the values in the tables are measured
    noisy: bool
    average: np.ndarray  # on a noisy task: each state's values, averaged over its visits
    averaged_after: int  # the visits to a state before which its latest values serve instead
    searches: bool
    search: np.ndarray  # see `search.py`
    judges: bool  # whether `forward` gives the greedy values
    needs_evidence: bool
    known: np.ndarray  # scratch, by action


class State(NamedTuple):
    """All that Q-learning needs. Any tabular agent's state has these two fields, and may have more."""

    policy: Policy
    table: Table


@inline
def appraise(agent: Any, obs: np.ndarray, out: np.ndarray) -> tuple[int, float]:
    """Write a state's values. Return its row, and the value there of an action about which nothing is known."""
    row = find(agent.table.directory, obs)
    for action in range(len(out)):
        out[action] = agent.table.q[row, action] if row >= 0 else agent.table.initial_value
    return row, agent.table.initial_value


@inline
def q_values(agent: Any, obs: np.ndarray, out: np.ndarray) -> None:
    appraise(agent, obs, out)


@inline
def count_visit(agent: Any, row: int, action: int) -> float:
    """Count a visit to a pair, and return its step size."""
    visits = agent.table.visits
    visits[row, action] += visits[row, action] < _MAX_VISITS
    return value_at(agent.table.alpha, agent.policy.steps[0], visits[row, action])


@inline
def sample(agent: Any, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    """Keep an early transition, while the agent is being fitted to the task. False asks for `attend`."""
    early = agent.table.early
    if not is_sampling(early, agent.policy):
        return True
    early.actions[agent.policy.steps[0], 0] = action
    return keep(early, agent.policy, obs, reward, next_obs, terminated)


@inline
def finish_update(
    agent: Any, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool, error: float
) -> bool:
    """What a tabular `update` returns, given its own arguments and its TD error: False if `attend` is needed."""
    table, carry_on = agent.table, sample(agent, obs, action, reward, next_obs, terminated)
    has_room = table.directory.used[0] <= table.directory.row_limit
    if is_searching(agent):
        note_step(agent, obs, action, next_obs, terminated)
    carry_on &= not (terminated and table.level[0].ended)
    return health.record(table.health, reward, error) and has_room and carry_on
