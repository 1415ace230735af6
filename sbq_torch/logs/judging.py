"""Cross-fitting: copies of an agent each learn without one part of a log, and each part then tests its copy."""

import copy
import math
from collections.abc import Callable

import numpy as np
import scipy.stats

from sbq_torch.agents.base import Agent
from sbq_torch.agents.baselines.random import RandomAgent
from sbq_torch.agents.planning.agent import PlanningSBQ
from sbq_torch.agents.planning.kernel.cells import groups

from .estimate import Estimate, HeldOut, Pairs
from .habits import Habits
from .learning import habits_for, learn
from .neighbours import coverage
from .result import Interval, LogResult
from .rows import Log, distinct

FOLDS = 5
_ALL_FOLDS_UP_TO = 300_000  # rows. Past that, one copy is tested on a third of the log
_MOST_STATES = 300_000  # distinct ones in the rows that judging uses
_MOST_STARTS = 20_000
_DIFFERENCED = ("at_starts", "errors", "bias")
_FEWEST_ROWS = 20  # with the policy's choice, for anything to be said


def judge(agent: Agent, log: Log, report: Callable[[str], None]) -> LogResult:
    """For a new agent, which is left as it is."""
    share = _MOST_STATES / len(distinct(log.obs)[0]) if log.size > _MOST_STATES else 1.0
    used = log if share >= 1 else log.take(log.units < max(share * log.units.max(), FOLDS))
    parts, copies = (FOLDS, FOLDS) if log.size <= _ALL_FOLDS_UP_TO else (3, 1)
    starts, rows = log.take(np.flatnonzero(log.starts)[:_MOST_STARTS]), used.take(used.units % parts < copies)
    if rows.size < _FEWEST_ROWS or (isinstance(agent, RandomAgent) and agent.actions.continuous):
        return _unknown(log, agent.gamma)
    habits = habits_for(agent, rows)
    held = HeldOut(rows, habits.made, starts.obs, agent.gamma, bool(agent.axes.discrete.all()))
    masks = np.ones((len(held.states), log.masks.shape[1]), bool)
    masks[held.there], masks[held.starts], masks[held.here] = rows.next_masks, starts.masks, rows.masks

    if isinstance(agent, RandomAgent):
        allowed = (masks if masks.size else np.ones((len(masks), agent.actions.count), bool)).nonzero()
        policy, matching = Pairs(allowed[0], allowed[1], np.ones(len(allowed[0]))), np.arange(rows.size)
        contested = np.zeros(len(masks), bool)
    else:
        chosen = np.zeros((copies, len(held.states)), np.int64)
        for part in range(copies):
            report(f"testing on held-out episodes, {part + 1} of {copies}")
            learn(pupil := copy.deepcopy(agent), used.take(used.units % parts != part))
            chosen[part] = _choices(pupil, held.states, masks, habits)
        policy, contested = _cross_fitted(chosen, held, rows.units % parts)
        if isinstance(pupil, PlanningSBQ) and len(pupil._kernel().nodes):
            contested[:] = False  # a state's own noise is lost in the pool
        matching = np.flatnonzero(habits.made == chosen[rows.units % parts, held.here])
    if len(matching) < _FEWEST_ROWS:
        return _unknown(log, agent.gamma)
    return _compared(agent, log, held, habits, policy, matching, contested)


def _cross_fitted(chosen: np.ndarray, held: HeldOut, parts: np.ndarray) -> tuple[Pairs, np.ndarray]:
    """From `chosen` by copy and state: the policy to estimate, and the states in which the copies disagree.

    It follows the copy that did not see the row at hand. So a state logged once stands for those never logged.
    """
    count, states = chosen.shape[1], np.concatenate([held.here, held.there, held.starts])
    choices = chosen[np.concatenate([parts, parts, np.zeros_like(held.starts)]), states]
    is_left = np.bincount(held.here, minlength=count) > 0
    kept = np.flatnonzero(~is_left[states] | (np.arange(len(states)) < len(parts)))
    states, choices = states[kept], choices[kept]
    firsts, pairs = groups(choices * count + states)
    shares = np.bincount(pairs) / np.bincount(states)[states[firsts]]
    return Pairs(states[firsts], choices[firsts], shares), (chosen != chosen[0]).any(axis=0)


