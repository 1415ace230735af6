"""The learned policy's return beside the logged one's, with intervals that allow for all that the log leaves open."""

import math
from typing import NamedTuple

import numpy as np
import scipy.stats

from .estimate import Estimate, HeldOut, Pairs
from .habits import Habits
from .neighbours import coverage
from .result import Interval, LogResult
from .rows import Log

FEWEST_ROWS = 20  # with the policy's choice, for anything to be said


class Trial(NamedTuple):
    policy: Pairs
    matching: np.ndarray  # the held-out rows that made its choice
    contested: np.ndarray  # by state: whether the noise of its own rows may decide the choice


def compare(log: Log, gamma: float, held: HeldOut, habits: Habits, trial: Trial) -> LogResult:
    if len(trial.matching) < FEWEST_ROWS:
        return unknown(log, gamma)
    learned, logged, rows = _learned(held, habits, trial), held.of_the_log(), held.log
    covered = coverage(held.positions, (held.here, habits.made), trial.policy, learned.flows, held.near_counts)
    # Past the ends of the episodes, anything may happen. A step that no row bears out may go as badly as steps do.
    doubt, logged_doubt = (found.flows.sum() * found.stranded * np.ptp(rows.rewards) for found in (learned, logged))
    unseen = learned.flows.sum() * (1 - covered) * held.surprises.std()
    if held.near_counts:  # farther rows still say something
        learned = learned._replace(bias=math.copysign(math.hypot(learned.bias, unseen / 2), learned.bias))
    else:
        doubt += 2 * unseen
    gain = learned._replace(
        at_starts=learned.at_starts - logged.at_starts,
        errors=learned.errors - logged.errors,
        bias=learned.bias - logged.bias,
    )
    low, high = _possible(log, gamma)
    return LogResult(
        *_interval(learned, doubt, rows.units, (low, high)),
        _interval(logged, logged_doubt, rows.units, (low, high)),
        _interval(gain, max(doubt, logged_doubt), rows.units, (low - high, high - low)),
        float(min(covered, 1 - learned.stranded)),
        log.size,
        int(log.starts.sum()),
        gamma,
    )


def unknown(log: Log, gamma: float) -> LogResult:
    anything = Interval(math.nan, -math.inf, math.inf)
    return LogResult(*anything, anything, anything, 0.0, log.size, int(log.starts.sum()), gamma)


def _learned(held: HeldOut, habits: Habits, trial: Trial) -> Estimate:
    cells, usual = habits.find(held.states), habits.shares.max(axis=1)

    def kinds(states: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """A departure from the usual choice is where a gain lies, so only another departure can stand in for it."""
        is_unusual = habits.shares[cells[states], choices] < usual[cells[states]] / 2
        return np.where(is_unusual, -1 - choices, choices)

    policy = trial.policy._replace(choices=kinds(trial.policy.states, trial.policy.choices))
    found = held.of(policy, kinds(held.here, habits.made), trial.matching)
    # Where noise decides a choice, the parts choose for each other, which up to doubles the variance.
    return found._replace(errors=found.errors * np.sqrt(1 + trial.contested[held.here]))


def _interval(found: Estimate, doubt: float, units: np.ndarray, bounds: tuple[float, float]) -> Interval:
    # Errors are independent from row to row only if the states are Markov. Those of episodes are in any case.
    squares = max(found.errors**2, np.bincount(units, found.errors) ** 2, key=np.sum)
    variance = squares.sum() + found.bias**2 + found.at_starts.var() / len(found.at_starts)
    shares = squares / (variance or 1.0)
    freedom = max(3 / max(shares @ shares, 1e-9), 2)  # few, if a few errors make most of the variance
    value, half = float(found.at_starts.mean()), scipy.stats.t.ppf(0.975, freedom) * variance**0.5 + doubt
    return Interval._make(np.clip([value, value - half, value + half], *bounds).tolist())


def _possible(log: Log, gamma: float) -> tuple[float, float]:
    """The least and the most that rewards like those logged can add up to."""
    if gamma == 1:
        return -math.inf, math.inf
    prospects = np.where(log.terminated, log.rewards, log.rewards / (1 - gamma))
    return float(prospects.min()), float(prospects.max())
