"""Q-learning (Watkins 1989): Q(s, a) += alpha (r + gamma max Q(s', .) - Q(s, a))."""

from typing import NamedTuple

import numpy as np

from ..exploration import Policy, acting_on, largest
from ..intrinsics import prefetch
from ..jit import inline
from ..state_index import find, find_or_insert
from .compiled import Rules
from .tabular import Table, TabularAgent, count_visit, finish_update


class State(NamedTuple):
    policy: Policy
    table: Table


@inline
def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    row = find(agent.table.directory, obs)
    for action in range(len(out)):
        out[action] = agent.table.q[row, action] if row >= 0 else agent.table.initial_value


@inline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table = agent.table
    row = find_or_insert(table.directory, obs)
    alpha = count_visit(table, agent.policy.steps[0], row, action)
    future = 0.0
    if not terminated:
        next_row = find_or_insert(table.directory, next_obs)
        prefetch(table.visits[next_row])
        future = largest(table.q[next_row], len(agent.policy.values))
    error = reward + table.gamma * future - table.q[row, action]
    table.q[row, action] += alpha * error
    return finish_update(table, reward, error)


class QLearning(TabularAgent):
    """Tabular Q-learning. Its settings are those of `TabularAgent` and `Agent`."""

    rules = Rules(acting_on(q_values), update, q_values)

    def compiled_state(self) -> State:
        return State(self.policy, self.table())
