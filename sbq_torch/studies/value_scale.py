"""The scale of a task's values, measured by playing it at random, on which a search draws initial values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from sbq_torch.agents.baselines.random import RandomAgent
from sbq_torch.agents.hooks import ValueScale
from sbq_torch.tasks.description import is_continuing

from .run import Run

_STEPS = 2000


class _Probe(RandomAgent):
    def __init__(self, *spaces: Any, **settings: Any) -> None:
        super().__init__(*spaces, **settings)
        self.rewards: list[float] = []
        self.endings = 0

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        self.rewards.append(reward)
        self.endings += terminated


def _scale_of(run: Run, gamma: float) -> ValueScale:
    with dataclasses.replace(run, agent=_Probe, agent_settings={}, protocol={}, tuned=(), envs=1).training() as trainer:
        probe: Any = trainer.train(min(run.steps, _STEPS)).agent
    rewards = np.array(probe.rewards)
    horizon = 1 / max(1 - gamma, max(probe.endings, 1) / len(rewards))
    # No good start lies far below a random policy's value, or above that of the best reward for ever.
    low, high = (rewards.mean() - rewards.std()) * horizon, rewards.max() * horizon
    if is_continuing(trainer.env) and low < high:
        return ValueScale(low, high, continuing=True)
    return ValueScale(min(low, 0.0), max(high, 0.0), continuing=False) if low or high else ValueScale(-1.0, 1.0)


def value_scale(runs: Sequence[Run], gammas: Sequence[float]) -> ValueScale:
    """One that covers all the runs' tasks."""
    lows, highs, continuing = zip(*map(_scale_of, runs, gammas), strict=True)
    return ValueScale(float(min(lows)), float(max(highs)), all(continuing))
