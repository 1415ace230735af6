"""The planning agents: count the whole log at once, and plan on it, with a fear of each value's noise."""

import numpy as np

from sbq_torch.agents.caution import Caution, Cells
from sbq_torch.agents.planning.agent import PrioritizedSweeping
from sbq_torch.agents.planning.evidence import fit_kernel, weigh_kernel
from sbq_torch.agents.planning.kernel.cells import groups
from sbq_torch.agents.planning.model import pools
from sbq_torch.agents.planning.outlook import set_outlook
from sbq_torch.agents.planning.planner import solve
from sbq_torch.agents.planning.state import SOBER, State, links_of

from ..habits import Habits, habits_of, luck, require_room, tally, tree_for
from ..rows import Log, distinct
from .rows import start_tables

_KERNEL_LINKS = 50_000
_WORK, _WORK_PER_PAIR = 2e8, 2e4  # for a plan with a kernel, in backups
_MOST_WORK = 4e8
_ROUGH, _FINE = np.array([1.0, 1e9]), np.array([1e-4, 1e9])  # the precision of each view; hope plays no part
_PRIOR_ROWS = 4  # that the noise of all pairs counts for, in the noise of one


def learn(agent: PrioritizedSweeping, log: Log) -> Caution:
    factors = agent._binning.factors(log.obs[:100_000])
    states, (rows, next_rows) = distinct(factors.digits(log.obs), factors.digits(log.next_obs))
    require_room(len(states), agent.actions.count)
    habits = habits_of(log, agent.actions, factors, by_state=True)
    start_tables(agent, factors, states, log.size)
    _count(agent, log, rows, next_rows)

    state, seen = agent._bound().value, len(states)
    forbidden, cells = state.table.forbidden[:seen].copy(), habits.cells.finder()(factors.observations(states))
    usable = habits.supported[cells] & ~forbidden
    usable |= ~forbidden & ~usable.any(axis=1, keepdims=True)
    usable = np.vstack([usable, habits.supported.any(axis=0)])
    if agent._pools():
        state = state._replace(kernel=fit_kernel(state, factors.sizes, _KERNEL_LINKS)[0])
    agreement, fears = weigh_kernel(state)[0], np.zeros(usable.shape)
    budget = min(_WORK + _WORK_PER_PAIR * usable.sum(), _MOST_WORK) if pools(state) else 1e18
    for precision in (_ROUGH, _FINE):  # the noise in the values depends on the values
        set_outlook(state, agent.optimism, agreement)
        planned = solve(state._replace(fears=np.where(usable, fears, np.inf)), factors, budget, precision)[0]
        state.schedule[0].plans += 1
        fears = luck(agent.actions.count) * _noise(state, seen)
    state.table.forbidden[:seen] = forbidden
    caution = _caution(state, habits, cells, usable[:-1], is_noisy=bool(fears.any()))
    agent._keep(planned)
    return caution


