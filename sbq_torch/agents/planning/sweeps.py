"""A whole plan: write the model out from the states that matter most, and sweep it until the values settle."""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import inline, native, outline, unsigned

from .guessing import guessed, improve_guess
from .kernel.outcomes import MOST_SAMPLES
from .model import describe, q_of, samples_for, store, unseen_values
from .queue import pop, raise_priority
from .state import HOPEFUL, SOBER, Queue, State

_DETOUR = 0.05  # the weight of an action that is not the best, in choosing which states to expand
_FLOW_STEPS = 6
_GUESS_ROWS = 30_000


class Plan(NamedTuple):
    agent: State  # with a graph that records
    queue: Queue  # a state's priority is about the number of visits that it has had, or will get
    order: np.ndarray  # the rows expanded
    expanded: np.ndarray  # by row
    backed_up: np.ndarray  # [rows, views]
    flows: np.ndarray  # scratch: [2, rows]
    visits: np.ndarray  # by state seen
    budget: float
    rounds: int
    continuing: bool  # no episode has ever terminated
    precision: np.ndarray  # by view: the change in a sweep at which to stop, as a share of the values' spread
    least_spread: float
    starts: np.ndarray
    start_chances: np.ndarray
    new_start: float
    most_restart: float


@inline
def _pairs_at(plan: Plan, position: int) -> Any:
    actions = plan.agent.table.q.shape[1]
    return plan.agent.graph.pairs[position * actions : (position + 1) * actions]


@inline
def _has_room(plan: Plan) -> bool:
    graph, actions = plan.agent.graph, plan.agent.table.q.shape[1]
    cursor, most = graph.cursor[0], 2 * MOST_SAMPLES * actions * (len(plan.agent.kernel.nodes) > 0)
    fits = cursor.entries + most + plan.agent.ledger[0].links <= len(graph.chances)
    fits &= graph.index.used[0] + most <= len(graph.values) or graph.index.row_limit >= len(graph.values)
    return fits and cursor.expanded < len(plan.order)


@outline
def _expand(plan: Plan, budget: float) -> None:
    agent, graph, queue = plan.agent, plan.agent.graph, plan.queue
    cursor, seen = graph.cursor[0], agent.table.directory.used[0]
    while queue.size[0] and _has_room(plan) and (cursor.work < budget or not len(agent.kernel.nodes)):
        row, pairs, entry = pop(queue), _pairs_at(plan, cursor.expanded), cursor.entries
        known, best = row if row < seen else -1, -math.inf
        plan.order[cursor.expanded], plan.expanded[row], cursor.expanded = row, True, cursor.expanded + 1
        describe(agent, known, graph.index.states[row], pairs, 0, len(pairs), samples_for(agent, known))
        for pair in pairs:
            best = max(best, q_of(agent, pair, SOBER) if pair.allowed else -math.inf)
        for pair in pairs:
            flow = queue.priorities[row] * pair.share[SOBER] * (1.0 if q_of(agent, pair, SOBER) == best else _DETOUR)
            best = math.inf if q_of(agent, pair, SOBER) == best else best
            for at in range(entry, pair.stop):
                if not plan.expanded[graph.next_rows[at]]:
                    raise_priority(queue, graph.next_rows[at], flow * graph.chances[at], -1.0)
            entry = pair.stop


@inline
def _flow_on(plan: Plan, position: int, flow: float, detour: float, into: np.ndarray) -> None:
    """Pass a state's visits on to the states that its actions lead to."""
    agent, graph, pairs, best = plan.agent, plan.agent.graph, _pairs_at(plan, position), -1
    for action, pair in enumerate(pairs):
        if pair.allowed and (best < 0 or q_of(agent, pair, SOBER) > q_of(agent, pairs[best], SOBER)):
            best = action
    entry = graph.pairs[position * len(pairs) - 1].stop if position else 0
    for action, pair in enumerate(pairs):
        share = flow * pair.share[SOBER] * (1.0 if action == best else detour)
        for at in range(entry, pair.stop if share else entry):
            into[graph.next_rows[at]] += share * graph.chances[at]
        entry = pair.stop


@outline
def _reorder(plan: Plan) -> None:
    """Queue the states not yet expanded by how often the present policy would soon meet them."""
    graph, queue, count = plan.agent.graph, plan.queue, plan.agent.graph.cursor[0].expanded
    rows, now, later = graph.index.used[0], plan.flows[0], plan.flows[1]
    for row in range(rows):
        now[row] = plan.visits[row] if row < len(plan.visits) else 0.0
        queue.places[row] = 0
    for position in range(count):
        _back_up(plan, position, True)
    for step in range(_FLOW_STEPS):
        for row in range(rows):
            later[row] = 0.0 if plan.expanded[row] else now[row]
        for position in range(count):
            _flow_on(plan, position, now[plan.order[position]], _DETOUR if step == _FLOW_STEPS - 1 else 0.0, later)
        now, later = later, now
    queue.size[0] = 0
    for row in range(rows):
        if not plan.expanded[row]:
            queue.priorities[row] = 0.0
            raise_priority(queue, row, now[row], 0.0)
    graph.cursor[0].work += 2 * graph.cursor[0].entries + _FLOW_STEPS * (rows + 4 * count * plan.agent.table.q.shape[1]) + 10 * rows


