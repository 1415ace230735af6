"""What is done between steps, once enough work has been saved up: refit the model, and plan on the whole of it."""

from typing import Any

import numpy as np

from sbq_torch.agents import health
from sbq_torch.jit import Packed, native
from sbq_torch.spaces.index import build_index, rows_for_digits

from .fading import beta_of, reward_beta_of
from .kernel.fitting import KNOBS, Evidence, Fit
from .kernel.outcomes import MOST_SAMPLES
from .kernel.trees import ACTION, STATE, Kernel
from .rule import predict
from .state import CURSOR, HOPEFUL, PAIR, SOBER, Graph, Queue, State
from .sweeps import Plan, make_plan

_MOST_ENTRIES = 2**24  # of a graph, which then takes under 1 GB
_LONGEST_HORIZON = 1e6


def _links(agent: State) -> Any:
    return agent.table.links[1 : agent.ledger[0].links + 1]


def _pairs(agent: State, links: Any) -> np.ndarray:
    return links["row"] * agent.table.q.shape[1] + links["action"]


def _contexts(agent: State, rows: np.ndarray, actions: np.ndarray, next_rows: np.ndarray, ended: Any) -> np.ndarray:
    states = agent.table.directory.states
    contexts = np.zeros((len(rows), STATE + 2 * states.shape[1] + 1), np.int64)
    contexts[:, ACTION], contexts[:, -1] = actions, ended
    contexts[:, STATE:-1] = np.hstack([states[rows], states[next_rows]])
    return contexts


