"""Q-learning (Watkins 1989): Q(s, a) += alpha (r + gamma max Q(s', .) - Q(s, a))."""

import numpy as np

from sbq_torch.agents.rules import Rules
from sbq_torch.exploration import acting_on, best_allowed
from sbq_torch.jit import inline, prefetch
from sbq_torch.spaces.index import find_or_insert

from .agent import TabularAgent
from .table import State, count_visit, finish_update, q_values


@inline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table = agent.table
    row = find_or_insert(table.directory, obs)
    alpha = count_visit(agent, row, action)
    future = 0.0
    if not terminated:
        next_row = find_or_insert(table.directory, next_obs)
        prefetch(table.visits[next_row])
        future = best_allowed(agent.policy, table.q[next_row])
    error = reward + table.gamma * future - table.q[row, action]
    table.q[row, action] += alpha * error
    return finish_update(agent, obs, action, reward, next_obs, terminated, error)


class QLearning(TabularAgent):
    """Tabular Q-learning. Its settings are those of `TabularAgent` and `Agent`."""

    rules = Rules(acting_on(q_values), update, q_values, masks=True)