@inline
def _back_up(plan: Plan, position: int, keep: bool) -> tuple[float, float, float, float]:
    """A state's new values, and in each view the share of a rise in all values that they would take on."""
    graph, pairs = plan.agent.graph, _pairs_at(plan, position)
    entry = unsigned(graph.pairs[position * len(pairs) - 1].stop if position else 0)
    ledger = plan.agent.ledger[0]
    sober, hopeful, sober_share, hopeful_share = pairs[0].base[SOBER], pairs[0].base[HOPEFUL], 0.0, 0.0
    best_sober = best_hopeful = -math.inf
    for pair in pairs:
        sober_sum = hopeful_sum = 0.0
        for at in range(entry, unsigned(pair.stop)):
            row, chance = unsigned(graph.next_rows[at]), graph.chances[at]
            sober_sum, hopeful_sum = sober_sum + chance * graph.values[row, 0], hopeful_sum + chance * graph.values[row, 1]
        entry = unsigned(pair.stop)
        if keep:
            pair.onward[SOBER], pair.onward[HOPEFUL] = sober_sum, hopeful_sum
        if pair.allowed:
            caution = ledger.caution * pair.guessed * pair.share[SOBER]
            q = pair.base[SOBER] + pair.share[SOBER] * sober_sum
            if q - caution > best_sober:
                best_sober, sober, sober_share = q - caution, q, pair.share[SOBER] * pair.mass
            q = pair.base[HOPEFUL] + pair.share[HOPEFUL] * hopeful_sum + pair.ending * ledger.restart
            if q - caution > best_hopeful:
                best_hopeful, hopeful, hopeful_share = q - caution, q, pair.share[HOPEFUL] * pair.mass
    return sober, hopeful, sober_share, hopeful_share


@outline
def _mark_guesses(plan: Plan) -> None:
    graph, entry = plan.agent.graph, 0
    for pair in graph.pairs[: graph.cursor[0].expanded * plan.agent.table.q.shape[1]]:
        guessed = 0.0
        for at in range(unsigned(entry), unsigned(pair.stop)):
            guessed += graph.chances[at] * (not plan.expanded[unsigned(graph.next_rows[at])])
        pair.guessed, entry = guessed, pair.stop
    graph.cursor[0].work += entry


@outline
def _sweep(plan: Plan, backwards: bool, totals: np.ndarray) -> None:
    """`totals` gets, by view: the weighted sums of the changes and of the leaks, the largest change, and the range."""
    graph, count = plan.agent.graph, plan.agent.graph.cursor[0].expanded
    into = plan.backed_up if plan.continuing else graph.values
    for view in range(2):
        totals[view, 0] = totals[view, 1] = totals[view, 2] = 0.0
        totals[view, 3], totals[view, 4] = math.inf, -math.inf
    for step in range(count):
        position = count - 1 - step if backwards else step
        row, found = plan.order[position], _back_up(plan, position, False)
        for view in range(2):
            change, weight, total = found[view] - graph.values[row, view], plan.queue.priorities[row], totals[view]
            total[0], total[1] = total[0] + weight * change, total[1] + weight * (1.0 - found[2 + view])
            total[2], total[3], total[4] = max(total[2], abs(change)), min(total[3], found[view]), max(total[4], found[view])
            into[row, view] = found[view]
    graph.cursor[0].work += graph.cursor[0].entries * 0.7 + count * (6 + 2 * plan.agent.table.q.shape[1])


@outline
def _shift(plan: Plan, view: int, total: np.ndarray, weight: float) -> None:
    """Where nothing ends, the level of the values would take hundreds of sweeps to settle. Move it there at once."""
    graph, ledger = plan.agent.graph, plan.agent.ledger[0]
    rise, leak = total[0] / total[1] if total[1] > 0 else 0.0, total[1] / weight
    total[3], total[4] = total[3] + rise, total[4] + rise
    for row in range(graph.index.used[0]):
        if plan.expanded[row]:
            graph.values[row, view] = 0.9 * plan.backed_up[row, view] + 0.1 * graph.values[row, view] + rise * (1.0 - 0.9 * leak)
        else:
            graph.values[row, view] += rise
    for values in plan.agent.imagined_values:
        values[view] += rise
    ledger.guess_level[view] += rise
    graph.cursor[0].work += graph.index.used[0]


