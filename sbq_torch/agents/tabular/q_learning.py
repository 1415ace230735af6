"""Q-learning (Watkins 1989): Q(s, a) += alpha (r + gamma max Q(s', .) - Q(s, a))."""

import numpy as np

from sbq_torch.agents.level import centred, learn_level
from sbq_torch.exploration import best_allowed
from sbq_torch.jit import inline, prefetch
from sbq_torch.spaces.index import find_or_insert

from .adapting import Adapting
from .greedy import add_to_average, tabular_rules
from .table import State, appraise, count_visit, finish_update, q_values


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
    error = centred(table.level, table.gamma, reward, terminated) + table.gamma * future - table.q[row, action]
    if table.noisy:
        error = learn_level(table.level, table.gamma, error, terminated)
    table.q[row, action] += alpha * error
    if table.noisy:
        add_to_average(table, row, table.q[row])
    return finish_update(agent, obs, action, reward, next_obs, terminated, error)


class QLearning(Adapting):
    """Tabular Q-learning. Its settings are those of `Adapting`, `TabularAgent` and `Agent`."""

    rules = tabular_rules(q_values, appraise, update)

    def _unseen_are_alike(self) -> bool:
        return self.rules is QLearning.rules
