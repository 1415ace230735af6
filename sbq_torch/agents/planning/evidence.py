"""From an agent's counts to a kernel, and to how far that is to be trusted."""

from typing import Any

import numpy as np

from sbq_torch.jit import Packed, native

from .counting import predict
from .fading import beta_of, reward_beta_of
from .kernel.fitting import ROUNDING, Evidence, Fit
from .kernel.trees import ACTION, STATE, Kernel
from .model import pools
from .state import State, links_of

FEWEST_LINKS = 5000
_RARE_ENDS = 100


def _pairs(agent: State, links: Any) -> np.ndarray:
    return links["row"] * agent.table.q.shape[1] + links["action"]


def _contexts(agent: State, rows: np.ndarray, actions: np.ndarray, next_rows: np.ndarray, ended: Any) -> np.ndarray:
    states = agent.table.directory.states
    contexts = np.zeros((len(rows), STATE + 2 * states.shape[1] + 1), np.int64)
    contexts[:, ACTION], contexts[:, -1] = actions, ended
    contexts[:, STATE:-1] = np.hstack([states[rows], states[next_rows]])
    return contexts


def _some_links(agent: State, most: int) -> Any:
    """Those of a random part of the states. A few ends are all kept, since they may be the only goals found."""
    links = links_of(agent)
    if len(links) <= most:
        return links
    ranks = np.random.default_rng(0).random(agent.table.directory.used[0])[links["row"]]
    ranks -= links["ended"] * (links["ended"].sum() <= _RARE_ENDS)
    return links[ranks <= np.partition(ranks, most)[most]]


def _masks(agent: State, most: int) -> tuple[np.ndarray, np.ndarray]:
    table, actions = agent.table, agent.table.q.shape[1]
    rows = np.flatnonzero(table.rows["has_mask"][: table.directory.used[0]])
    rows = rows[:: 1 + len(rows) * actions // most] if table.forbidden[rows].any() else rows[:0]
    listed = np.repeat(rows, actions)
    return _contexts(agent, listed, np.tile(np.arange(actions), len(rows)), listed, 0), ~table.forbidden[rows].ravel()


def fit_kernel(agent: State, sizes: list[int], most: int) -> tuple[Kernel, float]:
    """Return a kernel fitted to about this many links at most, and the work that it took."""
    schedule, beta = agent.schedule[0], agent.outlook[0].beta
    links, fit = _some_links(agent, most), Fit(sizes, agent.table.q.shape[1])
    evidence = Evidence(
        _contexts(agent, links["row"], links["action"], links["next_row"], links["ended"]),
        links["count"],
        links["count"] * (beta + 1) / (beta + agent.table.visits[links["row"], links["action"]]),
        _pairs(agent, links),
        np.column_stack([links["reward"], links["squares"]]),
    )
    kernel = fit.kernel(evidence, _masks(agent, max(most, 2 * FEWEST_LINKS)))
    work = fit.work + 10 * evidence.contexts.size
    schedule.fit_cost = work / max(len(links), FEWEST_LINKS)
    return kernel, work


@native
def _predict_links(agent: State, rewards: np.ndarray) -> None:
    for at in range(len(rewards)):
        link = agent.table.links[at + 1]
        link.chance, rewards[at], _ = predict(agent, link)


def weigh_kernel(agent: State) -> tuple[float, float]:
    """Set both betas and each pair's surplus. Return the chance that two tries of a pair agree, and the work."""
    outlook, links = agent.outlook[0], links_of(agent)
    counts, chances, expected = links["count"], links["chance"], np.zeros(len(links))
    tried, pairs = np.unique(_pairs(agent, links), return_inverse=True)
    _predict_links(Packed(agent), expected)
    errors = links["reward"] - expected
    agent.table.surplus.ravel()[tried] = np.bincount(pairs, counts * errors)
    errors[np.abs(errors) <= ROUNDING * np.ptp(links["reward"]) + 1e-12 * np.abs(expected)] = 0
    outlook.beta = beta = beta_of(pairs, counts, chances)
    outlook.reward_beta = reward_beta_of(pairs, counts, errors, links["squares"]) if pools(agent) else 0.0
    return (1 + beta * np.average(chances, weights=counts)) / (1 + beta), 300 * (len(links) + min(len(links), 4000))
