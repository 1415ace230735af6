"""The built-in tabular agents, which take their level of values and their step sizes from the task."""

from typing import Any

import numpy as np
from gymnasium import Space

from sbq_torch.agents import early
from sbq_torch.agents.level import (
    Lift,
    calls_for_restart,
    end_search,
    level_for,
    level_of,
    steady_level,
    value_of_level,
)
from sbq_torch.schedules import Schedule, by_visits
from sbq_torch.spaces.factors import Factors

from .agent import TabularAgent


class Adapting(TabularAgent):
    """initial_value: None takes the level of values, and the defaults for noise, from the first transitions."""

    initial_value = TabularAgent.initial_value.with_default(None)

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self.initial_value is None and self._may_adapt():
            self._hold("centring", steady_level())
            early.add_sample(self, 1, early.STEPS)

    def _may_adapt(self) -> bool:
        """A user's own compiled rule knows nothing of a level."""
        return self.rules.update.__module__.startswith("sbq_torch.")

    @property
    def task_is_noisy(self) -> bool:
        """Whether the task has been judged noisy, so that the agent takes small steps and acts on averages."""
        self._follow_buffers()
        return bool(level_of(self)[0].noisy)

    @property
    def value_level(self) -> float:
        """The value from which those in `q` are measured."""
        return value_of_level(self)

    def _default_alpha(self) -> Schedule:
        if self.task_is_noisy:
            return by_visits(0.8, 0.75, 12)
        # Values that must fall far from their start need large steps for long. With sparse rewards and ends, none must.
        record = level_of(self)[0]
        return by_visits(1, 0.7, 10) if record.sparse and not record.margin else super()._default_alpha()

    def attend(self) -> None:
        lift = end_search(self)
        if lift and self.task_is_noisy and self._rows_given_out:  # they must keep their meaning
            self._resize("search_depth", 0)
        elif lift and self.task_is_noisy:  # there is a goal, and only optimism leads to it again and again
            self._take_level(steady_level(has_ended=True))
            self._start(self._factors)
        elif lift:
            self._lift(lift)
            self._forget_views(buffers_changed=False)  # for the default step size
        super().attend()

    def _lift(self, lift: Lift) -> None:
        lift.charge(self.tables.q)
        lift.credit(self.tables.q)

    def _adapt(self, factors: Factors) -> bool:
        if not len(self._arrays["centring"]):
            return False
        sample = early.taken_so_far(self)
        level = level_for(sample, factors.digits(sample.obs), factors.digits(sample.next_obs), self.gamma, True)
        if not calls_for_restart(level, self):
            return False
        self._take_level(level)
        if self.task_is_noisy:
            self._adapt_to_noise(sample, factors)
        return True

    def _adapt_to_noise(self, sample: early.Early, factors: Factors) -> None:
        """For what a subclass does on a noisy task."""

    def _take_level(self, level: np.ndarray) -> None:
        self._hold("centring", level)
        record = level_of(self)[0]
        for name, used in {"greedy_average": record.noisy, "search_depth": record.steers}.items():
            self._hold(name, np.zeros((int(used), self.actions.count)))  # `_start` gives it its rows

    def _give_out_rows(self) -> None:
        """Code that reads and writes the tables itself takes them for the values, as in the textbook."""
        is_early = self.steps < len(self._arrays["early_rewards"])
        if is_early and len(self._arrays["centring"]):
            self._take_level(steady_level()[:0])
            if self.steps:
                self._learn_again(self._factors)
        super()._give_out_rows()

    def diagnostics(self) -> dict[str, float]:
        return super().diagnostics() | ({"train/level": self.value_level} if len(self._arrays["centring"]) else {})
