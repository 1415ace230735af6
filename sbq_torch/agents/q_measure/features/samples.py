"""Where the measures lie: a sample of the pairs, and one of the next states.

They are drawn apart and hold no rewards, so no transition is kept. Each forgets as the measures do.
"""

from typing import Any, NamedTuple

import numpy as np

from .block import Block

SIZE = 2048
_TAILS = (0.005, 0.995)


class Samples(NamedTuple):
    obs: np.ndarray
    codes: np.ndarray
    next_obs: np.ndarray
    allowed: np.ndarray


def add_samples(agent: Any) -> None:
    for name in Samples._fields:
        column = agent._arrays[f"block_{name}"]
        agent.add_buffer(f"sample_{name}", np.zeros((SIZE, column.shape[1]), column.dtype))
    agent.add_buffer("sample_offers", np.zeros(2, np.int64))  # the rows that each has been offered


def samples_of(agent: Any) -> Samples:
    counts = agent._arrays["sample_offers"].repeat(2)
    return Samples._make(agent._arrays[f"sample_{name}"][:n] for name, n in zip(Samples._fields, counts, strict=True))


def offer(agent: Any, rows: Block, c: float) -> None:
    offers, every = agent._arrays["sample_offers"], np.arange(len(rows.rewards))
    for index, offered in enumerate([every, every[~rows.terminated]]):
        ranks = offers[index] + np.arange(len(offered))
        slots = np.where(ranks < SIZE, ranks, agent.rng.random(len(ranks)) * np.maximum(ranks / c, SIZE)).astype(int)
        for name in Samples._fields[2 * index : 2 * index + 2]:
            agent._arrays[f"sample_{name}"][slots[slots < SIZE]] = getattr(rows, name)[offered[slots < SIZE]]
        offers[index] += len(offered)


def centre_and_spread(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spread is a quarter of an axis's range, so that rare flags count. A few stray values do not."""
    low, high = np.quantile(states, _TAILS, axis=0, method="nearest")
    return low / 2 + high / 2, np.where(high > low, high / 4 - low / 4, np.ptp(states / 4, axis=0))
