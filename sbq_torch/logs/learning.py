"""Which learner serves an agent."""

import functools
from collections.abc import Callable

from sbq_torch.agents.base import Agent
from sbq_torch.agents.baselines.random import RandomAgent
from sbq_torch.agents.caution import Caution
from sbq_torch.agents.planning.agent import PrioritizedSweeping
from sbq_torch.agents.q_measure.agent import QMeasure
from sbq_torch.agents.tabular.agent import TabularAgent
from sbq_torch.errors import InputError

from .habits import Habits, even_factors, habits_of
from .learners import features, networks, planning, ratio, tables
from .rows import Log


def habits_for(agent: Agent, log: Log) -> Habits:
    return habits_of(log, agent.actions, even_factors(agent.axes, log.obs), by_state=bool(agent.axes.discrete.all()))


def learn(agent: Agent, log: Log) -> None:
    """Fit a new agent to the whole of a log."""
    if log.next_masks.size:
        agent._note_masks()
    if not isinstance(agent, RandomAgent):
        agent._keep_caution(learner_for(agent)(agent, log))
        agent.check_values()


def learner_for(agent: Agent) -> Callable[..., Caution]:
    if isinstance(agent, PrioritizedSweeping):
        return planning.learn
    if isinstance(agent, TabularAgent):
        return tables.learn
    if isinstance(agent, QMeasure) and agent.encoder is None:
        return _in_features if agent.store_in_use == "features" else _as_a_ratio
    network = _network_of(agent)
    return lambda agent, log: networks.learn(network(agent, log), log, habits_for(agent, log))


def _network_of(agent: Agent) -> type[networks.Network]:
    if isinstance(agent, QMeasure):
        return networks.OfEncoder
    from sbq_torch.agents.baselines import dqn, sac  # which are slow to import

    if isinstance(agent, dqn.DQN | sac.SAC):
        return networks.OfDQN if isinstance(agent, dqn.DQN) else networks.OfSAC
    raise InputError(f"fit_log takes a built-in agent or a subclass of one, not {type(agent).__name__}; use its fit")


def _in_features(agent: QMeasure, log: Log) -> Caution:
    return features.learn(agent, log, habits_for(agent, log))


def _as_a_ratio(agent: QMeasure, log: Log) -> Caution:
    is_finite = agent.axes.discrete.all() and not agent.actions.continuous
    build = PrioritizedSweeping if is_finite else functools.partial(QMeasure, store="features")
    solver = build(agent.observation_space, agent.action_space, gamma=agent.gamma, seed=agent.seed)
    learn(solver, log)
    return ratio.learn(agent, log, solver)
