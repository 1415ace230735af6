"""Q-learning, SBQ and AdaptiveSBQ. Replaying a log for ever, they would reach the solution of its counts."""

import numpy as np

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.level import steady_level
from sbq_torch.agents.planning.agent import PrioritizedSweeping
from sbq_torch.agents.tabular.adapting import Adapting
from sbq_torch.agents.tabular.agent import TabularAgent

from ..rows import Log
from . import planning
from .rows import start_tables


def learn(agent: TabularAgent, log: Log) -> Caution:
    planner = PrioritizedSweeping(agent.observation_space, agent.action_space, gamma=agent.gamma, seed=0)
    planner._binning = agent._binning
    caution = planning.learn(planner, log)
    factors, states, _ = caution.cells
    if isinstance(agent, Adapting):
        agent._take_level(steady_level()[:0])
    start_tables(agent, factors, states, log.size, fill=False)
    rows = agent._rows_for(factors.observations(states))
    agent.tables.q[rows], agent.tables.visits[rows] = (
        caution.offsets[: len(rows)],
        np.minimum(caution.visits, 2**31 - 1),
    )
    return caution