def _choices(agent: Agent, states: np.ndarray, masks: np.ndarray, habits: Habits) -> np.ndarray:
    """In a Box, an action counts as the logged kind that is nearest to it."""
    chosen = agent.predict(agent.axes.shaped(states), deterministic=True, action_masks=masks if masks.size else None)[0]
    codes, axes = agent.actions.codes(chosen), agent.actions.axes
    if not agent.actions.continuous:
        return codes
    gaps = (habits.choices[habits.cells.finder()(states)] - codes[:, None]) / np.maximum(axes.high - axes.low, 1e-300)
    return np.square(gaps).sum(axis=2).argmin(axis=1)


def _compared(
    agent: Agent, log: Log, held: HeldOut, habits: Habits, policy: Pairs, matching: np.ndarray, contested: np.ndarray
) -> LogResult:
    shares, rows, shown = habits.shares[habits.cells.finder()(held.states)], held.log, (held.here, habits.made)
    is_unusual = shares < shares.max(axis=1, keepdims=True) / 2

    def kinds(states: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """A departure from the usual choice is where a gain lies, so only another departure can stand in for it."""
        return np.where(is_unusual[states, choices], -1 - choices, choices)

    learned, logged = held.of(policy._replace(choices=kinds(*policy[:2])), kinds(*shown), matching), held.of_the_log()
    covered = coverage(held.positions, shown, policy, learned.flows, held.near_counts)
    # Past the ends of the episodes, anything may happen. A step that no row bears out may go as badly as steps do.
    doubts = [found.flows.sum() * found.stranded * np.ptp(rows.rewards) for found in (learned, logged)]
    unseen = learned.flows.sum() * (1 - covered) * held.surprises.std()
    if held.near_counts:  # farther rows still say something
        learned = learned._replace(bias=math.copysign(math.hypot(learned.bias, unseen / 2), learned.bias))
    else:
        doubts[0] += 2 * unseen
    # Where noise decides a choice, the parts choose for each other, which up to doubles the variance.
    learned = learned._replace(errors=learned.errors * np.sqrt(1 + contested[held.here]))
    gain = learned._replace(**{name: getattr(learned, name) - getattr(logged, name) for name in _DIFFERENCED})
    found = [_interval(*one, rows.units) for one in zip((learned, logged, gain), (*doubts, max(doubts)), strict=True)]
    low, high = _possible(log, agent.gamma)
    bounds = (low, high), (low, high), (low - high, high - low)
    found = [Interval._make(np.clip(one, *bound).tolist()) for one, bound in zip(found, bounds, strict=True)]
    return LogResult(
        *found[0], *found[1:], float(min(covered, 1 - learned.stranded)), log.size, int(log.starts.sum()), agent.gamma
    )


def _interval(found: Estimate, doubt: float, units: np.ndarray) -> Interval:
    # Errors are independent from row to row only if the states are Markov. Those of episodes are in any case.
    squares = max(found.errors**2, np.bincount(units, found.errors) ** 2, key=np.sum)
    variance = squares.sum() + found.bias**2 + found.at_starts.var() / len(found.at_starts)
    shares = squares / (variance or 1.0)
    freedom = max(3 / max(shares @ shares, 1e-9), 2)  # few, if a few errors make most of the variance
    value, half = float(found.at_starts.mean()), scipy.stats.t.ppf(0.975, freedom) * variance**0.5 + doubt
    return Interval(value, value - half, value + half)


def _possible(log: Log, gamma: float) -> tuple[float, float]:
    """The least and the most that rewards like those logged can add up to."""
    if gamma == 1:
        return -math.inf, math.inf
    prospects = np.where(log.terminated, log.rewards, log.rewards / (1 - gamma))
    return float(prospects.min()), float(prospects.max())


def _unknown(log: Log, gamma: float) -> LogResult:
    anything = Interval(math.nan, -math.inf, math.inf)
    return LogResult(*anything, anything, anything, 0.0, log.size, int(log.starts.sum()), gamma)
