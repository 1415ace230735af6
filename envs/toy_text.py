"""Gymnasium's toy-text tasks, with their natural factors and as compiled tables."""

import functools
import math
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from sbq_torch.errors import InputError, flag, whole
from sbq_torch.spaces.metric import Metric
from sbq_torch.tasks.layers import NEUTRAL_WRAPPERS, layers, time_limit
from sbq_torch.tasks.protocols import GridView

from .table import TableEnv

_ARROWS: dict[type, Any] = {
    TaxiEnv: ((1, 0), (-1, 0), (0, 1), (0, -1), None, None),
    FrozenLakeEnv: ((0, -1), (1, 0), (0, 1), (-1, 0)),
    CliffWalkingEnv: ((-1, 0), (0, 1), (1, 0), (0, -1)),
}


@runtime_checkable
class _HasTable(Protocol):
    P: Any
    initial_state_distrib: Any


def _factor_sizes(inner: Any) -> tuple[int, ...] | None:
    """Row and column; for Taxi also the passenger's place and the destination."""
    if isinstance(inner, TaxiEnv):
        return (5, 5, 5, 4)
    if isinstance(inner, FrozenLakeEnv):
        return (inner.nrow, inner.ncol)
    return inner.shape if isinstance(inner, CliffWalkingEnv) else None


class Unravelled(gymnasium.ObservationWrapper, gymnasium.utils.RecordConstructorArgs):
    """Shows a Discrete state as its digits, last fastest."""

    def __init__(self, env: gymnasium.Env, sizes: tuple[int, ...]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, sizes=sizes)
        gymnasium.ObservationWrapper.__init__(self, env)
        self.observation_space = spaces.MultiDiscrete(list(sizes))
        self._digits = np.column_stack(np.unravel_index(range(math.prod(sizes)), sizes))

    def observation(self, observation: int) -> np.ndarray:
        return self._digits[observation].copy()


def with_factors(env: gymnasium.Env) -> gymnasium.Env:
    """Show Taxi, FrozenLake or CliffWalking by its factors. Any other environment is returned as it is."""
    sizes = _factor_sizes(env.unwrapped)
    return Unravelled(env, sizes) if sizes and env.observation_space == spaces.Discrete(math.prod(sizes)) else env


def _obstacle(env: Any) -> str | None:
    """Why a table would not do what this environment does."""
    inner = env.unwrapped
    if not isinstance(inner, _HasTable):
        return "it has no P and initial_state_distrib; call TableEnv(table, start) instead"
    if getattr(inner, "fickle_passenger", False):
        return "a fickle passenger changes destination by a hidden flag that the table does not hold"
    for base in _ARROWS:
        if isinstance(inner, base) and (type(inner).step is not base.step or type(inner).reset is not base.reset):  # type: ignore[attr-defined]
            return "it overrides step or reset, which the table knows nothing of"
    for layer in layers(env)[:-1]:
        if type(layer) not in NEUTRAL_WRAPPERS:
            return f"the table knows nothing of its {type(layer).__name__} wrapper"
    return None


class ToyText(TableEnv):
    """One of Gymnasium's own tasks as a table, drawn by the original."""

    def __init__(self, env: Any, masks: bool = False) -> None:
        if obstacle := _obstacle(env):
            raise InputError(f"{type(env.unwrapped).__name__} cannot run as a table: {obstacle}")
        inner = env.unwrapped
        table = inner.P
        if masks:
            allowed = {state: inner.action_mask(state) for state in table}
            table = [{key: row[key] for key in row if allowed[state][key]} for state, row in sorted(table.items())]
        super().__init__(
            table,
            inner.initial_state_distrib,
            factors=_factor_sizes(inner),
            max_steps=time_limit(env),
            render_mode=env.render_mode,
        )
        self._kind: Any = type(inner)
        self._map: Any = getattr(inner, "desc", None)
        self.metric = Metric("manhattan", (1, 1, math.inf, math.inf)[: self.axes.size])

    def grid_view(self) -> GridView | None:
        """For Taxi: fetching a passenger from the first stand."""
        if self._kind not in _ARROWS:
            return None
        is_open = np.full(self.axes.high[:2].astype(int) + 1, True)
        rest = np.tile((0, 1)[: self.axes.size - 2], (is_open.size, 1))
        return GridView(np.hstack([np.argwhere(is_open), rest]), is_open, _ARROWS[self._kind])

    def draw(self) -> np.ndarray:
        if self._kind not in _ARROWS:
            return super().draw()
        lake = tuple(row.tobytes().decode() for row in self._map) if self._kind is FrozenLakeEnv else None
        original = _original(self._kind, lake)
        original.s = int(self.state[0])
        return original.render()


@functools.cache
def _original(kind: Any, lake: tuple[str, ...] | None) -> Any:
    """Kept apart from the table, since its pygame surfaces cannot be copied."""
    env = kind(render_mode="rgb_array", **({"desc": list(lake)} if lake else {}))
    env.reset(seed=0)
    return env


def from_toy_text(env: gymnasium.Env) -> TableEnv:
    """Compile an environment that has `P` and `initial_state_distrib`, refusing what a table cannot express."""
    return ToyText(env)


def as_table_if_possible(env: gymnasium.Env) -> gymnasium.Env:
    possible = type(env.unwrapped) in _ARROWS and not _obstacle(env) and env.render_mode in (None, "rgb_array")
    return ToyText(env) if possible else env


def taxi(is_rainy: bool = False, max_steps: int = 200, render_mode: str | None = None, masks: bool = False) -> TableEnv:
    """Gymnasium's Taxi-v4. Observation: row, column, the passenger's stand (4 is aboard), the destination.

    `masks` forbids the actions that would change nothing. The paper's task has none.
    """
    rainy, cap = flag("is_rainy", is_rainy), whole("max_steps", max_steps, 1)
    env = gymnasium.make("Taxi-v4", is_rainy=rainy, max_episode_steps=cap, render_mode=render_mode)
    return ToyText(env, flag("masks", masks))


taxi.metadata = TableEnv.metadata  # type: ignore[attr-defined]
