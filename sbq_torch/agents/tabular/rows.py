"""Which state each row of an agent's tables stands for, as the tables grow and their bins are fitted to the data."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents import early, health
from sbq_torch.agents.compiled import CompiledAgent
from sbq_torch.errors import InputError
from sbq_torch.jit import Packed, inline
from sbq_torch.overriding import overrides
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.factors import Binning, Factors
from sbq_torch.spaces.index import SPARE_ROWS, Index, build_index, find_or_insert, find_rows

from .table import sample

_FIRST_ENTRIES = 2**17  # per table
_FIRST_REVIEW = 16  # fewer transitions say nothing about a scale


class Rows(CompiledAgent):
    """The part of an agent that keeps its tables in step. A subclass adds the tables, and then calls `_start`."""

    bins: Setting[Any] = Setting(None, fixed=True)
    divergence_advice = "lower alpha, or check the rewards"
    q: torch.Tensor

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self._binning = Binning(self.axes, self.bins, self._needs_fixed_sizes())
        self._fills: dict[str, float] = {"states": 0}  # by table
        self._rows_given_out = False
        self.add_buffer("states", np.zeros((0, self.axes.size), dtype=np.int64), grows=True)
        early.add_sample(self, 1, early.STEPS if self._binning.measured.any() else 0)

    @property
    def seen(self) -> torch.Tensor:
        """The factors of each state seen, counted from 0. The tables have these rows first, and then spare ones."""
        return self.get_buffer("states")[: int(self.get_buffer("state_count"))]

    @staticmethod
    @inline
    def _locate(agent: Any, obs: np.ndarray) -> int:
        return find_or_insert(agent.table.directory, obs)

    def _tables(self) -> dict[str, float]:
        """The fills, by table. An optional one is in use only while it has rows."""
        used = (name for name in self._fills if len(self._arrays[name]) or not self._roles[name].optional)
        return {name: self._fills[name] for name in used}

    @functools.cached_property
    def _table_views(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: self._arrays[name] for name in self._tables()})

    @functools.cached_property
    def _directory(self) -> Index:
        states, count = self._arrays["states"], self._arrays["state_count"]
        seen = states[: count[0]]
        if {len(self._arrays[name]) for name in self._tables()} != {len(states)} or len(seen) != count[0]:
            raise InputError("the agent's tables have different lengths; load a whole state_dict")
        if len(seen) and ((seen.min(axis=0) < 0).any() or (seen.max(axis=0) >= self._factors.sizes).any()):
            raise InputError("the agent's states buffer holds a state outside its observation space")
        return build_index(self._factors, states, count, self._most_rows())

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        for name in ("_directory", "_table_views") if buffers_changed else ():
            vars(self).pop(name, None)

    def _most_rows(self) -> int:
        """Rows that moved bins have given to one state are all kept, so there can be more than there are states."""
        return sys.maxsize if self._binning.measured.any() else self._factors.states

    def _reserve(self, more: int = 0) -> None:
        """Double the tables until they have room for this many more states."""
        while (index := self._directory).used[0] + more > index.row_limit and len(index.states) < self._most_rows():
            for name, fill in self._tables().items():
                self._resize(name, min(2 * len(index.states), self._most_rows()), fill)

    def attend(self) -> None:
        self._reserve()
        health.check_overflow(self._arrays["health"], self.divergence_advice)
        self._review()

    # Bins

    def _needs_fixed_sizes(self) -> bool:
        return False

    def _layout(self, factors: Factors) -> np.ndarray:
        """All that gives the tables their meaning."""
        return factors.layout()

    def _use(self, factors: Factors) -> None:
        """Take up these factors. A subclass sets up here whatever depends on their sizes."""
        self._factors = factors
        self.add_buffer("layout", self._layout(factors), layout=True)

    def _start(self, factors: Factors) -> None:
        """Begin with nothing learned, on these factors."""
        rows = min(factors.states, max(_FIRST_ENTRIES // max(self.actions.count, self.axes.size), 4 * SPARE_ROWS))
        for name, fill in self._tables().items():
            self._resize(name, 0)
            self._resize(name, rows + SPARE_ROWS * bool(self._binning.measured.any()), fill)
        self.add_buffer("state_count", np.zeros(1, dtype=np.int64))
        self.add_buffer("health", health.new_health())
        self._clear_env_buffers()
        self._use(factors)

    def _review(self) -> None:
        """Look at the early transitions, if it is time, and learn from them again if they call for another set-up."""
        observations = early.observations_to_review(self)
        if observations is None:
            return
        factors = self._factors if self.steps < _FIRST_REVIEW else self._binning.factors(observations)
        moved = not np.array_equal(factors.layout(), self._factors.layout())
        if moved and (self._rows_given_out or overrides(self, CompiledAgent, "update")):
            self._move_rows(factors, observations)
            factors, moved = self._factors, False
        if self._adapt(factors) or moved:
            self._learn_again(factors)
        early.drop_if_complete(self)

    def _adapt(self, factors: Factors) -> bool:
        """Set up whatever else depends on the early transitions. Return whether learning must begin again."""
        return False

    def _learn_again(self, factors: Factors) -> None:
        self._start(factors)
        early.learn_again(self, early.sample_of(self).actions[:, 0].astype(np.int64))

    def _give_out_rows(self) -> None:
        self._rows_given_out = True

    def _move_rows(self, factors: Factors, sample: np.ndarray) -> None:
        """Change bins where a user's code has learned, which cannot be done again and may hold the numbers of rows.

        Each row keeps its number and values, and goes to the new bin of an observation that it stood for. As that
        blurs them, it is done only if the bins are much too coarse or too fine.
        """
        before, after = (side.bins_used(sample) for side in (self._factors, factors))
        if ((2 * after <= 3 * before) & (before <= 2 * after)).all():
            return
        states, rows = self.seen.numpy(), find_rows(Packed(self._directory), sample)
        stood_for = self._factors.observations(states)
        stood_for[rows[rows >= 0]] = sample[rows >= 0]
        states[:] = factors.digits(stood_for)
        self._use(factors)

    def _counted(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any) -> None:
        steps = self._arrays["step_count"]
        sampling = steps.item() < len(self._arrays["early_rewards"])
        if sampling:
            state = self._bound().state(next_mask is not None).value
            state.policy.mask[:] = True if next_mask is None else next_mask
            sample(
                state, self.axes.vector(obs), self.actions.code(action), reward, self.axes.vector(next_obs), terminated
            )
        steps[0] += 1
        if sampling:
            self._review()

    def _check_state(self, theirs: dict[str, torch.Tensor], prefix: str) -> None:
        """Cuts that were fitted to data come with the state."""
        factors = self._factors
        if "layout" in theirs and all(name in theirs or self._roles[name].optional for name in self._fills):
            factors = factors.with_layout(theirs["layout"].cpu().numpy(), self._binning.measured)
        moved = not np.array_equal(factors.layout(), self._factors.layout())
        same_actions = moved and theirs["q"].shape[1:] == self.q.shape[1:]
        if same_actions and np.array_equal(self._layout(factors), theirs["layout"].cpu()):
            self._start(factors)
        super()._check_state(theirs, prefix)
