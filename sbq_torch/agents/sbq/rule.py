"""Structural Broadcasting Q-learning (Jeong, Kim and Park), Algorithm 1.

    beta(s, a) = beta0 / (1 + N(s, a))^p          Q(s, a) = QG(s, a) + beta(s, a) QK(s, a)

    N(s, a)  += 1
    delta     = r + gamma max Q(s', .) - Q(s, a)
    QG(s, a) += alpha delta
    QK(x, a) += alphaK exp(-lambda d(s, x)) delta      for each x within R of s

QG is `q`, QK `kernel_q`, N `visits`, alphaK `kernel_alpha`, lambda `kernel_decay`, p `beta_power`, R `radius`.
Only states seen have rows. Each keeps the total that it has `sent`, from which any other state's QK follows exactly.
On a noisy task, by default, `tiles.py` adds a wider kernel to QK, and a term to Q that all of a state's actions share.
"""

from typing import NamedTuple

import numpy as np

from sbq_torch.agents.level import centred, learn_level
from sbq_torch.agents.tabular.greedy import add_to_average
from sbq_torch.agents.tabular.table import Table, count_visit, finish_update
from sbq_torch.exploration import Policy, best_allowed
from sbq_torch.jit import inline, outline, prefetch, unsigned
from sbq_torch.schedules import Schedule, value_at
from sbq_torch.spaces.index import find, insert

from .neighbours import Graph, link, neighbours, search, total_weight
from .tiles import Tiles, add_tiles, teach_tiles

_ONE, _TWO, _THREE, _FOUR = map(unsigned, range(1, 5))


class Kernel(NamedTuple):
    q: np.ndarray
    beta: np.ndarray
    sent: np.ndarray
    share: np.ndarray  # per state: 1 / the neighbourhood's total weight, or 1 for raw weights
    weights: np.ndarray  # by rank of distance
    alpha: Schedule
    beta0: float
    beta_power: float
    normalize: bool


class State(NamedTuple):
    policy: Policy
    table: Table
    kernel: Kernel
    graph: Graph
    tiles: Tiles


@inline
def combined(table: Table, kernel: Kernel, row: int, action: int) -> float:
    return table.q[row, action] + kernel.beta[row, action] * kernel.q[row, action]


@inline
def combine(agent: State, row: int, out: np.ndarray) -> float:
    """Write a row's Q, and return the part of it that all actions share."""
    for action in range(len(out)):
        out[action] = combined(agent.table, agent.kernel, row, action)
    return add_tiles(agent.tiles, agent.table.directory.states[row], out) if len(agent.tiles.rows) else 0.0


@outline
def gather(kernel: Kernel, graph: Graph, found: int, out: np.ndarray) -> None:
    """Write the QK of a state that has no row: all that the neighbours just found have sent."""
    for action in range(len(out)):
        out[action] = 0.0
    for entry in range(found):
        sender, weight = graph.rows[entry], kernel.weights[graph.ranks[entry]]
        for action in range(len(out)):
            out[action] += weight * kernel.sent[sender, action]


@inline
def appraise(agent: State, obs: np.ndarray, out: np.ndarray) -> tuple[int, float]:
    table, kernel, graph = agent.table, agent.kernel, agent.graph
    row = find(table.directory, obs)
    if row >= 0:
        return row, table.initial_value + combine(agent, row, out)
    gather(kernel, graph, search(graph, table.directory, table.directory.digits), out)
    for action in range(len(out)):
        out[action] = table.initial_value + kernel.beta0 * out[action]
    return row, add_tiles(agent.tiles, table.directory.digits, out) if len(agent.tiles.rows) else table.initial_value


@inline
def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    appraise(agent, obs, out)


@outline
def add_state(table: Table, kernel: Kernel, graph: Graph, missing: int) -> int:
    found = search(graph, table.directory, table.directory.digits)
    row = insert(table.directory, missing)
    gather(kernel, graph, found, kernel.q[row])
    kernel.share[row, 0] = 1.0 / max(total_weight(graph, kernel.weights), 1.0) if kernel.normalize else 1.0
    link(graph, row, found)
    return row


@inline
def locate(agent: State, obs: np.ndarray) -> int:
    row = find(agent.table.directory, obs)
    return row if row >= 0 else add_state(agent.table, agent.kernel, agent.graph, row)


@inline
def broadcast(kernel: Kernel, graph: Graph, entry: int, stop: int, action: int, amount: float) -> None:
    """QK(x, a) += amount k(s, x), for a range of the neighbour pool."""
    q, rows, ranks, weights = kernel.q, graph.rows, graph.ranks, kernel.weights
    while entry + _FOUR <= stop:  # four reads before any write, since a read must wait to see if a write hits it
        a, b, c, d = rows[entry], rows[entry + _ONE], rows[entry + _TWO], rows[entry + _THREE]
        q[a, action], q[b, action], q[c, action], q[d, action] = (
            q[a, action] + amount * weights[ranks[entry]],
            q[b, action] + amount * weights[ranks[entry + _ONE]],
            q[c, action] + amount * weights[ranks[entry + _TWO]],
            q[d, action] + amount * weights[ranks[entry + _THREE]],
        )
        entry += _FOUR
    for rest in range(entry, stop):
        q[rows[rest], action] += amount * weights[ranks[rest]]


@outline
def _learn_on_noise(agent: State, row: int, action: int, target: float, terminated: bool) -> tuple[float, float]:
    """Move the level, the tiles and the state's averages. Return the TD error, and how much of it QK should hear."""
    table, values = agent.table, agent.policy.values
    combine(agent, row, values)
    error = learn_level(table.level, table.gamma, target - values[action], terminated)
    add_to_average(table, row, values)
    return error, teach_tiles(agent.tiles, action, error) if len(agent.tiles.rows) else error


@inline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    policy, table, kernel, graph = agent.policy, agent.table, agent.kernel, agent.graph
    row, steps = locate(agent, obs), policy.steps[0]
    alpha = count_visit(agent, row, action)
    visits = table.visits[row, action]
    kernel.beta[row, action] = kernel.beta0 / (1.0 + visits) ** kernel.beta_power

    future = 0.0
    if not terminated:
        next_row = locate(agent, next_obs)
        prefetch(table.visits[next_row])
        prefetch(kernel.sent[next_row])
        prefetch(graph.lists[next_row])
        combine(agent, next_row, policy.values)
        future = best_allowed(policy, policy.values)
    target = centred(table.level, table.gamma, reward, terminated) + table.gamma * future
    if table.noisy:
        error, heard = _learn_on_noise(agent, row, action, target, terminated)
    else:
        error = heard = target - combined(table, kernel, row, action)
    table.q[row, action] += alpha * error

    amount = value_at(kernel.alpha, steps, visits) * kernel.share[row, 0] * heard
    if amount != 0.0:
        kernel.sent[row, action] += amount
        start, stop = neighbours(graph, table.directory, row)
        broadcast(kernel, graph, unsigned(start), unsigned(stop), unsigned(action), amount)
    return finish_update(agent, obs, action, reward, next_obs, terminated, error)
