"""Looking for an end, on a noisy task that may or may not have one.

A level that follows the rewards gives no reason to leave a cheap corner. That is right if the task goes on for ever,
and wrong if a distant goal would end all costs. So where the agent can steer, it spends half its steps heading for
what it has tried least (learning real-time search; Korf 1990), until it finds an end or has been everywhere often.
"""

from typing import Any

import numpy as np

from sbq_torch.exploration import best_allowed
from sbq_torch.jit import inline, outline
from sbq_torch.spaces.index import find

_BLOCK = 1024  # steps, of searching and of learning in turn
_LEAST_STEPS, _PATIENCE = 20_000, 30  # the second is for each pair of the states seen


@inline
def is_searching(agent: Any) -> bool:
    table = agent.table
    pairs = table.directory.used[0] * table.q.shape[1]
    return table.searches and agent.policy.steps[0] < _LEAST_STEPS + _PATIENCE * pairs


@inline
def search_leads(agent: Any) -> bool:
    return is_searching(agent) and agent.policy.steps[0] // _BLOCK % 2 == 1


@outline
def search_values(agent: Any, obs: np.ndarray, out: np.ndarray) -> None:
    """Minus a bound on the steps to something untried."""
    row = find(agent.table.directory, obs)
    for action in range(len(out)):
        out[action] = agent.table.search[row, action] if row >= 0 else 0.0


@outline
def note_step(agent: Any, obs: np.ndarray, action: int, next_obs: np.ndarray, terminated: bool) -> None:
    table, values = agent.table, agent.policy.values
    if terminated:
        table.level[0].ended = 1.0
    else:
        search_values(agent, next_obs, values)
        table.search[find(table.directory, obs), action] = best_allowed(agent.policy, values) - 1.0