def fit_kernel(agent: State, sizes: list[int], budget: float) -> tuple[Kernel, float]:
    """Return the kernel, and the work that it took. Pairs are left out if the budget would not cover them all."""
    table, ledger, links = agent.table, agent.ledger[0], _links(agent)
    most = max(int(budget / max(ledger.fit_cost, 1)), 1000)
    if len(links) > most:
        links = links[np.sort(np.argsort(np.random.default_rng(0).random(len(table.q))[links["row"]] - links["ended"], kind="stable")[:most])]
    contexts = _contexts(agent, links["row"], links["action"], links["next_row"], links["ended"])
    visits = table.visits[links["row"], links["action"]]
    support = links["count"] * (ledger.beta + 1) / (ledger.beta + visits)
    evidence = Evidence(contexts, links["count"], support, _pairs(agent, links), np.column_stack([links["reward"], links["squares"]]))

    rows, actions = np.flatnonzero(table.rows["has_mask"][: table.directory.used[0]]), table.q.shape[1]
    rows = rows[: 1 + most // actions] if table.forbidden[rows].any() else rows[:0]
    listed = np.repeat(rows, actions)
    masks = _contexts(agent, listed, np.tile(np.arange(actions), len(rows)), listed, 0), ~table.forbidden[rows].ravel()

    fit = Fit(sizes)
    kernel = fit.kernel(evidence, masks)
    work = fit.work + 10 * contexts.size
    ledger.fit_cost = work / max(len(links), 1000)
    return kernel, work


@native
def _predict_links(agent: State, chances: np.ndarray, rewards: np.ndarray) -> None:
    for at in range(len(chances)):
        chances[at], rewards[at], _, _ = predict(agent, agent.table.links[at + 1])


def weigh_kernel(agent: State) -> float:
    """Set both betas and each pair's surplus, and return the work."""
    ledger, links = agent.ledger[0], _links(agent)
    pairs, counts, (chances, expected) = _pairs(agent, links), links["count"], np.zeros((2, len(links)))
    _predict_links(Packed(agent), chances, expected)
    errors = links["reward"] - expected
    agent.table.surplus.ravel()[: pairs.max() + 1] = np.bincount(pairs, counts * errors)
    errors[np.abs(errors) <= 1e-6 * np.ptp(links["reward"]) + 1e-12 * np.abs(expected)] = 0
    ledger.beta = beta_of(pairs, counts, chances)
    ledger.agreement = (1 + ledger.beta * np.average(chances, weights=counts)) / (1 + ledger.beta)
    ledger.reward_beta = reward_beta_of(pairs, counts, errors, links["squares"]) if len(agent.kernel.nodes) else 0.0
    return 100_000 + 100 * len(links) + 300 * min(len(links), 4000) + 10 * pairs.max()


def bound_values(agent: State, optimism: float) -> float:
    """Set what each view takes the unknown to be worth, from the rewards seen. Return the scale of the values."""
    table, ledger, links = agent.table, agent.ledger[0], _links(agent)
    horizon, ended = 1 / max(1 - agent.gamma, 1 / _LONGEST_HORIZON), links["ended"] > 0
    rewards, onward = links["reward"], links[~ended]
    spread = np.sqrt(links["squares"] / links["count"])
    ledger.lowest_reward, ledger.highest_reward = (rewards - 3 * spread).min(), (rewards + 3 * spread).max()
    returns = np.where(ended, rewards, rewards * horizon)  # of ending so, or of going on like this for ever
    typical = horizon * np.quantile(onward["reward"], 0.5, weights=onward["count"], method="inverted_cdf") if len(onward) else np.inf
    scale = max(returns.max() - typical, np.ptp(rewards) * horizon**0.5) or abs(returns[0]) or 1.0
    seeking = ledger.seeking = ended.any() or ledger.agreement > 0.75 or 2 * np.count_nonzero(rewards == np.median(rewards)) > len(rewards)
    scale = (np.ptp(returns) or scale) if seeking else scale
    known = table.values[links["row"], SOBER].min() if ledger.plan_number and not ended.any() else np.inf
    floor = max(min(typical, known, returns[ended].min(initial=np.inf)), returns.min())
    ledger.unknown[SOBER], ledger.unknown[HOPEFUL] = floor - 1e-3 * scale, returns.max() + (optimism - 1) * scale * (KNOBS[30] if seeking else 1)
    ledger.noise = (not seeking) * KNOBS[27] * health.mean_error(table.health, agent.policy.steps[0])
    ledger.good = floor + KNOBS[32] * (returns.max() - floor) if ended.any() and returns.max() > floor + 1e-3 * scale else np.inf
    return scale


def _likely_starts(agent: State) -> np.ndarray:
    """Mixtures of the factors of the states that episodes have begun in."""
    starts = agent.table.directory.states[np.flatnonzero(agent.table.rows["starts"])]
    chosen = np.random.default_rng(agent.ledger[0].plan_number).integers(len(starts), size=(min(len(starts) ** 2, 500), starts.shape[1]))
    return np.take_along_axis(starts, chosen, axis=0)


def plan(agent: State, factors: Any, budget: float, scale: float) -> tuple[np.ndarray, np.ndarray, float, bool]:
    """Update the tables. Return the states imagined, their values, the work, and whether the budget was enough."""
    table, links, pools = agent.table, _links(agent), len(agent.kernel.nodes) > 0
    seen, actions, width = table.directory.used[0], table.q.shape[1], len(factors.sizes)
    entries = int(min(budget / 30, _MOST_ENTRIES)) if pools else 0
    spare = 2 * MOST_SAMPLES * actions * pools
    likely = _likely_starts(agent) if pools and KNOBS[33] else table.directory.states[:0]
    rows = seen + len(likely) + min(min(entries, _MOST_ENTRIES // (width + 8)) + spare, factors.states)
    states, values = np.zeros((rows, width), np.int64), np.zeros((rows, 2))
    states[:seen], values[:seen] = table.directory.states[:seen], table.values[:seen]
    index = build_index(factors, states, np.array([seen]), seen + len(likely) + factors.states)
    added = rows_for_digits(Packed(index), likely)
    expandable = min(rows, max(entries // 8 // actions, seen) + len(likely))
    size = entries + spare + 2 * len(links)
    graph = Graph(True, index, values, np.zeros(expandable * actions, PAIR), np.zeros(size, np.int32), np.zeros(size), np.zeros(1, CURSOR))

    priorities = np.zeros(rows)
    priorities[:seen] = np.maximum(table.rows["arrivals"][:seen], table.visits[:seen].sum(axis=1))
    priorities[:seen] -= KNOBS[26] * (priorities[:seen] > 0)
    priorities[added] += KNOBS[33] / max(len(added), 1)
    known = index.used[0]
    heap, places, queued = np.zeros(rows, np.int64), np.zeros(rows, np.int64), np.count_nonzero(priorities[:known])
    heap[:known] = np.argsort(-priorities[:known], kind="stable")
    places[heap[:queued]] = 1 + np.arange(queued)
    starts = np.flatnonzero(table.rows["starts"][:seen])
    counts = table.rows["starts"][starts]
    new_start = KNOBS[19] * (np.count_nonzero(counts == 1) + 1) / (counts.sum() + 1)
    leak = max(1 - agent.gamma, 1 / _LONGEST_HORIZON)
    job = Plan(
        agent._replace(graph=graph),
        Queue(heap, places, priorities, np.array([queued])),
        np.zeros(expandable, np.int64),
        np.zeros(rows, bool),
        np.zeros((rows, 2)),
        np.zeros((2, rows)),
        priorities[:known].copy(),
        budget=budget,
        rounds=int(KNOBS[28]),
        continuing=not links["ended"].any() and agent.ledger[0].beta > 1e-3,
        precision=leak * KNOBS[6:8],
        least_spread=1e-3 * scale,
        starts=starts,
        start_chances=(1 - new_start) * counts / counts.sum(),
        new_start=new_start,
        most_restart=KNOBS[34] * max(agent.ledger[0].unknown[HOPEFUL] - agent.ledger[0].unknown[SOBER] - scale, 0.0),
    )
    enough, sweeps = make_plan(Packed(job), np.zeros((2, 5)))
    global LAST
    LAST = dict(sweeps=sweeps, expanded=int(graph.cursor[0].expanded), rows=int(index.used[0]), seen=int(seen), entries=int(graph.cursor[0].entries), enough=enough, rms=KNOBS[31].round(2))
    imagined = seen + np.flatnonzero(job.expanded[seen : index.used[0]])
    return states[imagined], values[imagined], 200_000 + graph.cursor[0].work + 30 * index.used[0], enough
