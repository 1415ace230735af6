"""What the learners that fit a function to the values share."""

import math
from typing import Any

import numpy as np

from sbq_torch.agents.q_measure.features.block import Block

from ..habits import Habits, luck
from ..neighbours import nearest, positions_of, reduced
from ..rows import Log, distinct

_LONGEST = 500


def horizon_of(agent: Any) -> int:
    """The backups over which an error fades."""
    return max(round(1 / max(1 - agent.gamma, 1 / _LONGEST)), 10)


class Onward:
    """The choices that a log's next states offer."""

    def __init__(self, log: Log, habits: Habits) -> None:
        cells, width = habits.cells.finder()(log.next_obs), habits.shares.shape[1]
        # [rows, choices, axes] in a Box, and otherwise one row of codes that serves for all.
        self.choices = habits.choices[cells] if len(habits.choices) else np.arange(width, dtype=float)[None, :, None]
        rarity = habits.rarity[cells]
        if log.next_masks.size:  # where no supported action is allowed, any allowed one must do
            rarity = np.where(log.next_masks, rarity, np.inf)
            rarity[log.next_masks & np.isinf(rarity).all(axis=1, keepdims=True)] = 0.0
            rarity -= rarity.min(axis=1, keepdims=True)
        self._barred = np.where(np.isinf(rarity), np.inf, 0.0)
        self._rarity = luck(width) * np.where(np.isinf(rarity), 0.0, rarity)

    def cautious(self, values: np.ndarray, noise: float) -> np.ndarray:
        return values - noise * self._rarity - self._barred


def as_block(agent: Any, log: Log, counts: bool = True) -> Block:
    """For QMeasure. With `counts`, the rows become its steps and their actions those that it has tried."""
    if counts:
        agent._arrays["step_count"][0] = log.size
        agent._arrays["actions_tried"][[] if agent.actions.continuous else log.actions] = True
    codes, unlinked = log.actions.reshape(log.size, -1).astype(float), np.zeros(log.size, np.int64)
    allowed = log.next_masks if log.next_masks.size else np.broadcast_to(True, (log.size, agent.actions.count))
    return Block(log.obs, codes, log.rewards, log.next_obs, log.terminated, allowed, unlinked > 0, unlinked)


def misfit(log: Log, habits: Habits, errors: np.ndarray) -> float:
    """The mean square of the part of the first rows' TD errors that their neighbours share. No data averages it out."""
    states, (of_row,) = distinct(log.obs[: len(errors)])
    pairs, rows = (of_row, habits.made[: len(errors)]), np.arange(len(errors))
    found = nearest(reduced(positions_of(states), np.zeros(len(states))), pairs, pairs, 2)
    others = np.where(found[:, 0] == rows, found[:, 1], found[:, 0])
    products = errors * errors[others] * (others != rows)
    return max(products.mean() - products.std() / math.sqrt(len(rows)), 0.0)
