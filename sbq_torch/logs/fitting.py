"""`fit_log`: from logged transitions to a policy, and an honest estimate of its return."""

from collections.abc import Callable
from typing import Any

import threadpoolctl

from sbq_torch.agents.base import Agent, require_masks
from sbq_torch.agents.baselines.random import RandomAgent
from sbq_torch.agents.transitions import checked_transitions
from sbq_torch.errors import InputError

from .judging import judge
from .learning import learn, learner_for
from .result import LogResult
from .rows import as_log

MAX_ACTIONS = 4096


def fit_log(
    agent: Agent,
    obs: Any,
    actions: Any,
    rewards: Any,
    next_obs: Any,
    terminated: Any,
    episodes: Any = None,
    next_masks: Any = None,
    *,
    report: Callable[[str], None] = lambda stage: None,
) -> LogResult:
    """Fit a new agent to a whole log, keeping to the actions that it supports, and estimate the policy's return.

    The columns are those of `agent.fit`. The order of the rows does not change what is learned.

    episodes: a label for each row. By default an episode ends at a row that terminates, or from which the next row
        does not follow on.
    report: called with a few words as each stage begins.
    """
    if not isinstance(agent, Agent):
        raise InputError(
            f"{agent!r:.60} is not an agent; build one, such as PlanningSBQ(observation_space, action_space)"
        )
    if agent.steps:
        raise InputError(
            f"fit_log needs a new agent, and this one has learned from {agent.steps:,} steps; build another, and give "
            "it all the rows at once"
        )
    if agent.actions.count > MAX_ACTIONS:
        raise InputError(f"a log may have {MAX_ACTIONS:,} finite actions, not {agent.actions.count:,}; use a Box")
    if not isinstance(agent, RandomAgent):
        learner_for(agent)
    rows = checked_transitions(agent.axes, agent.actions, (obs, actions, rewards, next_obs, terminated), next_masks)
    log = as_log(rows, episodes)
    if agent.gamma == 1 and not log.terminated.any():
        raise InputError("no row of the log terminates, so its returns are endless at gamma=1; use a gamma below 1")
    if next_masks is not None:
        require_masks(agent, learning=False)
    # NumPy and SciPy each have threads of their own, which fight over the cores. Nor may results depend on those.
    with threadpoolctl.threadpool_limits(1, "blas"):
        result = judge(agent, log, report)
        report("learning from all the rows")
        learn(agent, log)
    return result
