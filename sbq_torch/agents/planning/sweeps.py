"""A whole plan: sweeps over the model as it has been written out, until the values settle."""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import inline, native, outline

from .graph import Plan, expand, has_room, pairs_at, reorder, sum_onward
from .guessing import guessed, improve_guess
from .model import caution_for, charge, pools, q_of, samples_for, store, unseen_values
from .records import record
from .state import HOPEFUL, SOBER

_ROUNDS = 3
_GUESS_ROWS = 30_000
_LUCKIEST = 3  # standard errors
_OVERSHOOT = 10  # times the first sweep's change
_MOST_HORIZONS = 30  # of sweeps, after which only rounding or the guess can still be moving
_DAMPING = 0.9  # so that the values of a periodic task settle too
# A sweep's figures in one view. `change` and `leak` are weighted means; a leak is what a value loses of a rise in all.
TOTALS = record("", "change leak largest lowest highest")


class Sweeping(NamedTuple):
    budget: float
    levels: bool  # whether to move the level of the values as a whole
    precision: np.ndarray  # by view: the change in a sweep at which to stop, as a share of the values' spread
    most_restart: float
    totals: Any


@inline
def _back_up(plan: Plan, position: int) -> tuple[tuple[float, float], tuple[float, float]]:
    """A state's new value and its leak, in each view. Caution sways the choice, but stays out of the value."""
    agent, (pairs, entry) = plan.agent, pairs_at(plan, position)
    sober, hopeful = (pairs[0].offset[SOBER], 1.0), (pairs[0].offset[HOPEFUL], 1.0)
    best_sober = best_hopeful = -math.inf
    for pair in pairs:
        sum_onward(agent.graph, pair, entry)
        entry, caution = pair.stop, caution_for(agent, pair, SOBER) if pair.allowed else math.inf
        q = q_of(agent, pair, SOBER)
        if q - caution > best_sober:
            best_sober, sober = q - caution, (q, 1.0 - pair.share[SOBER] * pair.mass)
        q = q_of(agent, pair, HOPEFUL)
        if q - caution > best_hopeful:
            best_hopeful, hopeful = q - caution, (q, 1.0 - pair.share[HOPEFUL] * pair.mass)
    return sober, hopeful


@outline
def _sweep(plan: Plan, sweeping: Sweeping, backwards: bool, levels: bool) -> None:
    graph, count, weights = plan.agent.graph, plan.agent.graph.cursor[0].expanded, 0.0
    into = plan.backed_up if levels else graph.values
    for totals in sweeping.totals:
        totals.change, totals.leak, totals.largest, totals.lowest, totals.highest = 0.0, 0.0, 0.0, math.inf, -math.inf
    for step in range(count):
        position = count - 1 - step if backwards else step
        row, found = plan.order[position], _back_up(plan, position)
        weight = plan.queue.priorities[row]
        weights += weight
        for view in range(2):
            (value, leak), totals = found[view], sweeping.totals[view]
            change, into[row, view] = value - graph.values[row, view], value
            totals.change, totals.leak = totals.change + weight * change, totals.leak + weight * leak
            totals.largest = max(totals.largest, abs(change))
            totals.lowest, totals.highest = min(totals.lowest, value), max(totals.highest, value)
    for totals in sweeping.totals:
        totals.change, totals.leak = totals.change / weights, totals.leak / weights
    charge(plan.agent, graph.cursor[0].entries + count * (6 + 3 * plan.agent.table.q.shape[1]))


@outline
def _level(plan: Plan, view: int, totals: Any) -> None:
    """Where nothing ends, the level of the values would take hundreds of sweeps to settle. Move it there at once."""
    graph, rise = plan.agent.graph, totals.change / totals.leak
    if view == SOBER:
        rise = min(rise, plan.agent.outlook[0].highest_reward / (1 - plan.agent.gamma) - totals.highest)
    for row in range(graph.directory.used[0]):
        change = plan.backed_up[row, view] - graph.values[row, view] - rise * totals.leak if plan.expanded[row] else 0.0
        graph.values[row, view] += rise + _DAMPING * change
    for values in plan.agent.imagined_values:
        values[view] += rise
    plan.agent.outlook[0].guess_level[view] += rise
    totals.lowest, totals.highest = totals.lowest + rise, totals.highest + rise
    charge(plan.agent, graph.directory.used[0])


