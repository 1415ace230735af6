"""Cross-fitting: copies of an agent each learn without one part of a log, and each part then tests its copy."""

import copy
from collections.abc import Callable

import numpy as np

from sbq_torch.agents.base import Agent
from sbq_torch.agents.baselines.random import RandomAgent
from sbq_torch.agents.planning.agent import PlanningSBQ
from sbq_torch.agents.planning.kernel.cells import groups
from sbq_torch.agents.tabular.tables import Tables

from .comparing import FEWEST_ROWS, Trial, compare, unknown
from .estimate import HeldOut, Pairs
from .habits import Habits
from .learning import habits_for, learn
from .result import LogResult
from .rows import Log, distinct

FOLDS = 5
_MOST_ROWS = 300_000  # past which one copy is tested on a third of the log, unless it is a small table
_MOST_STATES = 200_000  # distinct ones in the rows that judging uses
_MOST_STARTS = 20_000
_AT_ONCE = 2**24  # values


def judge(agent: Agent, log: Log, report: Callable[[str], None]) -> LogResult:
    """For a new agent, which is left as it is."""
    states = len(distinct(log.obs)[0])
    used = log if states <= _MOST_STATES else log.take(log.units < max(_MOST_STATES / states * log.units.max(), FOLDS))
    is_quick = log.size <= _MOST_ROWS or (isinstance(agent, Tables) and states <= _MOST_STATES / FOLDS)
    parts, copies = (FOLDS, FOLDS) if is_quick else (3, 1)
    starts, rows = log.take(np.flatnonzero(log.starts)[:_MOST_STARTS]), used.take(used.units % parts < copies)
    if rows.size < FEWEST_ROWS or (isinstance(agent, RandomAgent) and agent.actions.continuous):
        return unknown(log, agent.gamma)
    habits = habits_for(agent, rows)
    held = HeldOut(rows, habits.made, starts.obs, agent.gamma, bool(agent.axes.discrete.all()))
    masks = np.ones((len(held.states), log.masks.shape[1]), bool)
    masks[held.there], masks[held.starts], masks[held.here] = rows.next_masks, starts.masks, rows.masks
    if isinstance(agent, RandomAgent):
        allowed = (masks if masks.size else np.ones((len(masks), agent.actions.count), bool)).nonzero()
        policy = Pairs(allowed[0], allowed[1], np.ones(len(allowed[0])))
        return compare(log, agent.gamma, held, habits, Trial(policy, np.arange(rows.size), np.zeros(len(masks), bool)))

    chosen, of_row = np.zeros((copies, len(held.states)), np.int64), rows.units % parts
    for part in range(copies):
        report(f"testing on held-out episodes, {part + 1} of {copies}")
        learn(pupil := copy.deepcopy(agent), used.take(used.units % parts != part))
        for some in np.array_split(np.arange(len(masks)), 1 + len(masks) * habits.shares.shape[1] // _AT_ONCE):
            chosen[part, some] = _choices(pupil, held.states[some], masks[some], habits)
    matching = np.flatnonzero(habits.made == chosen[of_row, held.here])
    pooled = isinstance(pupil, PlanningSBQ) and len(pupil._kernel().nodes) > 0  # then one state's noise decides little
    contested = (chosen != chosen[0]).any(axis=0) & (not pooled)
    return compare(log, agent.gamma, held, habits, Trial(_cross_fitted(chosen, held, of_row), matching, contested))


def _cross_fitted(chosen: np.ndarray, held: HeldOut, parts: np.ndarray) -> Pairs:
    """The policy to estimate, from `chosen` by copy and state.

    It follows the copy that did not see the row at hand. So a state logged once stands for those never logged.
    """
    count, states = chosen.shape[1], np.concatenate([held.here, held.there, held.starts])
    choices = chosen[np.concatenate([parts, parts, np.zeros_like(held.starts)]), states]
    is_left = np.bincount(held.here, minlength=count) > 0
    kept = np.flatnonzero(~is_left[states] | (np.arange(len(states)) < len(parts)))
    states, choices = states[kept], choices[kept]
    firsts, pairs = groups(choices * count + states)
    shares = np.bincount(pairs) / np.bincount(states)[states[firsts]]
    return Pairs(states[firsts], choices[firsts], shares)


def _choices(agent: Agent, states: np.ndarray, masks: np.ndarray, habits: Habits) -> np.ndarray:
    """In a Box, an action counts as the logged kind that is nearest to it."""
    chosen = agent.predict(agent.axes.shaped(states), deterministic=True, action_masks=masks if masks.size else None)[0]
    codes, axes = agent.actions.codes(chosen), agent.actions.axes
    if not agent.actions.continuous:
        return codes
    gaps = (habits.choices[habits.find(states)] - codes[:, None]) / np.maximum(axes.high - axes.low, 1e-300)
    return np.square(gaps).sum(axis=2).argmin(axis=1)
