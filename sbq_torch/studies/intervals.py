"""95% intervals over seeds that hold their level, or are withheld.

A few runs cannot show how skewed an agent's results are, and a plain bootstrap of them is far too narrow. So nothing
is claimed from fewer than `MIN_SEEDS`, and each method here errs on the wide side. The tests check them by simulation.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

MIN_SEEDS = 5
_TAIL = 0.025
_RESAMPLES = 2000
_MAX_WIDENING = 4.0
_ROUNDING = 1e-9


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN if it is withheld. Infinite steps mean "not within the budget"."""

    value: float
    low: float = np.nan
    high: float = np.nan


@functools.cache
def _student(freedom: float) -> float:
    return float(scipy.stats.t.isf(_TAIL, freedom))


@functools.cache
def _resampling_weights(runs: int) -> np.ndarray:
    return np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), _RESAMPLES) / runs


def mean_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the mean of each column of [runs, columns]: on each side, the wider of Student's and the bootstrap-t bound.

    The second follows skew. Where most runs nearly tie it grows without meaning, and the interval is withheld.
    """
    runs, mean = len(samples), samples.mean(axis=0)
    if runs < MIN_SEEDS:
        return np.full_like(mean, np.nan), np.full_like(mean, np.nan)
    centred, weights = samples - mean, _resampling_weights(runs)
    error = centred.std(axis=0, ddof=1) / np.sqrt(runs)
    shifts = weights @ centred
    variances = weights @ centred**2 - shifts**2
    variances[variances <= _ROUNDING * centred.var(axis=0)] = 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        above, below = np.quantile(shifts / np.sqrt(variances / (runs - 1)), [_TAIL, 1 - _TAIL], 0, method="nearest")
        low, high = (
            mean - np.maximum(below, _student(runs - 1)) * error,
            mean + np.maximum(-above, _student(runs - 1)) * error,
        )
    known = (np.maximum(below, -above) <= _MAX_WIDENING * _student(runs - 1)) & (error > _ROUNDING * np.abs(mean))
    return np.where(known, low, np.nan), np.where(known, high, np.nan)


def mean_estimate(per_run: np.ndarray) -> Estimate:
    return Estimate(float(per_run.mean()), *(float(bound[0]) for bound in mean_interval(per_run[:, None])))


def first_reaching(steps: np.ndarray, curves: np.ndarray, level: float) -> np.ndarray:
    """The first evaluation at which each curve (points along the last axis) has reached a level, or infinity."""
    reached = curves >= level - _ROUNDING * abs(level)
    return np.where(reached.any(axis=-1), steps[reached.argmax(axis=-1)], np.inf)


def steps_estimate(steps: np.ndarray, curves: np.ndarray, level: float) -> Estimate:
    """When the mean curve reaches a level. The interval covers two kinds of doubt.

    One is the height of the curve, so it spans the points where the band meets the level. The other is the slowest
    runs, on which a high level waits and which a sample may lack, so it also spans the error of a 90% quantile of
    the runs' own times, on a log scale.
    """
    runs, mean = len(curves), curves.mean(axis=0)
    value = float(first_reaching(steps, mean, level))
    if runs < MIN_SEEDS:
        return Estimate(value)
    margin = _student(runs - 1) * curves.std(axis=0, ddof=1) / np.sqrt(runs)
    low, high = (float(first_reaching(steps, mean + side * margin, level)) for side in (1, -1))
    own = first_reaching(steps, curves, level)
    if 0 < value < np.inf:
        logs, quantile = np.log(own.clip(steps[1], 2 * steps[-1])), scipy.stats.norm.ppf(0.9)
        factor = np.exp(_student(runs - 1) * logs.std(ddof=1) * np.sqrt((1 + quantile**2 / 2) / runs))
        tolerance = scipy.stats.nct.isf(_TAIL, runs - 1, quantile * np.sqrt(runs)) / np.sqrt(runs)
        latest = max(value * factor, np.exp(logs.mean() + tolerance * logs.std(ddof=1))) * (1 - _ROUNDING)
        low = min(low, steps[steps <= value / factor][-1])
        high = max(high, np.append(steps, np.inf)[np.searchsorted(steps, latest)])
    return Estimate(value, float(low), float(high))


def interquartile_mean(scores: Sequence[np.ndarray]) -> Estimate:
    """Of all runs, given each task's scores. Seeds are resampled within each task, as Agarwal et al. (2021) advise.

    The resamples give only a standard error, which is widened for the number of seeds as in Student's interval.
    """
    value, runs = float(scipy.stats.trim_mean(np.concatenate(scores), 0.25)), min(map(len, scores))
    if runs < MIN_SEEDS:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = scipy.stats.trim_mean(
        np.hstack([rng.choice(task, (_RESAMPLES, len(task))) for task in scores]), 0.25, 1
    )
    margin = _student(runs - 1) * resampled.std() * np.sqrt(runs / (runs - 1))
    return Estimate(value, value - margin, value + margin) if margin > _ROUNDING * abs(value) else Estimate(value)


def chance_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that one of our runs beats one of theirs on a random task. A tie counts half.

    Whatever the results' laws, its variance is at most that of a proportion among as many trials as there are pairs
    of runs (Birnbaum and Klose, 1957). So it gets Wilson's interval for such a proportion, from two seeds up.
    """
    pairs = [min(len(first), len(second)) for first, second in zip(ours, theirs, strict=True)]
    wins = [np.sign(np.round(np.subtract.outer(*task), 12)).mean() for task in zip(ours, theirs, strict=True)]
    value, trials = float(np.mean(wins) + 1) / 2, len(pairs) ** 2 / sum(1 / count for count in pairs)
    if min(pairs) < 2:
        return Estimate(value)
    ratio = scipy.stats.norm.isf(_TAIL) ** 2 / trials
    middle, margin = value + ratio / 2, np.sqrt(ratio * value * (1 - value) + ratio**2 / 4)
    return Estimate(value, float(middle - margin) / (1 + ratio), float(middle + margin) / (1 + ratio))
