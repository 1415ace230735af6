"""Structural Broadcasting Q-learning (Jeong, Kim and Park), Algorithm 1.

    beta(s, a) = beta0 / (1 + N(s, a))^p          Q(s, a) = QG(s, a) + beta(s, a) QK(s, a)

    N(s, a)  += 1
    delta     = r + gamma max Q(s', .) - Q(s, a)
    QG(s, a) += alpha delta
    QK(x, a) += alphaK exp(-lambda d(s, x)) delta      for each x within R of s

QG is `q`, QK `kernel_q`, N `visits`, alphaK `kernel_alpha`, lambda `kernel_decay`, p `beta_power`, R `radius`.
Only states seen have rows. Each keeps the total that it has `sent`, from which any other state's QK follows exactly.
"""

import functools
import warnings
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from ..errors import NoStructureWarning, flag, number
from ..exploration import Policy, acting_on, largest
from ..intrinsics import prefetch
from ..jit import inline, outline, unsigned
from ..metrics import MetricLike, as_metric, build_geometry, lacks_structure
from ..neighbours import Graph, build_graph, link, neighbours, search, total_weight
from ..schedules import Schedule, as_schedule, value_at
from ..settings import Setting
from ..state_index import find, insert
from .compiled import Rules
from .tabular import Table, TabularAgent, count_visit, finish_update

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


@inline
def combined(table: Table, kernel: Kernel, row: int, action: int) -> float:
    return table.q[row, action] + kernel.beta[row, action] * kernel.q[row, action]


@inline
def combine(table: Table, kernel: Kernel, row: int, out: np.ndarray) -> None:
    for action in range(len(out)):
        out[action] = combined(table, kernel, row, action)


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
def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    table, kernel, graph = agent.table, agent.kernel, agent.graph
    row = find(table.directory, obs)
    if row >= 0:
        combine(table, kernel, row, out)
    else:
        gather(kernel, graph, search(graph, table.directory, table.directory.digits), out)
        for action in range(len(out)):
            out[action] = table.initial_value + kernel.beta0 * out[action]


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


@inline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    policy, table, kernel, graph = agent.policy, agent.table, agent.kernel, agent.graph
    row, steps = locate(agent, obs), policy.steps[0]
    alpha = count_visit(table, steps, row, action)
    visits = table.visits[row, action]
    kernel.beta[row, action] = kernel.beta0 / (1.0 + visits) ** kernel.beta_power

    future = 0.0
    if not terminated:
        next_row = locate(agent, next_obs)
        prefetch(table.visits[next_row])
        prefetch(kernel.sent[next_row])
        prefetch(graph.lists[next_row])
        combine(table, kernel, next_row, policy.values)
        future = largest(policy.values, len(policy.values))
    error = reward + table.gamma * future - combined(table, kernel, row, action)
    table.q[row, action] += alpha * error

    amount = value_at(kernel.alpha, steps, visits) * kernel.share[row, 0] * error
    if amount != 0.0:
        kernel.sent[row, action] += amount
        start, stop = neighbours(graph, table.directory, row)
        broadcast(kernel, graph, unsigned(start), unsigned(stop), unsigned(action), amount)
    return finish_update(table, reward, error)


class SBQ(TabularAgent):
    """Q-learning that also broadcasts each TD error to nearby states, with a weight that fades as they are visited.

    kernel_alpha: the step size of the broadcast; a number or a schedule.
    kernel_decay, radius: weights are exp(-kernel_decay d) up to the distance `radius`.
    beta0, beta_power: the broadcast counts beta0 / (1 + visits) ** beta_power towards a value.
    normalize: divide the weights by their sum over the neighbourhood. False is the paper's rule, and can diverge.
    metric: "auto", "hamming", "manhattan", "euclidean", a `Metric`, or a function of two observations.
    """

    rules = Rules(acting_on(q_values), update, q_values)
    locate = staticmethod(locate)
    divergence_advice = "lower kernel_alpha or beta0, or use normalize=True"
    kernel_alpha = Setting(as_schedule, per_pair=True)
    kernel_decay = Setting(number, 0, fixed=True)
    beta0 = Setting(number, 0, fixed=True)
    beta_power = Setting(number, 0, fixed=True)
    normalize = Setting(flag, fixed=True)
    radius = Setting(number, 0, fixed=True)
    metric = Setting(as_metric, fixed=True)
    kernel_q: torch.Tensor
    beta: torch.Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        kernel_alpha: float | str | Schedule = 0.1,
        kernel_decay: float = 1.0,
        radius: float = 2.0,
        beta0: float = 1.0,
        beta_power: float = 1.0,
        normalize: bool = True,
        metric: MetricLike = "auto",
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.kernel_alpha, self.kernel_decay, self.normalize = kernel_alpha, kernel_decay, normalize
        self.beta0, self.beta_power, self.metric, self.radius = beta0, beta_power, metric, radius
        self.geometry = build_geometry(self.metric, self.factors, self.radius)
        if lacks_structure(self.metric, self.factors):
            warnings.warn(
                f"{observation_space} has no known structure, so SBQ broadcasts nowhere; describe the state by its "
                "factors (MultiDiscrete), as sbq_envs.make does for toy-text tasks",
                NoStructureWarning,
                stacklevel=1,  # one place, so Python shows it once
            )
        shaping = [self.beta0, self.beta_power, self.kernel_decay, self.normalize, zlib.crc32(self.geometry.costs.data)]
        self.add_buffer("layout", np.concatenate([self.get_buffer("layout"), shaping, self.geometry.distances]))
        self.add_table("kernel_q")
        self.add_table("beta", self.beta0)
        self.add_table("sent")
        self.add_table("share", columns=1)

    @functools.cached_property
    def graph(self) -> Graph:
        return build_graph(self.geometry, self.index)

    def forget_views(self, buffers_changed: bool = True) -> None:
        super().forget_views(buffers_changed)
        if buffers_changed:
            vars(self).pop("graph", None)

    def compiled_state(self) -> State:
        views, weights = self.tables, np.exp(-self.kernel_decay * self.geometry.distances)
        settings = (self.kernel_alpha, self.beta0, self.beta_power, self.normalize)
        kernel = Kernel(views.kernel_q, views.beta, views.sent, views.share, weights, *settings)
        return State(self.policy, self.table(), kernel, self.graph)

    def value_parts(self, obs: Any) -> dict[str, torch.Tensor]:
        total, learned = self(obs), self.lookup("q", obs).to(self.output)
        return {"Q": total, "QG": learned, "beta QK": total - learned}

    def diagnostics(self) -> dict[str, float]:
        beta, kernel_q = self.tables.beta[: len(self.seen)], self.tables.kernel_q[: len(self.seen)]
        return super().diagnostics() | {
            "train/mean_beta": float(beta.mean()) if beta.size else self.beta0,
            "train/max_beta_qk": float(np.abs(beta * kernel_q).max(initial=0)),
        }

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        return super().search_space(trial) | {
            "kernel_alpha": trial.suggest_float("kernel_alpha", 0.01, 10, log=True),
            "kernel_decay": trial.suggest_float("kernel_decay", 0.1, 3, log=True),
            "radius": trial.suggest_int("radius", 1, 3),
            "beta_power": trial.suggest_float("beta_power", 0.3, 3, log=True),
        }
