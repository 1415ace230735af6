"""What the learners that fit a function to the values share."""

import math
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.caution import remoteness
from sbq_torch.agents.q_measure.features.block import Block
from sbq_torch.agents.q_measure.features.scale import note_rewards

from ..habits import Doubt, Habits
from ..neighbours import nearest, positions_of, reduced
from ..rows import Log, distinct

_LONGEST = 500
_PROBED = 16_384
_SKEW = 0.05  # the agreement in signs that skewed noise can give, with no misfit
_FAINTEST = 1e-3  # gain to go by, in the learner's unit: rounding and shrinking leave about as much


def horizon_of(agent: Any) -> int:
    """The backups over which an error fades."""
    return max(round(1 / max(1 - agent.gamma, 1 / _LONGEST)), 10)


class Onward:
    """The choices that a log's next states offer."""

    def __init__(self, log: Log, habits: Habits) -> None:
        self._habits, self._cells, self._masks = habits, habits.find(log.next_obs), log.next_masks
        self._remoteness = remoteness(torch.from_numpy(habits.whitening), torch.from_numpy(log.next_obs)).numpy()
        codes = np.arange(habits.shares.shape[1], dtype=float)[None, :, None]
        # [rows, choices, axes] in a Box, and otherwise one row of codes that serves for all.
        self.choices = habits.choices[self._cells] if len(habits.choices) else codes

    def penalties(self, doubt: Doubt) -> np.ndarray:
        found = self._habits.penalties(doubt, self._cells) * self._remoteness
        if self._masks.size:  # where no supported action is allowed, any allowed one must do
            found[~self._masks] = np.inf
            found[self._masks & np.isinf(found).all(axis=1, keepdims=True)] = 0.0
        return found - found.min(axis=1, keepdims=True)


def take_in(agent: Any, log: Log) -> Block:
    """Give QMeasure in feature space the log's steps, its actions as those tried, and the scale of its rewards."""
    agent._arrays["step_count"][0] = log.size
    agent._arrays["actions_tried"][[] if agent.actions.continuous else log.actions] = True
    rows = as_block(agent, log)
    note_rewards(agent, rows)
    return rows


def as_block(agent: Any, log: Log) -> Block:
    codes, unlinked = log.actions.reshape(log.size, -1).astype(float), np.zeros(log.size, np.int64)
    allowed = log.next_masks if log.next_masks.size else np.broadcast_to(True, (log.size, agent.actions.count))
    return Block(log.obs, codes, log.rewards, log.next_obs, log.terminated, allowed, unlinked > 0, unlinked)


class Probe:
    """How far fitted values may be off, judged by the TD errors of some `rows`."""

    def __init__(self, log: Log, habits: Habits) -> None:
        self.rows, self._all = log.take(slice(_PROBED)), log.size
        states, (of_row,) = distinct(self.rows.obs)
        pairs, every = (of_row, habits.made[:_PROBED]), np.arange(self.rows.size)
        found = nearest(reduced(positions_of(states), np.zeros(len(states))), pairs, pairs, 2)
        others = np.where(found[:, 0] == every, found[:, 1], found[:, 0])
        self._couples = np.array([every, others])[:, others != every]

    def doubt(self, errors: np.ndarray, regions: float) -> Doubt:
        """For a fit that tells apart this many regions of states.

        Noise averages out over a region's rows. The part of the errors that neighbours share is misfit, and does not.
        Signs measure that part, since a few rows may have nearly all of the errors.
        """
        agreements = np.sign(errors - np.median(errors))[self._couples].prod(axis=0)
        agreement = (agreements.sum() - 3 * math.sqrt(len(agreements))) / max(len(agreements), 1)
        shared = math.sin(math.pi / 2 * max(agreement - _SKEW, 0.0))
        size = math.sqrt(np.mean(errors**2))
        return Doubt(size * math.sqrt(max(regions, 1.0) / self._all), size * math.sqrt(shared) + _FAINTEST)
