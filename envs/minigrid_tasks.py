"""MiniGrid's navigation and key-and-door tasks, observed as factors.

Observation: row, column and heading (east, south, west, north), then whatever a reset or an action can change:

    DoorKey, Unlock     key held, door (1 shut or locked, 2 open), key row, key column, door row, door column
    LavaGap             goal row, goal column, gap row, gap column
    Empty, DistShift    nothing more
    FourRooms           goal row, goal column, the four doorways (north, south, west, east)
    Crossing            the opening in each even column, then in each even row, or 0 where there is no barrier

A held key is at (height, width). Actions: left, right, forward, and with a key also pick up and toggle. With no
action to drop the key, the observation holds all that matters but the clock that scales the reward.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from minigrid import envs as tasks
from minigrid.core.actions import Actions

from sbq_torch.errors import InputError, flag, whole
from sbq_torch.spaces.metric import ANY, Metric
from sbq_torch.tasks.layers import layers
from sbq_torch.tasks.model import FiniteModel

from .table import TableEnv

_ACTIONS = (Actions.left, Actions.right, Actions.forward, Actions.pickup, Actions.toggle)
_MAX_MODELLED_LAVAGAP = 9


def _find(env: Any, kind: str) -> tuple[Any, int, int]:
    return next((cell, *divmod(at, env.width)) for at, cell in enumerate(env.grid.grid) if cell and cell.type == kind)


def _openings(cells: list[Any]) -> list[int]:
    return [place for place, cell in enumerate(cells) if cell is None or cell.type == "goal"]


def _row(env: Any, row: int) -> list[Any]:
    return env.grid.grid[row * env.width : (row + 1) * env.width]


def _column(env: Any, column: int) -> list[Any]:
    return env.grid.grid[column :: env.width]


def _lava_gap(env: Any) -> list[int]:
    return [*env.goal_pos[::-1], *env.gap_pos[::-1]]


def _four_rooms(env: Any) -> list[int]:
    doorways = _openings(_column(env, env.width // 2)) + _openings(_row(env, env.height // 2))
    if len(doorways) != 4:
        raise InputError("FourRooms has its agent or goal placed in a wall, which its factors cannot describe")
    return [*_find(env, "goal")[1:], *doorways]


def _crossing(env: Any) -> list[int]:
    lines = [line(env, at) for line in (_column, _row) for at in range(2, env.width - 2, 2)]
    return [openings[0] if len(openings) == 1 else 0 for openings in map(_openings, lines)]


def _fixed(env: Any) -> list[int]:
    return []


def known_layouts(env: Any) -> dict[type, tuple[list[int], Callable[[Any], list[int]] | None]]:
    """By task: the sizes of the factors after the pose, and what reads them after a reset (None if there is a key)."""
    height, width = env.height, env.width
    return {
        tasks.DoorKeyEnv: ([2, 3, height + 1, width + 1, height + 1, width + 1], None),
        tasks.UnlockEnv: ([2, 3, height + 1, width + 1, height + 1, width + 1], None),
        tasks.LavaGapEnv: ([height, width, height + 1, width + 1], _lava_gap),
        tasks.EmptyEnv: ([], _fixed),
        tasks.DistShiftEnv: ([], _fixed),
        tasks.FourRoomsEnv: ([height, width, height, height, width, width], _four_rooms),
        tasks.CrossingEnv: ([width] * (2 * len(range(2, width - 2, 2))), _crossing),
    }


def _no_image() -> None:
    pass


def without_image(env: gymnasium.Env) -> Any:
    """The task itself, which no longer builds its image. That is 90% of a step."""
    for layer in layers(env)[:-1]:
        if type(layer) not in (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker):
            raise InputError(
                f"put {type(layer).__name__} outside the factored MiniGrid, which builds no image for it to read; "
                "MiniGrid's own step cap is max_steps"
            )
    inner: Any = env.unwrapped
    inner.gen_obs = _no_image
    return inner


class FactoredMiniGrid(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Replaces the image of a task in `known_layouts` by factors."""

    def __init__(self, env: gymnasium.Env) -> None:
        inner = without_image(env)
        sizes, self._read_layout = known_layouts(inner)[type(inner)]
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, inner)
        self.observation_space = spaces.MultiDiscrete([inner.height, inner.width, 4, *sizes])
        self._moves = dict(enumerate(_ACTIONS[: 3 if self._read_layout else 5]))
        self.action_space = spaces.Discrete(len(self._moves))
        self._factors: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        if self._read_layout:
            layout = self._read_layout(self.env)
        else:
            self._door, *door = _find(self.env, "door")
            layout = [0, 1, *_find(self.env, "key")[1:], *door]
        self._factors = np.array([0, 0, 0, *layout], dtype=np.int64)
        return self._observe(self.env), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._factors is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        move = self._moves.get(action if type(action) is int else np.asarray(action).item())
        if move is None:
            raise InputError(f"action {action!r} is outside {self.action_space}")
        env: Any = self.env
        _, reward, terminated, truncated, info = env.step(move)
        if move > Actions.forward and env.carrying:
            self._factors[3:7] = 1, 1 + self._door.is_open, env.height, env.width
        return self._observe(env), float(reward), terminated, truncated, info

    def _observe(self, env: Any) -> np.ndarray:
        factors = self._factors
        (factors[1], factors[0]), factors[2] = env.agent_pos, env.agent_dir
        return factors.copy()


