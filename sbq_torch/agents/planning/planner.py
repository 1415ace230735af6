"""What is done between steps, once enough work has been saved up: refit the model, and plan on the whole of it."""

from typing import NamedTuple

import numpy as np

from sbq_torch.jit import Packed
from sbq_torch.spaces.factors import Factors

from .evidence import FEWEST_LINKS, fit_kernel, weigh_kernel
from .fading import LEAST_BETA
from .graph import Plan, new_plan
from .kernel.trees import Kernel
from .outlook import set_outlook
from .state import HOPEFUL, SOBER, State, links_of
from .sweeps import TOTALS, Sweeping, make_plan

HEAD_START = 10_000  # steps' worth of work, since most is learned at first
_OVERHEAD = 600_000  # the work of the Python in a plan
_SOONEST, _LATEST = 1.02, 1.2  # the growth in the steps between two plans, with and without news
_DEARER = 1.4  # the growth in the budget after a plan that ran out
_PRECISION = np.array([0.01, 0.1])  # by view: the error of a value, as a share of the values' spread


class Planned(NamedTuple):
    kernel: Kernel
    imagined: np.ndarray
    imagined_values: np.ndarray


def replan(agent: State, factors: Factors, pooling: bool, optimism: float) -> Planned:
    """Update the agent's tables, outlook and schedule, and return what it must keep besides."""
    schedule, steps, fitting = agent.schedule[0], agent.policy.steps[0], 0.0
    budget = agent.planning * (steps + 100) / 2  # so that the head start lasts
    budget = budget if schedule.urgent else min(budget, schedule.savings)
    if pooling:
        kernel, fitting = fit_kernel(
            agent, factors.sizes, max(int(budget / 2 / max(schedule.fit_cost, 1)), FEWEST_LINKS)
        )
        agent = agent._replace(kernel=kernel)
    agreement, work = weigh_kernel(agent)
    set_outlook(agent, optimism, agreement)
    planned, enough, plan = solve(agent, factors, max(budget - fitting - work, budget / 2), _PRECISION)

    graph = plan.agent.graph
    work += graph.cursor[0].work + 30 * graph.directory.used[0] + _OVERHEAD
    schedule.earliest, schedule.latest = int(steps * _SOONEST + work / agent.planning / 2), int(steps * _LATEST)
    work += fitting
    schedule.savings, schedule.price = schedule.savings - work, work if enough else max(work, budget) * _DEARER
    schedule.plans, schedule.news, schedule.due, schedule.urgent = schedule.plans + 1, 0.0, False, False
    return planned


def solve(agent: State, factors: Factors, budget: float, precision: np.ndarray) -> tuple[Planned, bool, Plan]:
    """Plan on the model as it is. Also return whether the budget was enough, and the model as written out."""
    outlook, plan = agent.outlook[0], new_plan(agent, factors, budget)
    sweeping = Sweeping(
        budget,
        levels=not links_of(agent)["ended"].any() and outlook.beta > LEAST_BETA,
        precision=precision * (1 - agent.gamma),
        most_restart=max(outlook.unknown[HOPEFUL] - outlook.unknown[SOBER] - outlook.scale, 0.0),
        totals=np.zeros(2, TOTALS),
    )
    enough = make_plan(Packed(plan), Packed(sweeping))
    for part in agent.queue:
        part[:] = 0
    graph, seen = plan.agent.graph, agent.table.directory.used[0]
    imagined = seen + np.flatnonzero(plan.expanded[seen : graph.directory.used[0]])
    return Planned(agent.kernel, graph.directory.states[imagined], graph.values[imagined]), enough, plan
