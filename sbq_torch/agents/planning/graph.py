"""Writing the model out for a plan, beginning with the states that matter most."""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import Packed, inline, outline, unsigned
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.index import build_index, rows_for_digits

from .kernel.outcomes import MOST_SAMPLES
from .model import charge, describe, pools, q_of, samples_for
from .queue import pop, raise_priority
from .state import CURSOR, HOPEFUL, PAIR, SOBER, Graph, Queue, State

MOST_ENTRIES = 2**24  # beyond the links; a graph then takes under 1 GB
_DETOUR = 0.05  # the weight of an action that is not the best, in choosing which states to expand
_FLOW_STEPS = 6
_MIXED_STARTS = 500
_FIRST_VISIT = 0.1  # what it is worth: most states that are seen once will not be seen again


class Plan(NamedTuple):
    agent: State  # with a graph that records
    queue: Queue  # a state's priority is about the number of visits that it has had, or will get
    visits: np.ndarray  # the first priorities
    order: np.ndarray  # the rows expanded
    expanded: np.ndarray  # by row
    flows: np.ndarray  # scratch: [3, rows]
    backed_up: np.ndarray  # scratch: [rows, views]
    starts: np.ndarray  # the rows in which episodes have begun
    start_chances: np.ndarray


def new_plan(agent: State, factors: Factors, budget: float) -> Plan:
    """It has room for all that the budget could write. Memory that is never written costs nothing."""
    table, width = agent.table, len(factors.sizes)
    seen, links = table.directory.used[0], table.link_count[0]
    actions, starts = table.q.shape[1], np.flatnonzero(table.rows["starts"][:seen])
    # Episodes may also begin in mixtures of the starts seen, which no transition need lead to.
    draws = np.random.default_rng(agent.schedule[0].plans).integers(len(starts), size=(_MIXED_STARTS, width))
    mixed = np.take_along_axis(table.directory.states[starts], draws[: len(starts) ** 2 * pools(agent)], axis=0)
    entries = (int(min(budget / 30, MOST_ENTRIES)) + 2 * MOST_SAMPLES * actions) * pools(agent)
    room = min(entries, MOST_ENTRIES // (width + 8) + 2 * MOST_SAMPLES * actions, factors.states)
    rows, expandable = seen + len(mixed) + room, seen + len(mixed) + min(room, entries // 8 // actions)

    states, values, priorities = np.zeros((rows, width), np.int64), np.zeros((rows, 2)), np.zeros(rows)
    states[:seen], values[:seen] = table.directory.states[:seen], table.values[:seen]
    index = build_index(factors, states, np.array([seen]), int(seen) + len(mixed) + factors.states)
    visits = np.maximum(table.rows["arrivals"][:seen], table.visits[:seen].sum(axis=1))
    priorities[:seen] = np.maximum(visits - 1 + _FIRST_VISIT, 0)
    priorities[rows_for_digits(Packed(index), mixed)] += 1 / max(len(mixed), 1)
    first = priorities[: index.used[0]].copy()
    heap, places, queued = np.zeros(rows, np.int64), np.zeros(rows, np.int64), np.count_nonzero(first)
    heap[: len(first)] = np.argsort(-first, kind="stable")
    places[heap[:queued]] = 1 + np.arange(queued)

    by_entry = np.zeros(entries + 2 * links, np.int32), np.zeros(entries + 2 * links)
    graph = Graph(True, index, values, np.zeros(expandable * actions, PAIR), *by_entry, np.zeros(1, CURSOR))
    counts = table.rows["starts"][starts]
    return Plan(
        agent._replace(graph=graph),
        Queue(heap, places, priorities, np.array([queued])),
        first,
        order=np.zeros(expandable, np.int64),
        expanded=np.zeros(rows, bool),
        flows=np.zeros((3, rows)),
        backed_up=np.zeros((rows, 2)),
        starts=starts,
        start_chances=counts / counts.sum(),
    )


@inline
def pairs_at(plan: Plan, position: int) -> tuple[Any, int]:
    """Those of the state expanded at this position, and their first entry."""
    pairs, actions = plan.agent.graph.pairs, plan.agent.table.q.shape[1]
    return pairs[position * actions : (position + 1) * actions], pairs[position * actions - 1].stop if position else 0


@inline
def sum_onward(graph: Graph, pair: Any, first: int) -> None:
    sober = hopeful = 0.0
    for at in range(unsigned(first), unsigned(pair.stop)):
        row, weight = unsigned(graph.next_rows[at]), graph.weights[at]
        sober, hopeful = sober + weight * graph.values[row, SOBER], hopeful + weight * graph.values[row, HOPEFUL]
    pair.onward[SOBER], pair.onward[HOPEFUL] = sober, hopeful


@inline
def has_room(plan: Plan, share: float) -> bool:
    """Whether one more state can be expanded within this share of the graph's arrays."""
    graph, table = plan.agent.graph, plan.agent.table
    cursor, most, seen = graph.cursor[0], 2 * MOST_SAMPLES * table.q.shape[1] * pools(plan.agent), len(plan.visits)
    fits = cursor.entries + most + table.link_count[0] <= share * len(graph.weights)
    holds_all_states = graph.directory.row_limit >= len(graph.values)
    fits &= holds_all_states or graph.directory.used[0] - seen + most <= share * (len(graph.values) - seen)
    return fits and cursor.expanded < share * len(plan.order)


@inline
def _best_action(agent: State, pairs: Any) -> int:
    best = -1
    for action, pair in enumerate(pairs):
        if pair.allowed and (best < 0 or q_of(agent, pair, SOBER) > q_of(agent, pairs[best], SOBER)):
            best = action
    return best


@outline
def expand(plan: Plan, budget: float, share: float) -> None:
    """A model without a kernel is no larger than the counts, and is written out whole."""
    agent, graph, queue, cursor = plan.agent, plan.agent.graph, plan.queue, plan.agent.graph.cursor[0]
    while queue.size[0] and (
        not pools(agent) or (has_room(plan, share if cursor.expanded else 1.0) and cursor.work < budget)
    ):
        row, (pairs, entry) = pop(queue), pairs_at(plan, cursor.expanded)
        known = row if row < agent.table.directory.used[0] else -1
        plan.order[cursor.expanded], plan.expanded[row], cursor.expanded = row, True, cursor.expanded + 1
        describe(agent, known, graph.directory.states[row], pairs, 0, len(pairs), samples_for(agent, known))
        best = _best_action(agent, pairs)
        for action, pair in enumerate(pairs):
            flow = queue.priorities[row] * pair.share[SOBER] * (1.0 if action == best else _DETOUR)
            for at in range(entry, pair.stop):
                if not plan.expanded[graph.next_rows[at]]:
                    raise_priority(queue, graph.next_rows[at], flow * graph.weights[at], -1.0)
            entry = pair.stop
    entry = 0
    for pair in graph.pairs[: cursor.expanded * agent.table.q.shape[1]]:
        guessed = 0.0
        for at in range(unsigned(entry), unsigned(pair.stop)):
            guessed += graph.weights[at] * (not plan.expanded[unsigned(graph.next_rows[at])])
        pair.guessed, entry = guessed, pair.stop
    charge(agent, entry)


@outline
def reorder(plan: Plan) -> None:
    """Queue the states not yet expanded by how often the present policy would soon meet them, or just miss them."""
    graph, queue, count = plan.agent.graph, plan.queue, plan.agent.graph.cursor[0].expanded
    rows, now, later, best = graph.directory.used[0], plan.flows[0], plan.flows[1], plan.flows[2]
    for row in range(rows):
        now[row], queue.places[row] = plan.visits[row] if row < len(plan.visits) else 0.0, 0
    for position in range(count):
        best[position] = _best_action(plan.agent, pairs_at(plan, position)[0])
    for step in range(_FLOW_STEPS):
        for row in range(rows):
            later[row] = 0.0 if plan.expanded[row] else now[row]
        for position in range(count):
            pairs, entry = pairs_at(plan, position)
            for action, pair in enumerate(pairs):
                taken = 1.0 if action == best[position] else _DETOUR * (step == _FLOW_STEPS - 1)
                flow = taken * now[plan.order[position]] * pair.share[SOBER]
                for at in range(entry, pair.stop if taken else entry):
                    later[graph.next_rows[at]] += flow * graph.weights[at]
                entry = pair.stop
        now, later = later, now
    queue.size[0] = 0
    for row in range(rows):
        if not plan.expanded[row]:
            queue.priorities[row] = 0.0
            raise_priority(queue, row, now[row], -1.0 if now[row] or row >= len(plan.visits) else 0.0)
    charge(plan.agent, 2 * graph.cursor[0].entries + 20 * rows + 4 * _FLOW_STEPS * count * plan.agent.table.q.shape[1])
