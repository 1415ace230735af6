"""The planning agents: take in all the counts at once, fit the kernel, and plan with a fear of each value's noise."""

import numpy as np

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.planning.agent import PrioritizedSweeping
from sbq_torch.agents.planning.evidence import fit_kernel, weigh_kernel
from sbq_torch.agents.planning.graph import Plan
from sbq_torch.agents.planning.model import pools
from sbq_torch.agents.planning.outlook import is_flat, set_outlook
from sbq_torch.agents.planning.planner import solve
from sbq_torch.agents.planning.state import SOBER, links_of

from ..rows import Log
from .counts import Counts

_KERNEL_LINKS = 50_000
_WORK = 6e8  # for a plan, in backups
_PLANNABLE_PAIRS = 2**20  # with about this work
_STEERED = 0.5  # the chance that two tries of a pair agree
_MOST_GUESSED = 0.05  # of the steps
_ROUGH, _FINE = np.array([1.0, 1e9]), np.array([1e-4, 1e9])  # the precision of each view; hope plays no part


def learn(agent: PrioritizedSweeping, log: Log) -> Caution:
    counts = Counts(agent, log)
    counts.make_room(agent, log.size)
    _take_in(agent, counts)
    is_small = counts.factors.states * agent.actions.count <= _PLANNABLE_PAIRS
    new_states = np.count_nonzero(counts.visits.sum(axis=1) == 1) / log.size  # their share of steps (Good 1953)
    if agent._pools() and (is_small or new_states <= 2 * _MOST_GUESSED) and (caution := _plan(agent, counts)):
        return caution
    caution, state = counts.solve(), agent._bound().value
    found = caution.offsets[caution.cells.finder()(counts.factors.observations(counts.states))]
    state.table.q[: len(found)], state.table.values[: len(found)] = found, found.max(axis=1, keepdims=True)
    state.table.rows["samples"] = 0
    set_outlook(state, agent.optimism, weigh_kernel(state)[0])
    return caution


def _plan(agent: PrioritizedSweeping, counts: Counts) -> Caution | None:
    """None if there is no kernel to trust, or it leads to so many states that choices would rest on guesses."""
    state, seen = agent._bound().value, len(counts.states)
    state = state._replace(kernel=fit_kernel(state, counts.factors.sizes, _KERNEL_LINKS)[0])
    if not pools(state):
        return None
    table, agreement = state.table, weigh_kernel(state)[0]
    # On the way to a goal, rules have exceptions such as walls, and a log steers round those.
    if is_flat(counts.links) or (agreement > _STEERED and counts.links["ended"].any()):
        return None
    usable, fears = np.vstack([counts.usable, counts.visits.any(axis=0)]), np.zeros(1)
    for precision in (_ROUGH, _FINE):  # the noise in the values depends on the values
        set_outlook(state, agent.optimism, agreement)
        planned, _, plan = solve(
            state._replace(fears=np.where(usable, fears, np.inf)), counts.factors, _WORK, precision
        )
        table.forbidden[:seen] = counts.forbidden
        if _share_guessed(plan, counts) > _MOST_GUESSED:
            return None
        state.schedule[0].plans += 1
        fears = counts.fears(table.values[:, SOBER])
    agent._keep(planned)
    rows = np.flatnonzero((table.rows["samples"][:seen] > 0) & counts.visits.any(axis=1))
    return counts.caution(table.q, counts.usable, rows)


def _share_guessed(plan: Plan, counts: Counts) -> float:
    """Of the steps from the log's states, those that lead to a state which the plan has not worked out."""
    graph, (seen, width) = plan.agent.graph, counts.shape
    rows, by_row = plan.order[: graph.cursor[0].expanded], np.ones(len(graph.values))
    pairs = graph.pairs[: len(rows) * width].reshape(len(rows), width)
    by_row[rows] = (pairs["guessed"] * pairs["share"][..., SOBER]).sum(axis=1) / pairs["allowed"].sum(axis=1).clip(1)
    return float(np.average(by_row[:seen], weights=counts.visits.sum(axis=1)))


def _take_in(agent: PrioritizedSweeping, counts: Counts) -> None:
    """Leave the tables as `counting.count` would, for all rows at once."""
    seen, width = counts.shape
    agent._arrays["states"][:seen], agent._arrays["state_count"][0] = counts.states, seen
    agent._arrays["link_count"][0] = len(counts.links)
    agent._resize("links", len(counts.links) + 3)
    state = agent._bound().value
    table, links, about = state.table, links_of(state), state.table.rows[:seen]
    links[:] = counts.links
    numbers, leads = 1 + np.arange(len(links)), links["ended"] == 0
    links["same_pair"] = _chain(links["row"] * width + links["action"], numbers, table.first_link.ravel())
    links["same_next"][leads] = _chain(links["next_row"][leads], numbers[leads], about["first_in"])

    table.visits[:seen], table.forbidden[:seen] = counts.visits, counts.forbidden
    table.ever_tried[:] = counts.visits.any(axis=0)
    about["arrivals"] = np.bincount(links["next_row"], links["count"] * leads, seen)
    about["has_mask"] = about["arrivals"] > 0
    # Which rows are first in their episodes can depend on the log's order. What flows in and out of a state cannot.
    about["starts"] = (counts.visits.sum(axis=1) - about["arrivals"]).clip(0)
    about["starts"][0] += not about["starts"].any()


def _chain(keys: np.ndarray, numbers: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Thread the links of each key into a list. Write each list's head, and return each link's successor."""
    order, successors = np.argsort(keys, kind="stable"), np.zeros(len(keys), np.int64)
    is_last = np.diff(keys[order], append=-1) != 0
    successors[order[1:]] = np.where(is_last[:-1], 0, numbers[order[:-1]])
    heads[keys[order[is_last]]] = numbers[order[is_last]]
    return successors
