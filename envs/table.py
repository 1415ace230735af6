"""Any finite MDP, given as a transition table, at compiled speed."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space, spaces

from sbq_torch.errors import InputError, number, whole
from sbq_torch.jit import inline, unsigned
from sbq_torch.spaces.actions import MAX_ACTIONS
from sbq_torch.streams import uniform
from sbq_torch.tasks.arrays import SLACK, model_from_arrays, start_chances
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.model import FiniteModel

from . import drawing

_OUTCOME = np.dtype([("chance", "f8"), ("reward", "f8"), ("next_state", "u4"), ("terminated", "?")], align=True)


class Params(NamedTuple):
    observations: np.ndarray
    first: np.ndarray  # [state, action] -> its first outcome
    outcomes: np.ndarray  # with chances added up within each pair, the last being exactly 1
    start: np.ndarray  # chances, added up
    start_guide: np.ndarray  # where in `start` to begin looking, by equal shares of [0, 1)
    reward_decay: float


class MaskedParams(NamedTuple):
    table: Params
    allowed: np.ndarray


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    draw = uniform(stream)
    chosen = params.start_guide[int(draw * len(params.start_guide))]
    while draw >= params.start[chosen]:
        chosen += 1
    state[0], state[1] = chosen, 0


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    entry = unsigned(params.first[unsigned(state[0]), unsigned(action)])
    if params.outcomes[entry].chance < 1.0:
        draw = uniform(stream)
        while draw >= params.outcomes[entry].chance:
            entry += unsigned(1)
    outcome = params.outcomes[entry]
    state[0] = outcome.next_state
    state[1] += 1
    return outcome.reward * (1.0 - params.reward_decay * state[1]), outcome.terminated


@inline
def observe(params: Params, state: np.ndarray, obs: np.ndarray) -> None:
    row = unsigned(state[0])
    for axis in range(len(obs)):
        obs[axis] = params.observations[row, axis]


@inline
def mask(params: MaskedParams, state: np.ndarray, out: np.ndarray) -> None:
    row = unsigned(state[0])
    for action in range(len(out)):
        out[action] = params.allowed[row, action]


_MASKED = Dynamics(
    inline(lambda params, state, stream: reset(params.table, state, stream)),
    inline(lambda params, state, action, stream: step(params.table, state, action, stream)),
    inline(lambda params, state, obs: observe(params.table, state, obs)),
    mask,
)


class TableEnv(CompiledEnv):
    """`table[state][action]` lists (probability, next state, reward, terminated), like a toy-text task's `P`.

    An action that a state leaves out, or lists with no outcomes, is forbidden there. A terminal state needs no actions.

    start: one state, or a chance for each.
    factors: sizes whose product is the number of states. The observation is then the state's digits, last fastest,
        which gives broadcasting agents a structure to use.
    """

    dynamics = Dynamics(reset, step, observe)

    def __init__(
        self,
        table: Mapping[int, Any] | Sequence[Any],
        start: int | Sequence[float] | np.ndarray = 0,
        *,
        factors: Sequence[int] | None = None,
        max_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self._shape(read_table(table, start), factors, max_steps, render_mode)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        start: int | Sequence[float] | np.ndarray = 0,
        *,
        factors: Sequence[int] | None = None,
        max_steps: int | None = None,
        render_mode: str | None = None,
    ) -> Self:
        """From NumPy or SciPy arrays, in the forms that `model_from_arrays` takes."""
        env = cls.__new__(cls)
        env._shape(model_from_arrays(transitions, rewards, start), factors, max_steps, render_mode)
        return env

    def _shape(
        self, model: FiniteModel, factors: Sequence[int] | None, max_steps: int | None, render_mode: str | None
    ) -> None:
        model.max_steps = None if max_steps is None else whole("max_steps", max_steps, 1)
        states = model.shape[0]
        space: Space = spaces.Discrete(states)
        if factors is not None:
            sizes = [whole("a factor's size", size, 1) for size in factors]
            if math.prod(sizes) != states:
                raise InputError(f"factors {sizes} make {math.prod(sizes):,} states, but the table has {states:,}")
            space, model.observations = (
                spaces.MultiDiscrete(sizes),
                np.column_stack(np.unravel_index(range(states), sizes)),
            )
        self._adopt(model, space, render_mode)

    @classmethod
    def from_model(cls, model: FiniteModel, observation_space: Space, render_mode: str | None = None) -> Self:
        env = cls.__new__(cls)
        env._adopt(model, observation_space, render_mode)
        return env

    def _adopt(self, model: FiniteModel, space: Space, render_mode: str | None) -> None:
        self._model = model
        outcomes = np.zeros(len(model.probability), dtype=_OUTCOME)
        outcomes["chance"], outcomes["reward"] = model.probability, model.reward
        outcomes["next_state"], outcomes["terminated"] = model.next_state, model.terminated
        firsts, counts = model.offsets[:-1], np.diff(model.offsets)
        for place in range(1, counts.max()):
            later = firsts[counts > place] + place
            outcomes["chance"][later] += outcomes["chance"][later - 1]
        outcomes["chance"][model.offsets[1:][counts > 0] - 1] = 1.0
        start = np.cumsum(model.start)
        start /= start[-1]
        guide = np.searchsorted(start, np.arange(4 * len(start)) / (4 * len(start)), side="right")
        observations = np.ascontiguousarray(model.observations.reshape(len(start), -1), dtype=np.int32)
        first = np.minimum(firsts, len(outcomes) - 1).reshape(model.shape).astype(np.uint32)
        params: Any = Params(observations, first, outcomes, start, guide, float(model.reward_decay))
        if not model.allowed[model.allowed.any(axis=1)].all():
            self.dynamics, params = _MASKED, MaskedParams(params, model.allowed)
        super().__init__(
            space,
            spaces.Discrete(model.shape[1]),
            state=np.zeros(2, dtype=np.int64),  # the table's state, and the steps taken
            params=params,
            max_steps=model.max_steps,
            render_mode=render_mode,
        )

    def finite_model(self) -> FiniteModel:
        if self._model.max_steps != self.max_steps:
            self._model = dataclasses.replace(self._model, max_steps=self.max_steps, _solved={})
        return self._model

    def draw(self) -> np.ndarray:
        """A row per factor, with a mark at its present value."""
        obs = np.ravel(self._model.observations[self.state[0]])
        canvas = drawing.Canvas(9, len(obs))
        for axis, (value, size) in enumerate(zip(obs, self.axes.high + 1, strict=True)):
            canvas.box(0.2, axis + 0.2, drawing.GREY, 7, 0.6)
            canvas.box(0.2 + 7 * value / size, axis + 0.2, drawing.BLUE, max(7 / size, 0.1), 0.6)
            canvas.text(8.1, axis + 0.5, str(value))
        return canvas.pixels()


def _actions_of(table: Any, state: int) -> dict[int, Any]:
    """A state's lists of outcomes, by action, for the actions that have any."""
    try:
        row = table[state]
        listed = dict(row.items() if isinstance(row, Mapping) else enumerate(row))
        return {whole(f"an action of state {state}", key, 0, MAX_ACTIONS - 1): listed[key] or () for key in listed}
    except (LookupError, TypeError):
        raise InputError(f"the table has no list at state {state}; number the states from 0, with no gaps") from None


