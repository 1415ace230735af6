"""Q-learning, SBQ and AdaptiveSBQ. Replaying a log for ever, they would all reach the solution of its counts."""

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.level import steady_level
from sbq_torch.agents.tabular.adapting import Adapting
from sbq_torch.agents.tabular.agent import TabularAgent

from ..rows import Log
from .counts import Counts


def learn(agent: TabularAgent, log: Log) -> Caution:
    counts = Counts(agent, log)
    caution = counts.solve()
    if isinstance(agent, Adapting):
        agent._take_level(steady_level()[:0])
    counts.make_room(agent, log.size)
    rows = agent._rows_for(counts.factors.observations(caution.cells.states))
    agent.tables.q[rows] = caution.offsets[: len(rows)]
    agent.tables.visits[rows] = caution.visits
    return caution
