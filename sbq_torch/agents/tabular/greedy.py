"""The values by which a tabular agent chooses when it does not explore.

Learning needs large steps, and optimism about what has not been tried. A final choice is better without either. So on
a noisy task it goes by averages (Polyak and Juditsky 1992), and on any task it keeps to actions with some evidence.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sbq_torch.agents.level import with_level
from sbq_torch.agents.rules import Rules
from sbq_torch.exploration import Values, acting_on, demote
from sbq_torch.jit import inline, outline

from .search import search_leads, search_values
from .table import Table

_RECENCY = 3.0  # a state's visit number n weighs about n ** 2 in its average


@inline
def _state_visits(table: Table, row: int) -> int:
    total = 0
    for action in range(table.q.shape[1]):
        total += table.visits[row, action]
    return total


@inline
def add_to_average(table: Table, row: int, values: np.ndarray) -> None:
    """All of a state's actions are averaged over the same moments, so a drift that they share cancels."""
    share = _RECENCY / (_RECENCY + _state_visits(table, row) - 1)
    for action in range(len(values)):
        table.average[row, action] += share * (values[action] - table.average[row, action])


def tabular_rules(q_values: Values, appraise: Callable[..., tuple[int, float]], update: Callable[..., bool]) -> Rules:
    """`q_values` gives the stored values, by which the agent explores. See `table.appraise`."""

    @outline
    def greedy_values(agent: Any, obs: np.ndarray, out: np.ndarray) -> None:
        table = agent.table
        row, unknown = appraise(agent, obs, out)
        averaged = table.noisy and row >= 0 and _state_visits(table, row) > table.averaged_after
        for action in range(len(out)):
            table.known[action] = out[action] != unknown or (row >= 0 and table.visits[row, action] > 0)
            stored = table.average[row, action] if averaged else out[action]
            out[action] = with_level(table.level, table.gamma, stored) if table.judges else stored
        if table.needs_evidence:
            demote(out, table.known)

    @inline
    def reported(agent: Any, obs: np.ndarray, out: np.ndarray) -> None:
        if agent.table.judges:
            greedy_values(agent, obs, out)
        else:
            q_values(agent, obs, out)

    @inline
    def explored(agent: Any, obs: np.ndarray, out: np.ndarray) -> None:
        if search_leads(agent):
            search_values(agent, obs, out)
        else:
            q_values(agent, obs, out)

    return Rules(acting_on(explored, greedy_values), update, reported, masks=True)