@outline
def _guess_the_rest(plan: Plan, totals: np.ndarray) -> None:
    """Fit the guess to the states expanded, and value the others by it. The sober view allows for its error."""
    agent, graph, ledger = plan.agent, plan.agent.graph, plan.agent.ledger[0]
    count, squares = graph.cursor[0].expanded, 0.0
    stride, sober, hopeful = 1 + count // _GUESS_ROWS, 0.0, 0.0
    for position in range(count):
        row = plan.order[position]
        sober, hopeful = sober + graph.values[row, SOBER] / count, hopeful + graph.values[row, HOPEFUL] / count
    for position in range(count - 1, -1, -stride):
        row = plan.order[position]
        values = graph.values[row]
        error = improve_guess(agent.guess, graph.index.states[row], values[SOBER] - sober, values[HOPEFUL] - hopeful)
        squares += error * error * stride / count
    agent.knobs[31] = math.sqrt(squares)
    ledger.guess_level[SOBER], ledger.guess_level[HOPEFUL] = sober, hopeful
    ledger.caution = agent.knobs[5] * math.sqrt(squares)
    for row in range(graph.index.used[0]):
        if not plan.expanded[row]:
            found = guessed(agent.guess, graph.index.states[row])
            for view in range(2):
                graph.values[row, view] = min(max(ledger.guess_level[view] + found[view], totals[view, 3]), totals[view, 4])
    graph.cursor[0].work += len(agent.guess.parts) * (2 * count // stride + graph.index.used[0] - count)


@outline
def _publish(plan: Plan) -> None:
    agent, table = plan.agent, plan.agent.table
    for row in range(table.directory.used[0]):
        table.rows[row].samples = 0
        for view in range(2):
            table.values[row, view] = agent.graph.values[row, view]
    for position in range(agent.graph.cursor[0].expanded):
        row = plan.order[position]
        if row < table.directory.used[0]:
            _back_up(plan, position, True)
            for action, pair in enumerate(_pairs_at(plan, position)):
                store(agent, row, action, pair)
            table.rows[row].samples = samples_for(agent, row)


@outline
def _solve(plan: Plan, totals: np.ndarray, budget: float) -> tuple[bool, int]:
    """Sweep until the values settle or the budget is spent, and return whether they did settle."""
    agent, ledger, cursor = plan.agent, plan.agent.ledger[0], plan.agent.graph.cursor[0]
    weight = 0.0
    for position in range(cursor.expanded):
        weight += plan.queue.priorities[plan.order[position]]
    sweeps, settled = 0, False
    while not settled and (cursor.work < budget or not sweeps):
        _sweep(plan, sweeps % 2 == 1, totals)
        sweeps, settled, restart = sweeps + 1, True, plan.new_start * ledger.promise
        for at, row in enumerate(plan.starts):
            restart += plan.start_chances[at] * (agent.graph.values[row, HOPEFUL] - agent.graph.values[row, SOBER])
        ledger.restart = min(max(restart, 0.0), plan.most_restart)
        for view in range(2):
            ledger.tolerance[view] = plan.precision[view] * max(totals[view, 4] - totals[view, 3], plan.least_spread)
            settled &= totals[view, 2] <= ledger.tolerance[view]
            if plan.continuing:
                _shift(plan, view, totals[view], weight)
        if len(agent.kernel.nodes) and not sweeps & (sweeps - 1):
            _guess_the_rest(plan, totals)
    return settled, sweeps


@native
def make_plan(plan: Plan, totals: np.ndarray) -> tuple[bool, int]:
    """Return whether the budget was enough.

    What is worth expanding depends on the values, and they on what has been expanded, so the two take turns.
    """
    cursor, rounds, total = plan.agent.graph.cursor[0], plan.rounds, 0
    graph = plan.agent.graph
    for row in range(plan.agent.table.directory.used[0], graph.index.used[0]):
        graph.values[row, SOBER], graph.values[row, HOPEFUL], _ = unseen_values(plan.agent, graph.index.states[row], 0)
    while True:
        _expand(plan, cursor.work + (plan.budget - cursor.work) / (2 * rounds))
        rounds = rounds if plan.queue.size[0] and _has_room(plan) else 1
        _mark_guesses(plan)
        settled, sweeps = _solve(plan, totals, cursor.work + (plan.budget - cursor.work) / (2 * rounds - 1))
        rounds, total = rounds - 1, total + sweeps
        if not rounds:
            break
        _reorder(plan)
    _publish(plan)
    return settled and not plan.queue.size[0], total
