"""Giving a table a row for each of a log's states."""

import numpy as np

from sbq_torch.agents import early
from sbq_torch.agents.tabular.tables import Tables
from sbq_torch.spaces.factors import Factors


def start_tables(agent: Tables, factors: Factors, states: np.ndarray, steps: int, fill: bool = True) -> None:
    """The bins are settled, so no early transitions are needed to measure the task."""
    early.add_sample(agent, 1, 0)
    agent._start(factors)
    agent._reserve(len(states))
    agent._arrays["step_count"][0] = steps
    if fill:
        agent._arrays["states"][: len(states)], agent._arrays["state_count"][0] = states, len(states)
        agent._forget_views()
