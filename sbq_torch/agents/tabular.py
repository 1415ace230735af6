"""What the tabular agents share: tables with a row per state seen, visit counts and the step size."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from ..errors import InputError, number
from ..factors import Factors
from ..jit import inline, native
from ..packing import Packed
from ..schedules import Schedule, as_schedule, by_visits, linear, value_at
from ..settings import Setting, unchecked
from ..spaces import within
from ..state_index import SPARE_ROWS, Index, build_index, find_or_insert, find_rows
from . import health
from .compiled import CompiledAgent

_FIRST_ENTRIES = 2**17  # per table
_MAX_DELAY = 100.0
_MAX_VISITS = 2**31 - 1  # counts stop here; wider ones would crowd the cache


class Table(NamedTuple):
    directory: Index
    q: np.ndarray
    visits: np.ndarray
    health: np.ndarray
    alpha: Schedule
    gamma: float
    initial_value: float


@inline
def count_visit(table: Table, steps: int, row: int, action: int) -> float:
    """Count a visit to a pair, and return its step size."""
    table.visits[row, action] += table.visits[row, action] < _MAX_VISITS
    return value_at(table.alpha, steps, table.visits[row, action])


@inline
def finish_update(table: Table, reward: float, error: float) -> bool:
    """What a tabular `update` returns: whether the values are sound and the tables have room."""
    return health.record(table.health, reward, error) and table.directory.used[0] <= table.directory.row_limit


def _step_size(name: str, value: Any) -> Schedule | None:
    if value is None:
        return None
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
def _visit(agent: Any, row: int, action: int) -> float:
    if not (0 <= row < len(agent.table.q) and 0 <= action < len(agent.policy.values)):
        raise IndexError("visit needs a row from `row` and an index from `actions.code`")
    return count_visit(agent.table, agent.policy.steps[0], row, action)


class TabularAgent(CompiledAgent):
    """An agent with tables of shape [rows, actions]. Row i belongs to `states[i]`, for i below `len(agent.seen)`.

    alpha: the step size; a number or a schedule. None is c / (c + N - 1) at a pair's visit N, where c is
        1 / (1 - gamma), at most 100. That meets the Robbins-Monro conditions, and starts at 1.
    initial_value: of every pair.
    bins: how Box axes are cut; see `Factors`.
    """

    alpha = Setting(_step_size)
    initial_value = Setting(number, fixed=True)
    bins = Setting(unchecked, fixed=True)
    divergence_advice = "lower alpha, or check the rewards"
    q: torch.Tensor
    visits: torch.Tensor
    states: torch.Tensor
    state_count: torch.Tensor
    health: torch.Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        alpha: float | str | Schedule | None = None,
        initial_value: float = 0.0,
        bins: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.actions.continuous:
            raise InputError(f"{type(self).__name__} needs discrete actions, not {action_space}; use QMeasure")
        self.alpha, self.initial_value, self.bins = alpha, initial_value, bins
        self.factors = Factors(self.axes, bins)
        self._fills: dict[str, float] = {"states": 0}
        rows = min(self.factors.states, max(_FIRST_ENTRIES // max(self.actions.count, self.axes.size), 4 * SPARE_ROWS))
        self.add_buffer("layout", np.concatenate([self.factors.sizes, self.axes.low, *self.factors.cuts]))
        self.add_buffer("states", np.zeros((rows, self.axes.size), dtype=np.int64))
        self.add_buffer("state_count", np.zeros(1, dtype=np.int64))
        self.add_buffer("health", health.new_health())
        self.add_table("q", self.initial_value)
        self.add_table("visits", dtype=np.int32)

    # For subclasses

    def add_table(self, name: str, fill: float = 0.0, *, dtype: Any = float, columns: int | None = None) -> None:
        """Add a buffer that grows with the states seen. It has a column per action unless `columns` is given."""
        self._fills[name] = fill
        self.add_buffer(name, np.full((len(self.states), columns or self.actions.count), fill, dtype=dtype))

    @functools.cached_property
    def tables(self) -> SimpleNamespace:
        """NumPy views of the tables, by name. `row` can replace them, so fetch them after it."""
        return SimpleNamespace(**{name: self.get_buffer(name).numpy() for name in self._fills})

    def row(self, obs: Any) -> int:
        """The row of an observation, which gets one now if it is new."""
        bound = self.bound
        self.axes.write(obs, bound.obs)
        row, has_room = _row_finder(self.locate)(bound.call)
        if row < 0:
            self.axes.require(obs)  # names the fault
        if not has_room:
            self.reserve()
        return row

    def visit(self, row: int, action: int) -> float:
        """Count a visit to a row and an action's index, and return the step size for it."""
        return _visit(self.bound.state, row, action)

    def lookup(self, name: str, obs: Any) -> torch.Tensor:
        """Copy a table's rows for a batch of observations. States never seen get the table's initial fill."""
        rows = find_rows(Packed(self.index), self.axes.checked(obs))
        return torch.from_numpy(np.where(rows[:, None] >= 0, vars(self.tables)[name][rows], self._fills[name]))

    @property
    def seen(self) -> torch.Tensor:
        """The factors of each state seen, counted from 0, in the order of the rows."""
        return self.states[: int(self.state_count)]

    # For compiled code

    @staticmethod
    @inline
    def locate(agent: Any, obs: np.ndarray) -> int:
        return find_or_insert(agent.table.directory, obs)

    @functools.cached_property
    def index(self) -> Index:
        count, seen = self.state_count.numpy(), self.seen.numpy()
        if {len(view) for view in vars(self.tables).values()} != {len(self.states)} or len(seen) != count[0]:
            raise InputError("the agent's tables have different lengths; load a whole state_dict")
        if len(seen) and ((seen.min(axis=0) < 0).any() or (seen.max(axis=0) >= self.factors.sizes).any()):
            raise InputError("the agent's states buffer holds a state outside its observation space")
        return build_index(self.factors, self.states.numpy(), count)

    def table(self) -> Table:
        alpha = self.alpha or by_visits(1.0, 1.0, 1 / max(1 - self.gamma, 1 / _MAX_DELAY))
        views = self.tables
        return Table(self.index, views.q, views.visits, self.health.numpy(), alpha, self.gamma, self.initial_value)

    def forget_views(self, buffers_changed: bool = True) -> None:
        super().forget_views(buffers_changed)
        for name in ("index", "tables") if buffers_changed else ():
            vars(self).pop(name, None)

    def reserve(self, states: int = 0) -> None:
        """Double the tables until they have room for this many more states."""
        while self.index.used[0] + states > self.index.row_limit and len(self.states) < self.factors.states:
            old = vars(self.tables)
            rows = min(2 * len(self.states), self.factors.states)
            for name, fill in self._fills.items():
                # Zeroed memory costs nothing until it is written.
                grown = np.zeros((rows, *old[name].shape[1:]), dtype=old[name].dtype)
                grown[: len(old[name])] = old[name]
                if fill:
                    grown[len(old[name]) :] = fill
                self.add_buffer(name, grown)

    def attend(self) -> None:
        self.reserve()
        health.check_overflow(self.health.numpy(), self.divergence_advice)

    def resizable_buffers(self) -> list[str]:
        return list(self._fills)

    def layout_buffers(self) -> list[str]:
        return ["layout"]

    # For the trainer and the tuner

    def check_values(self) -> None:
        super().check_values()
        health.check_growth(self.health.numpy(), self.gamma, self.steps, self.initial_value, self.divergence_advice)

    def diagnostics(self) -> dict[str, float]:
        visits = self.tables.visits[: len(self.seen)]
        return super().diagnostics() | {
            "train/td_error": health.mean_error(self.health.numpy(), self.steps),
            "train/states_seen": len(visits),
            "train/pairs_visited": np.count_nonzero(visits) / max(visits.size, 1),
        }

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        """Step size, exploration, discount and initial value: the same ranges for every tabular agent."""
        epsilon_end = trial.suggest_float("epsilon_end", 0.005, 0.3, log=True)
        optimism = trial.suggest_categorical("optimism", [0, 1])
        return {
            "alpha": by_visits(trial.suggest_float("alpha", 0.1, 1), 1, trial.suggest_float("delay", 1, 1e4, log=True)),
            "epsilon": linear(1, epsilon_end, trial.suggest_float("epsilon_steps", 10, 1e5, log=True)),
            "gamma": 1 - trial.suggest_float("one_minus_gamma", 0.005, 0.3, log=True),
            "initial_value": trial.suggest_float("initial_value", 1e-3, 100, log=True) if optimism else 0.0,
        }
