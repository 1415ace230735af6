"""What the operations problems share: an exact model, and a rule of thumb with its best parameters."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import Packed, inline, native
from sbq_torch.streams import below, reseed
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.enumeration import MAX_ENTRIES, enumerate_model
from sbq_torch.tasks.model import FiniteModel, ScoreRange

from .task import once_per_task

_ROUND_STEPS = 4_000_000  # shared among the parameters that are left in a round of the search
_SURVIVING = 4  # one in this many goes on to the next round
_TAIL = 1e-9
_RANDOM = np.zeros(0, dtype=np.int64)


@inline
def empty(params: Any, state: np.ndarray, stream: np.ndarray) -> None:
    """A `reset` to all zeros."""
    for factor in range(len(state)):
        state[factor] = 0


class _Trial(NamedTuple):
    params: Any
    state: np.ndarray
    streams: np.ndarray  # the task's, and a random policy's
    actions: int
    knobs: np.ndarray  # empty for a random policy


@functools.cache
def _compiled(dynamics: Dynamics, rule: Callable[..., int]) -> tuple[Callable[..., float], Callable[..., None]]:
    reset, step = dynamics.reset, dynamics.step

    @native
    def mean_return(trial: _Trial, episodes: int, steps: int) -> float:
        params, state, knobs, total = trial.params, trial.state, trial.knobs, 0.0
        reseed(trial.streams[0], 0)  # all rules meet the same luck
        reseed(trial.streams[1], 1)
        for _ in range(episodes):
            reset(params, state, trial.streams[0])
            for _ in range(steps):
                action = rule(params, state, knobs) if len(knobs) else below(trial.streams[1], trial.actions)
                total += step(params, state, action, trial.streams[0])[0]
        return total / episodes

    @native
    def apply(trial: _Trial, states: np.ndarray, actions: np.ndarray) -> None:
        for row in range(len(states)):
            actions[row] = rule(trial.params, states[row], trial.knobs)

    return mean_return, apply


class OperationsTask(CompiledEnv):
    """A task that never terminates, shows its whole state, and draws only with `choose` and `happens`.

    A subclass gives its usual heuristic as `rule(params, state, knobs) -> action`, and the `knob_choices` to try.
    """

    continuing = True
    rule: Callable[..., int]

    def knob_choices(self) -> Iterable[tuple[int, ...]]:
        raise NotImplementedError

    @once_per_task
    def finite_model(self, max_entries: int = MAX_ENTRIES) -> FiniteModel | None:
        return enumerate_model(self, max_entries)

    def _trial(self, knobs: np.ndarray) -> Packed:
        return Packed(_Trial(self.params, self.state.copy(), np.zeros((2, 1), np.int64), self.actions.count, knobs))

    def _simulate(self, knobs: np.ndarray, episodes: int, steps: int) -> float:
        return _compiled(self.dynamics, self.rule)[0](self._trial(knobs), episodes, steps)

    @once_per_task
    def best_knobs(self) -> np.ndarray:
        """Those with the best long-run average, by successive halving on common random numbers."""
        left = np.array(list(self.knob_choices()))
        while len(left) > 1:
            returns = np.array([self._simulate(knobs, 1, 1 + _ROUND_STEPS // len(left)) for knobs in left])
            left = left[np.argsort(-returns, kind="stable")[: -(-len(left) // _SURVIVING)]]
        return left[0]

    def heuristic(self, observations: Any) -> np.ndarray:
        """The index of the action that the rule of thumb takes, for each of a batch of observations."""
        states = self.axes.checked(observations).astype(np.int64)
        actions = np.zeros(len(states), dtype=np.int64)
        _compiled(self.dynamics, self.rule)[1](self._trial(self.best_knobs()), states, actions)
        return actions

    @once_per_task
    def score_range(self, max_steps: int) -> ScoreRange:
        """From a random policy to the heuristic, for sizes that have no exact model."""
        steps = min(max_steps, self.max_steps or max_steps)
        episodes = 1 + _ROUND_STEPS // steps
        return ScoreRange(*(self._simulate(knobs, episodes, steps) for knobs in (_RANDOM, self.best_knobs())))


def whole_chances(law: Any, shift: float = 0.0) -> np.ndarray:
    """The chances of 0, 1, 2, ... under a SciPy law, cut at k + `shift`. A negligible tail joins the last."""
    below_cuts = law.cdf(np.arange(math.ceil(law.isf(_TAIL))) + shift)
    return np.diff(below_cuts, prepend=0.0, append=1.0)
