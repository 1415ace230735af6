"""The learning curves of one agent on one environment, and what they say, with bootstrap intervals over seeds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

TARGET = 0.9  # of the way from a random policy's return to the best
RESAMPLES = 2000
_MAX_POINTS = 2000  # of a band; finer curves are thinned for resampling only


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN for a single seed. Infinite steps mean "not within the budget"."""

    value: float
    low: float = np.nan
    high: float = np.nan


def resample(samples: Sequence[np.ndarray], statistic: Callable[..., Any], seed: int = 0) -> np.ndarray:
    """The statistic over seeded resamples of each sample's last axis, independently. Resamples come last."""
    with np.errstate(invalid="ignore"):
        result = scipy.stats.bootstrap(
            samples,
            statistic,
            n_resamples=RESAMPLES,
            batch=100,
            vectorized=True,
            axis=-1,
            method="percentile",
            rng=seed,
        )
    return result.bootstrap_distribution


def estimate(value: float, resampled: np.ndarray | None) -> Estimate:
    if resampled is None:
        return Estimate(float(value))
    return Estimate(float(value), *np.quantile(resampled, [0.025, 0.975], method="inverted_cdf").tolist())


def steps_to_target(steps: np.ndarray, normalised: np.ndarray) -> np.ndarray:
    """The first evaluation at which each curve (points along the last axis) has reached the target, or infinity."""
    reached = normalised >= TARGET
    return np.where(reached.any(axis=-1), steps[reached.argmax(axis=-1)], np.inf)


def mean_height(steps: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """The area under each curve, divided by the steps."""
    return np.trapezoid(curves, steps) / steps[-1] if steps[-1] else curves[..., 0]


class Curves:
    """Runs on the evaluation points of the shortest. `returns` and `normalised` have shape [runs, points]."""

    def __init__(self, runs: Sequence[Mapping[str, Sequence[float]]], seed: int = 0) -> None:
        self.steps, self._seed = np.array(min((run["step"] for run in runs), key=lambda steps: steps[-1])), seed

        def aligned(column: str) -> np.ndarray:
            return np.array([np.interp(self.steps, run["step"], run[column]) for run in runs])

        self.returns = aligned("mean_return")
        self.normalised = aligned("normalised_return") if all("normalised_return" in run for run in runs) else None

    @classmethod
    def from_histories(cls, histories: Sequence[Sequence[Mapping[str, float]]], seed: int = 0) -> "Curves":
        """From each run's `Trainer.history`."""
        return cls([{name: [row[name] for row in rows] for name in rows[0]} for rows in histories], seed)

    @property
    def scores(self) -> np.ndarray:
        """Normalised returns where there are any, and plain ones otherwise."""
        return self.returns if self.normalised is None else self.normalised

    def _resampled(self, per_run: np.ndarray) -> np.ndarray | None:
        """Means over resampled runs, with resamples first."""
        return resample([per_run.T], np.mean, self._seed).T if len(per_run) > 1 else None

    def _mean(self, per_run: np.ndarray) -> Estimate:
        return estimate(per_run.mean(), self._resampled(per_run))

    def final_return(self) -> Estimate:
        return self._mean(self.returns[:, -1])

    def area(self) -> Estimate:
        return self._mean(mean_height(self.steps, self.scores))

    @functools.cached_property
    def resampled_steps_to_target(self) -> np.ndarray | None:
        means = self._resampled(self.scores)
        return None if means is None else steps_to_target(self.steps, means)

    def steps_to_target(self) -> Estimate | None:
        """For the mean curve, so that runs that never get there count against it."""
        if self.normalised is None:
            return None
        return estimate(
            float(steps_to_target(self.steps, self.normalised.mean(axis=0))), self.resampled_steps_to_target
        )

    def band(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """(steps, low, high) of the mean return's 95% band."""
        thinned = slice(None, None, 1 + len(self.steps) // _MAX_POINTS)
        means = self._resampled(self.returns[:, thinned])
        if means is None:
            return None
        low, high = np.quantile(means, [0.025, 0.975], axis=0)
        return self.steps[thinned], low, high


def _across_tasks(samples: Sequence[np.ndarray], statistic: Callable[..., Any]) -> Estimate:
    """Seeds are resampled within each task, as Agarwal et al. (2021) advise."""
    enough = min(map(len, samples)) > 1
    return estimate(statistic(*samples, axis=-1), resample(samples, statistic) if enough else None)


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """Of all runs, given each task's scores."""
    return _across_tasks(
        scores, lambda *tasks, axis: scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis=axis)
    )


def chance_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that one of our runs beats one of theirs on a random task. A tie counts half."""

    def chance(*samples: np.ndarray, axis: int) -> np.ndarray:
        shares = []
        for first, second in zip(samples[: len(ours)], samples[len(ours) :], strict=True):
            count, others = first.shape[axis], second.shape[axis]
            ranks = scipy.stats.rankdata(np.concatenate([first, second], axis), axis=axis)[..., :count]
            shares.append((ranks.mean(axis) - (count + 1) / 2) / others)
        return np.mean(shares, axis=0)

    return _across_tasks([*ours, *theirs], chance)