class _PaperTask(FactoredMiniGrid):
    """DoorKey or LavaGap, with the paper's metric and, where the starts are few and equally likely, a model."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._key: tuple[Any, int, int] = (type(env.unwrapped), env.unwrapped.width, env.unwrapped.max_steps)

    @property
    def metric(self) -> Metric:
        task, size, _ = self._key
        return Metric("hamming") if task is tasks.DoorKeyEnv else _lava_gap_metric(size)

    def finite_model(self) -> FiniteModel | None:
        task, size, _ = self._key
        if task is tasks.DoorKeyEnv:
            return _explore(*self._key, starts=48) if size == 5 else None
        return _explore(*self._key, starts=(size - 4) * (size - 2)) if size <= _MAX_MODELLED_LAVAGAP else None


def _lava_gap_metric(size: int) -> Metric:
    """Manhattan on position, plus 1 for any other heading; the same goal and gap; no wall or lava cells."""
    edges, inside = (0, size - 1), range(1, size - 1)
    walls = [(row, ANY) for row in edges] + [(row, column) for row in inside for column in edges]
    excluded = [(*wall, *[ANY] * 5) for wall in walls]
    for column in range(2, size - 2):
        excluded += [(row, column, ANY, ANY, ANY, gap, column) for gap in inside for row in inside if row != gap]
    tables = [None, None, (1 - np.eye(4)).tolist(), *[None] * 4]
    return Metric("manhattan", [1, 1, 1, *[math.inf] * 4], tables, excluded)


@functools.cache
def _explore(task: type, size: int, max_steps: int, starts: int) -> FiniteModel:
    """Find every state by playing the real task: each is reached again from its seed and actions."""
    env = FactoredMiniGrid(task(size=size, max_steps=10**9))
    routes: dict[tuple[int, ...], tuple[int, ...] | None] = {}
    for seed in range(100 * starts):
        routes.setdefault(tuple(env.reset(seed=seed)[0]), (seed,))
        if len(routes) == starts:
            break
    states, outcomes = list(routes), []
    for state in states:  # which grows as it is read
        route, here = routes[state], False
        for action in env._moves:
            if route is None:
                outcomes.append((state, 0.0, True))
                continue
            if not here:
                env.reset(seed=route[0])
                for earlier in route[1:]:
                    env.step(earlier)
            obs, reward, terminated, _, _ = env.step(action)
            reached, here = tuple(obs), tuple(obs) == state
            if reached not in routes:
                routes[reached] = None if terminated else (*route, action)
                states.append(reached)
            outcomes.append((reached, float(reward > 0), terminated))
    numbers = {state: number for number, state in enumerate(states)}
    reached_states, rewards, ended = zip(*outcomes, strict=True)
    return FiniteModel(
        observations=np.array(states),
        start=(np.arange(len(states)) < starts) / starts,
        offsets=np.arange(len(outcomes) + 1),
        probability=np.ones(len(outcomes)),
        next_state=np.array([numbers[state] for state in reached_states]),
        reward=np.array(rewards),
        terminated=np.array(ended),
        max_steps=max_steps,
        reward_decay=0.9 / max_steps,
    )


def _make(task: type, size: int, max_steps: int | None, compiled: bool, render_mode: str | None) -> gymnasium.Env:
    cap = None if max_steps is None else whole("max_steps", max_steps, 1)
    env = _PaperTask(task(size=whole("size", size, 5, 64), max_steps=cap, render_mode=render_mode))
    if not flag("compiled", compiled):
        return env
    model = env.finite_model()
    if model is None:
        raise InputError(f"size {size} has no exact model, so it cannot be compiled; leave out compiled")
    table = TableEnv.from_model(model, env.observation_space, render_mode)
    table.metric = env.metric
    return table


def doorkey(
    size: int = 5, max_steps: int | None = None, compiled: bool = False, render_mode: str | None = None
) -> gymnasium.Env:
    """Fetch the key, open the door and reach the goal. `compiled` gives the same MDP as a table."""
    return _make(tasks.DoorKeyEnv, size, max_steps, compiled, render_mode)


def lavagap(
    size: int = 7, max_steps: int | None = None, compiled: bool = False, render_mode: str | None = None
) -> gymnasium.Env:
    """Reach the goal through the gap in a wall of lava. `compiled` gives the same MDP as a table."""
    return _make(tasks.LavaGapEnv, size, max_steps, compiled, render_mode)


doorkey.metadata = lavagap.metadata = TableEnv.metadata  # type: ignore[attr-defined]