def read_table(table: Any, start: Any) -> FiniteModel:
    rows = [_actions_of(table, state) for state in range(max(len(table), 1))]
    actions, states = 1 + max(max(row, default=0) for row in rows), len(rows)
    outcomes: list[tuple[float, int, float, bool]] = []
    offsets = [0]
    for state, row in enumerate(rows):
        for action in range(actions):
            place, given = f"state {state}, action {action}", row.get(action, ())
            if not isinstance(given, list | tuple):
                raise InputError(f"the table has no list at {place}, but {given!r:.60}")
            listed = [_outcome(outcome, place, states) for outcome in given]
            total = sum(outcome[0] for outcome in listed)
            if listed and abs(total - 1) > SLACK:
                raise InputError(f"the probabilities at {place} add up to {total:g}, not 1")
            outcomes += [(chance / total, *rest) for chance, *rest in listed if chance]  # type: ignore[misc]
            offsets.append(len(outcomes))
    chances = start_chances(start, states)
    entered = {*np.flatnonzero(chances), *(next_state for _, next_state, _, ended in outcomes if not ended)}
    for state in sorted(state for state in entered if not any(rows[state].values()))[:1]:
        raise InputError(
            f"state {state} has no allowed action, yet an episode can start or go on there; "
            "give it an action, or mark the outcomes that lead to it as terminated"
        )
    odds, next_states, rewards, ended = map(np.array, zip(*outcomes, strict=True))
    return FiniteModel(np.arange(states), chances, np.array(offsets), odds, next_states, rewards, ended)


def _outcome(outcome: Any, place: str, states: int) -> tuple[float, int, float, bool]:
    if not isinstance(outcome, list | tuple) or len(outcome) != 4 or outcome[3] not in (True, False):
        raise InputError(f"an outcome at {place} is {outcome!r:.60}, not (probability, next state, reward, terminated)")
    return (
        number(f"a probability at {place}", outcome[0], 0, 1 + SLACK),
        whole(f"a next state at {place}", outcome[1], 0, states - 1),
        number(f"a reward at {place}", outcome[2]),
        bool(outcome[3]),
    )