@outline
def _guess_the_rest(plan: Plan, sweeping: Sweeping) -> None:
    """Fit the guess to the states expanded, and value the others by it, within the range of those."""
    guess, graph, outlook = plan.agent.guess, plan.agent.graph, plan.agent.outlook[0]
    rows, level = plan.order[: graph.cursor[0].expanded], outlook.guess_level
    stride, squares, level[SOBER], level[HOPEFUL] = 1 + len(rows) // _GUESS_ROWS, 0.0, 0.0, 0.0
    for row in rows:
        for view in range(2):
            level[view] += graph.values[row, view] / len(rows)
    for row in rows[::-stride]:
        sober, hopeful = graph.values[row, SOBER] - level[SOBER], graph.values[row, HOPEFUL] - level[HOPEFUL]
        squares += improve_guess(guess, graph.directory.states[row], sober, hopeful) ** 2
    outlook.caution = math.sqrt(squares * stride / len(rows))
    # A choice among certain outcomes falls on the luckiest guess. Noise averages the luck out.
    level[SOBER] -= _LUCKIEST * outlook.agreement * outlook.caution
    for row in range(graph.directory.used[0]):
        if not plan.expanded[row]:
            found = guessed(guess, graph.directory.states[row])
            for view, totals in enumerate(sweeping.totals):
                graph.values[row, view] = min(max(level[view] + found[view], totals.lowest), totals.highest)
    charge(plan.agent, 1.5 * len(guess.parts) * (2 * len(rows) // stride + graph.directory.used[0] - len(rows)))


@outline
def _solve(plan: Plan, sweeping: Sweeping, budget: float) -> bool:
    """Sweep until the values settle or the budget is spent, and return whether they did settle."""
    graph, outlook, sweeps, settled = plan.agent.graph, plan.agent.outlook[0], 0, False
    levels, first_change, horizon = sweeping.levels, 0.0, 1 / (1 - plan.agent.gamma)
    while not settled and (graph.cursor[0].work < budget or not sweeps):
        _sweep(plan, sweeping, sweeps % 2 == 1, levels)
        change = max(sweeping.totals[SOBER].largest, sweeping.totals[HOPEFUL].largest)
        first_change = first_change if sweeps else change
        sweeps, settled, restart = sweeps + 1, True, 0.0
        for view, totals in enumerate(sweeping.totals):
            spread = max(totals.highest - totals.lowest, 1e-3 * outlook.scale)
            outlook.tolerance[view] = sweeping.precision[view] * spread
            settled &= totals.largest <= outlook.tolerance[view]
            if levels:
                _level(plan, view, totals)
        # Where states leak very unequally, moving the level can overshoot for ever. Plain sweeps always settle.
        levels &= change <= _OVERSHOOT * first_change and sweeps < horizon
        settled |= sweeps > _MOST_HORIZONS * horizon
        # An end does not end exploration: what is still to be learned from a start is hoped for after it.
        for at, row in enumerate(plan.starts):
            restart += plan.start_chances[at] * (graph.values[row, HOPEFUL] - graph.values[row, SOBER])
        outlook.restart = min(max(restart, 0.0), sweeping.most_restart)
        if pools(plan.agent) and not sweeps & (sweeps - 1):
            _guess_the_rest(plan, sweeping)
    return settled


@outline
def _publish(plan: Plan) -> None:
    agent, table = plan.agent, plan.agent.table
    for row in range(table.directory.used[0]):
        table.rows[row].samples = 0
        table.values[row, SOBER], table.values[row, HOPEFUL] = agent.graph.values[row]
    for position in range(agent.graph.cursor[0].expanded):
        row, (pairs, entry) = plan.order[position], pairs_at(plan, position)
        if row < table.directory.used[0]:
            table.rows[row].samples = samples_for(agent, row)
            for action, pair in enumerate(pairs):
                sum_onward(agent.graph, pair, entry)
                store(agent, row, action, pair)
                entry = pair.stop


@native
def make_plan(plan: Plan, sweeping: Sweeping) -> bool:
    """Update the agent's tables, and return whether the budget was enough.

    What is worth expanding depends on the values, and they on what has been expanded, so the two take turns.
    """
    graph, cursor, rounds = plan.agent.graph, plan.agent.graph.cursor[0], _ROUNDS
    for row in range(plan.agent.table.directory.used[0], graph.directory.used[0]):
        graph.values[row, SOBER], graph.values[row, HOPEFUL], _ = unseen_values(
            plan.agent, graph.directory.states[row], 0
        )
    while True:
        expand(plan, cursor.work + (sweeping.budget - cursor.work) / (2 * rounds), 1 - (rounds - 1) / (_ROUNDS + 1))
        rounds = rounds if plan.queue.size[0] and has_room(plan, 1.0) else 1
        settled = _solve(plan, sweeping, cursor.work + (sweeping.budget - cursor.work) / (2 * rounds - 1))
        rounds -= 1
        if not rounds:
            break
        reorder(plan)
    _publish(plan)
    return settled and not plan.queue.size[0]
