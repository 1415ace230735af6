"""Declaring and reading the tables of an agent that has a row for each state seen."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents import health
from sbq_torch.agents.frozen import Frozen
from sbq_torch.errors import InputError
from sbq_torch.jit import Packed
from sbq_torch.spaces.index import find_rows

from .frozen import MAX_LISTED_PAIRS, SeenTable, WholeTable, is_worth_listing
from .rows import Rows


class ValueTable(NamedTuple):
    """A row for each state seen, in the order in which they were met."""

    observations: np.ndarray  # a batch in the space's own units; on a Box axis, the centre of the bin
    values: torch.Tensor  # [states, actions]: those that the agent acts on
    visits: torch.Tensor
    actions: np.ndarray  # the action of the largest value, and the first of them on a tie


class Tables(Rows):
    """What `TabularAgent` and the planning agents share. A subclass adds the tables `q` and `visits`."""

    visits: torch.Tensor

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.actions.continuous:
            raise InputError(f"{type(self).__name__} needs discrete actions, not {action_space}; use QMeasure")

    def table(self) -> ValueTable:
        """A copy of what has been learned about each state seen.

        After a task with masks it holds only the actions that have been tried, since no others are known to be
        allowed: the rest have the value minus infinity, and states where none has been tried are left out.
        """
        digits = self._states_to_list()
        firsts = np.sort(np.unique(digits, axis=0, return_index=True)[1])  # moved bins can give a state two rows
        observations = self.axes.batch(self._factors.observations(digits[firsts]))
        with torch.no_grad():
            values = self.greedy_values(observations)
        visits = self.lookup("visits", observations).long().to(values.device)
        if self._has_met_masks():
            acted = visits.any(dim=1)
            values = values.masked_fill(visits == 0, -torch.inf)[acted]
            observations, visits = observations[acted.cpu().numpy()], visits[acted]
        return ValueTable(observations, values, visits, self.actions.batch(values.argmax(dim=1).cpu().numpy()))

    def _states_to_list(self) -> np.ndarray:
        return self.seen.numpy()

    def add_table(self, name: str, fill: float | None = 0.0, *, dtype: Any = float, columns: int | None = None) -> None:
        """Add a buffer that grows with the states seen. It has a column per action unless `columns` is given."""
        if name in self._arrays:
            raise InputError(f"every {type(self).__name__} has its own {name}; give your table another name")
        self._fills[name] = fill = fill or 0  # an `initial_value` may be None
        shape = len(self._arrays["states"]), columns or self.actions.count
        self.add_buffer(name, np.full(shape, fill, dtype=dtype), grows=True)

    @property
    def tables(self) -> SimpleNamespace:
        """NumPy views of the tables, by name. `row` can replace them, so fetch them after it."""
        self._follow_buffers()
        return self._table_views

    def lookup(self, name: str, obs: Any) -> torch.Tensor:
        """Copy a table's rows for a batch of observations. States never seen get the table's initial fill."""
        table, rows = vars(self.tables)[name], find_rows(Packed(self._directory), self.axes.checked(obs))
        return torch.from_numpy(np.where(rows[:, None] >= 0, table[rows], self._fills[name]))

    # In torch

    def _unseen_are_alike(self) -> bool:
        """Whether all states without a row have the same values."""
        return False

    def _unseen_in_torch(self) -> Callable[[], Frozen] | None:
        """What builds the values of the states without a row, where they differ."""
        return None

    def _heeded_sizes(self) -> list[int]:
        """The factors' sizes, with 1 for those that the values do not depend on."""
        return self._factors.sizes

    def _lists_all_states(self) -> bool:
        states, seen = math.prod(self._heeded_sizes()), int(self._arrays["state_count"][0])
        return is_worth_listing(states, self.actions.count, seen, self._unseen_are_alike())

    def _torch_obstacle(self) -> str | None:
        if self._is_cautious() or self._lists_all_states() or self._unseen_are_alike() or self._unseen_in_torch():
            return None
        pairs = math.prod(self._heeded_sizes()) * self.actions.count
        return (
            f"it works out the values of unseen states in compiled code, so all must be listed, and its {pairs:,} "
            f"pairs of a state and an action are over {MAX_LISTED_PAIRS:,}; use fewer states or bins"
        )

    def _in_torch(self) -> Frozen:
        def values(digits: np.ndarray, greedy: bool) -> np.ndarray:
            return self._compiled_values(self._factors.observations(digits), greedy)

        if self._lists_all_states():
            return WholeTable(self._factors, self._heeded_sizes(), values)
        seen, unseen = self._arrays["states"][: self._arrays["state_count"][0]], self._unseen_in_torch()
        return SeenTable(self._factors, self._heeded_sizes(), values, seen, unseen and unseen())

    def diagnostics(self) -> dict[str, float]:
        visits = self.tables.visits[: len(self.seen)]
        return super().diagnostics() | {
            "train/td_error": health.mean_error(self._arrays["health"], self.steps),
            "train/states_seen": len(visits),
            "train/pairs_visited": np.count_nonzero(visits) / max(visits.size, 1),
        }