def _chain(keys: np.ndarray, numbers: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Thread the links of each key into a list. Write each list's head, and return each link's successor."""
    order, successors = np.argsort(keys, kind="stable"), np.zeros(len(keys), np.int64)
    is_last = np.diff(keys[order], append=-1) != 0
    successors[order[1:]] = np.where(is_last[:-1], 0, numbers[order[:-1]])
    heads[keys[order[is_last]]] = numbers[order[is_last]]
    return successors


def _count(agent: PrioritizedSweeping, log: Log, rows: np.ndarray, next_rows: np.ndarray) -> None:
    """Leave the tables as `counting.count` would, for all rows at once."""
    room, width = agent.tables.q.shape
    firsts, of_row = groups(((rows * width + log.actions) * room + next_rows) * 2 + log.terminated)
    agent._resize("links", len(firsts) + 3)
    agent._arrays["link_count"][0] = len(firsts)
    state = agent._bound().value
    table, links, onward = state.table, links_of(state), ~log.terminated
    links["row"], links["action"], links["next_row"] = rows[firsts], log.actions[firsts], next_rows[firsts]
    links["ended"], links["count"] = log.terminated[firsts], np.bincount(of_row)
    excess = log.rewards - log.rewards[firsts][of_row]  # so that equal rewards show no rounding as noise
    means = np.bincount(of_row, excess) / links["count"]
    links["reward"], links["squares"] = log.rewards[firsts] + means, np.bincount(of_row, (excess - means[of_row]) ** 2)
    numbers, leads = 1 + np.arange(len(links)), links["ended"] == 0
    links["same_pair"] = _chain(links["row"] * width + links["action"], numbers, table.first_link.ravel())
    links["same_next"][leads] = _chain(links["next_row"][leads], numbers[leads], table.rows["first_in"])

    table.visits[:] = tally(rows, log.actions, (room, width))
    table.ever_tried[:] = table.visits.any(axis=0)
    table.rows["arrivals"] = np.bincount(next_rows[onward], minlength=room)
    table.rows["has_mask"] = table.rows["arrivals"] > 0
    # Which rows are first in their episodes can depend on the log's order. What flows in and out of a state cannot.
    table.rows["starts"] = (table.visits.sum(axis=1) - table.rows["arrivals"]).clip(0)
    table.rows["starts"][0] += not table.rows["starts"].any()
    if log.next_masks.size:
        table.forbidden[next_rows[onward]] = ~log.next_masks[onward]
        table.forbidden[table.visits > 0] = False


def _noise(state: State, seen: int) -> np.ndarray:
    """By pair, the standard deviation of one row's reward plus the value of its next state."""
    table, links, shape = state.table, links_of(state), (seen + 1, state.table.q.shape[1])
    pairs, visits = (links["row"], links["action"]), np.pad(table.visits[:seen], ((0, 1), (0, 0)))
    targets = links["reward"] + state.gamma * (1 - links["ended"]) * table.values[links["next_row"], SOBER]
    means = tally(*pairs, shape, links["count"] * targets) / visits.clip(1)
    squares = tally(*pairs, shape, links["squares"] + links["count"] * (targets - means[pairs]) ** 2)
    repeats = (visits - 1).clip(0)
    typical = (squares / visits.clip(1)).sum() / max((repeats / visits.clip(1)).sum(), 0.5)  # each pair counts alike
    if typical <= (1e-12 * np.abs(targets).max()) ** 2:
        return np.zeros(shape)
    return np.sqrt((squares + _PRIOR_ROWS * typical) / (repeats + _PRIOR_ROWS))


def _ranked_below(values: np.ndarray, kept: np.ndarray, shares: np.ndarray, gap: float) -> np.ndarray:
    """Put the actions that are not kept below those that are, with the more usual ones first."""
    lowest = np.where(kept, values, np.inf).min(axis=1, keepdims=True)
    return np.where(kept, values, lowest - gap * (2 - shares))


def _caution(state: State, habits: Habits, cells: np.ndarray, usable: np.ndarray, is_noisy: bool) -> Caution:
    """The states that the log acts in, and that were planned, keep their values. A tree extends their choices."""
    table, factors = state.table, habits.cells.factors
    rows = np.flatnonzero((table.rows["samples"] > 0) & table.visits.any(axis=1))
    q, visits, shares, usable = table.q[rows], table.visits[rows], habits.shares[cells[rows]], usable[rows]
    every, usual = np.arange(len(rows)), np.where(usable, shares, -1).argmax(axis=1)
    kept = usable if pools(state) else visits > 0
    gap = max(np.ptp(links_of(state)["reward"]), 1e-4 * np.abs(q[kept]).max()) or 1.0
    if is_noisy and not pools(state):  # one row says nothing for an unusual action, and the usual one may have had none
        q[every, usual] = np.where(kept[every, usual], q[every, usual], (q * visits).sum(axis=1) / visits.sum(axis=1))
        kept = visits > 1
        kept[every, usual] = True
    overall = visits.sum(axis=0) / visits.sum()
    q = table.q[rows] = _ranked_below(q, kept, 0.99 * shares + 0.01 * overall, gap)

    states, chosen, counts = table.directory.states[rows], q.argmax(axis=1), visits.sum(axis=1)
    tree = Cells(factors, states[:0], tree_for(states, chosen, counts, q.shape[1]))
    leaves, shape = tree.finder()(factors.observations(states)), (len(tree.nodes), q.shape[1])
    votes, totals = tally(leaves, chosen, shape, counts), np.bincount(leaves, counts, shape[0]).clip(1)[:, None]
    liking = 0.99 * votes / totals + 0.01 * overall
    level = np.bincount(leaves, counts * q.max(axis=1), shape[0])[:, None] / totals
    elsewhere = level + gap * (liking - liking.max(axis=1, keepdims=True))
    return Caution(tree._replace(states=states), np.vstack([q, elsewhere]), habits.choices, visits, stands_alone=True)
