"""Agents with tables that have a row per state seen."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space

from sbq_torch.agents import early, health
from sbq_torch.agents.hooks import draw_initial_value
from sbq_torch.agents.level import level_of, steady_level, value_of_level
from sbq_torch.errors import flag, number
from sbq_torch.jit import inline, native
from sbq_torch.schedules import Rate, Schedule, as_schedule, by_visits, linear
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.axes import within

from .greedy import tabular_rules
from .table import State, Table, appraise, count_visit, q_values
from .tables import Tables

_MAX_DELAY = 100.0


def _step_size(name: str, value: Any) -> Any:
    schedule = as_schedule(name, value, 1, per_pair=True)
    number(name, schedule.start, 0, 1, above=True)
    return schedule


@functools.cache
def _row_finder(locate: Callable[[Any, np.ndarray], int]) -> Callable[[Any], tuple[int, bool]]:
    @native
    def find_row(call: Any) -> tuple[int, bool]:
        row, index = locate(call.agent, call.obs) if within(call.limits, call.obs) else -1, call.agent.table.directory
        return row, index.used[0] <= index.row_limit

    return find_row


@native
def _visit(agent: State, row: int, action: int) -> float:
    if not (0 <= row < len(agent.table.q) and 0 <= action < len(agent.policy.values)):
        raise IndexError("visit needs a row from `row` and an index from `actions.code`")
    return count_visit(agent, row, action)


@inline
def _no_update(agent: Any, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, ended: bool) -> bool:
    if agent.policy.steps[0] >= 0:  # always, but compiled code needs a type to return
        raise NotImplementedError("a TabularAgent must define update, or rules")
    return False


class TabularAgent(Tables):
    """An agent with tables of shape [rows, actions], which grow with the states seen. Read them with `table()`.

    alpha: the step size; a number or a schedule. None is c / (c + N - 1) at a pair's visit N, where c is
        1 / (1 - gamma), at most 100. That meets the Robbins-Monro conditions. `Adapting` may choose a smaller one.
    initial_value: of every pair.
    needs_evidence: a greedy choice passes over the actions about which nothing is known, unless that is all of them.
    bins: how Box axes are cut; see `Binning`.
    """

    alpha: Setting[Rate | None] = Setting(None, _step_size)
    initial_value: Setting[Any] = Setting(0.0, number, fixed=True)
    needs_evidence = Setting(True, flag)
    rules = tabular_rules(q_values, appraise, _no_update)  # enough for a subclass written in Python

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.add_table("q", self.initial_value)
        self.add_table("visits", dtype=np.int32)
        self._add_optional_buffer("centring", steady_level()[:0])
        for name in ("greedy_average", "search_depth"):
            self._add_optional_buffer(name, np.zeros((0, self.actions.count)))
            self._fills[name] = 0.0
        self._start(self._binning.factors())

    # For subclasses

    def row(self, obs: Any) -> int:
        """The row of an observation, which gets one now if it is new."""
        if not self._rows_given_out:
            self._give_out_rows()
        binding = self._bound()
        self.axes.write(obs, binding.obs)
        row, has_room = _row_finder(self._locate)(binding.calls[0])
        if row < 0:
            self.axes.require(obs)  # names the fault
        if not has_room:
            self._reserve()
        return row

    def _rows_for(self, vectors: np.ndarray) -> np.ndarray:
        """`row`, for many vectors for which there is room."""
        binding, find_row, rows = self._bound(), _row_finder(self._locate), np.zeros(len(vectors), np.int64)
        for position, vector in enumerate(vectors):
            binding.obs[:] = vector
            rows[position] = find_row(binding.calls[0])[0]
        return rows

    def visit(self, row: int, action: int) -> float:
        """Count a visit to a row and an action's index, and return the step size for it."""
        return _visit((self._binding or self._bound()).state(), row, action)

    def compiled_state(self) -> Any:
        """A `State`. A subclass that needs more gives its own NamedTuple these two fields too."""
        arrays, level = self._arrays, level_of(self)
        table = Table(
            self._directory,
            arrays["q"],
            arrays["visits"],
            arrays["health"],
            early.sample_of(self),
            alpha=self._setting_entries["alpha"].value or self._default_alpha(),
            gamma=self.gamma,
            initial_value=self.initial_value or 0.0,
            level=level,
            noisy=bool(level[0].noisy),
            average=arrays["greedy_average"],
            averaged_after=3,
            searches=bool(len(arrays["search_depth"])),
            search=arrays["search_depth"],
            judges=bool(len(arrays["centring"])),
            needs_evidence=self.needs_evidence,
            known=np.zeros(self.actions.count, dtype=bool),
        )
        return State(self._acting[0], table)

    def _unseen_are_alike(self) -> bool:
        return self.rules is TabularAgent.rules

    def _default_alpha(self) -> Schedule:
        return by_visits(1.0, 1.0, 1 / max(1 - self.gamma, 1 / _MAX_DELAY))

    # For the trainer and the tuner

    def check_values(self) -> None:
        super().check_values()
        start = (self.initial_value or 0.0) + value_of_level(self)
        health.check_growth(self._arrays["health"], self.gamma, self.steps, start, self.divergence_advice)

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        """Step size, exploration and initial value: the same ranges for every tabular agent."""
        epsilon_end = trial.suggest_float("epsilon_end", 0.005, 0.5, log=True)
        alpha = trial.suggest_float("alpha", 0.02, 1)
        return {
            "alpha": by_visits(alpha, 1, trial.suggest_float("delay", 1, 1e4, log=True)),
            "epsilon": linear(1, epsilon_end, trial.suggest_float("epsilon_steps", 10, 1e5, log=True)),
            "initial_value": draw_initial_value(trial),
        }
