"""Walk to one of several goals on a map.

Observation: row, column, which goal, and for DangerMaze which map. Actions: up, down, left, right; a wall or the
border leaves the agent in place. With chance `slip` the action is redrawn from all four. The goal and the map are
uniform, and the start is uniform over the other open cells. Maps are text: "." open, "#" wall, "x" danger.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from gymnasium import spaces

from sbq_torch.errors import InputError, flag, number
from sbq_torch.jit import inline
from sbq_torch.spaces.metric import ANY, Metric
from sbq_torch.streams import below, uniform
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.enumeration import all_states
from sbq_torch.tasks.model import FiniteModel
from sbq_torch.tasks.protocols import GridView

from . import drawing
from .task import MAX_MODEL_ENTRIES, once_per_task, successors

SYMBOLS = ".#x"
OPEN, WALL, DANGER = range(3)
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
Map = str | Sequence[str]

MAZES = (
    "........ .##..#.. ..x..#.. .##..... ..x.#... ....#.x. ..#..x.. ........",
    "........ ...#.x.. .#.#..#. ...x..#. .#...x.. .#..#... ..x.#... ........",
    "........ .#....#. .#...x.. ...##... .x..#... ..#..x.. ..#x..#. ........",
)
ROOMS = ".....#.... .......... .....#.... .....#.... .....#.... #.######.# .....#.... .....#.... .......... .....#...."


class Params(NamedTuple):
    cells: np.ndarray  # [map, row, column]
    goals: np.ndarray  # [goal, (row, column)]
    slip: float
    goal_reward: float
    danger_reward: float
    bump_reward: float
    step_reward: float
    deadly: bool


@inline
def at_goal(params: Params, state: np.ndarray) -> bool:
    return state[0] == params.goals[state[2], 0] and state[1] == params.goals[state[2], 1]


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    maps, rows, columns = params.cells.shape
    state[2], state[3] = below(stream, len(params.goals)), below(stream, maps)
    while True:
        state[0], state[1] = below(stream, rows), below(stream, columns)
        if params.cells[state[3], state[0], state[1]] != WALL and not at_goal(params, state):
            return


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    if uniform(stream) < params.slip:
        action = below(stream, 4)
    _, rows, columns = params.cells.shape
    row, column = state[0] + (action == 1) - (action == 0), state[1] + (action == 3) - (action == 2)
    moves = 0 <= row < rows and 0 <= column < columns and params.cells[state[3], row, column] != WALL
    if moves:
        state[0], state[1] = row, column
    if at_goal(params, state):
        return params.goal_reward, True
    if params.cells[state[3], state[0], state[1]] == DANGER:
        return params.danger_reward, params.deadly
    return params.step_reward if moves else params.bump_reward, False


def parse_map(text: Map, name: str) -> np.ndarray:
    """Read rows that are separated by white space, or listed."""
    rows = text.lstrip("\ufeff").split() if isinstance(text, str) else text
    if not isinstance(rows, list | tuple) or not rows or not all(isinstance(row, str) and row for row in rows):
        raise InputError(f"{name} must be rows of text, such as ['..#', '.x.'], not {text!r:.60}")
    for row, line in enumerate(rows):
        if len(line) != len(rows[0]):
            raise InputError(f"{name}, row {row} has {len(line)} cells, but row 0 has {len(rows[0])}")
        for column, symbol in enumerate(line):
            if symbol not in SYMBOLS:
                raise InputError(f"{name}, row {row}, column {column} is {symbol!r}; use '.', '#' or 'x'")
    return np.array([[SYMBOLS.index(symbol) for symbol in line] for line in rows], dtype=np.int8)


def _parse_goals(goals: Sequence[Sequence[int]] | None, cells: np.ndarray) -> np.ndarray:
    _, rows, columns = cells.shape
    corners = dict.fromkeys([(0, 0), (0, columns - 1), (rows - 1, 0), (rows - 1, columns - 1)])
    goals = list(corners) if goals is None else goals
    if not isinstance(goals, list | tuple) or not goals:
        raise InputError(f"goals must be a list of (row, column) pairs, not {goals!r}")
    for index, goal in enumerate(goals):
        if np.shape(goal) != (2,) or goal[0] not in range(rows) or goal[1] not in range(columns):
            raise InputError(f"goal {index} ({goal!r}) is not a (row, column) on the {rows} by {columns} map")
        for layout, passable in enumerate(cells != WALL):
            regions, place = scipy.ndimage.label(passable)[0], (int(goal[0]), int(goal[1]))
            if not passable[place]:
                raise InputError(f"goal {index} at {place} is a wall in map {layout}; open the cell or pass goals")
            if passable.sum() < 2:
                raise InputError(f"map {layout} has no open cell to start from")
            for row, column in np.argwhere(passable & (regions != regions[place]))[:1]:
                raise InputError(f"map {layout}, row {row}, column {column} is walled off from goal {index}")
    return np.array(goals, dtype=np.int64)


class GridWorld(CompiledEnv):
    """The goals default to the corners. One reward applies per step: goal, else danger, else bump, else step."""

    dynamics = Dynamics(reset, step)

    def __init__(
        self,
        maps: Sequence[Map],
        goals: Sequence[Sequence[int]] | None,
        slip: float,
        rewards: dict[str, float],
        deadly: bool,
        observes_map: bool,
        max_steps: int | None,
        render_mode: str | None,
    ) -> None:
        if not isinstance(maps, list | tuple) or not maps:
            raise InputError(f"maps must be a list of maps, not {maps!r:.60}")
        parsed = [parse_map(text, f"map {layout}") for layout, text in enumerate(maps)]
        for layout, grid in enumerate(parsed):
            if grid.shape != parsed[0].shape:
                raise InputError(f"map {layout} has shape {grid.shape}, but map 0 has {parsed[0].shape}")
        cells = np.stack(parsed)
        places = _parse_goals(goals, cells)
        self._sizes = (*cells.shape[1:], len(places), len(cells))
        amounts = {name: number(name, reward) for name, reward in rewards.items()}
        super().__init__(
            spaces.MultiDiscrete(list(self._sizes[: 3 + observes_map])),
            spaces.Discrete(4),
            state=np.zeros(4, dtype=np.int64),
            params=Params(cells, places, number("slip", slip, 0, 1), **amounts, deadly=flag("deadly", deadly)),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    @property
    def metric(self) -> Metric:
        """Manhattan distance between open cells, for the same goal and map."""
        size, walls = self.axes.size, np.argwhere(self.params.cells == WALL).tolist()
        excluded = [(row, column, ANY, layout)[:size] for layout, row, column in walls]
        return Metric("manhattan", (1, 1, math.inf, math.inf)[:size], excluded=excluded)

    @once_per_task
    def finite_model(self) -> FiniteModel | None:
        params = self.params
        if math.prod(self._sizes) * 16 > MAX_MODEL_ENTRIES:
            return None
        states = all_states(*self._sizes)
        states = states[params.cells[states[:, 3], states[:, 0], states[:, 1]] != WALL]
        choices = (params.cells != WALL).sum(axis=(1, 2)) - 1
        start = (states[:, :2] != params.goals[states[:, 2]]).any(axis=1) / choices[states[:, 3]]
        slips = (1 - params.slip) * np.eye(4) + params.slip / 4
        return successors(self, params._replace(slip=0.0), states).model(self, start, slips)

    def grid_view(self) -> GridView:
        """The first goal on the first map."""
        is_open = self.params.cells[0] != WALL
        return GridView(np.pad(np.argwhere(is_open), ((0, 0), (0, self.axes.size - 2))), is_open, MOVES)

    def draw(self) -> np.ndarray:
        row, column, goal, layout = self.state
        canvas = drawing.Canvas(self._sizes[1], self._sizes[0], 32)
        for (y, x), kind in np.ndenumerate(self.params.cells[layout]):
            canvas.box(x, y, (drawing.PAPER, drawing.DARK, drawing.RED)[kind])
        canvas.box(self.params.goals[goal, 1], self.params.goals[goal, 0], drawing.GREEN)
        canvas.disc((column + 0.5, row + 0.5), 0.32, drawing.BLUE)
        return canvas.pixels()


class DangerMaze(GridWorld):
    """Several maps with costly cells, which end the episode only if `deadly`."""

    def __init__(
        self,
        maps: Sequence[Map] = MAZES,
        goals: Sequence[Sequence[int]] | None = None,
        slip: float = 0.0,
        goal_reward: float = 20.0,
        danger_reward: float = -10.0,
        step_reward: float = -1.0,
        deadly: bool = False,
        max_steps: int | None = 150,
        render_mode: str | None = None,
    ) -> None:
        rewards = dict(goal_reward=goal_reward, danger_reward=danger_reward, step_reward=step_reward)
        super().__init__(
            maps, goals, slip, rewards | {"bump_reward": step_reward}, deadly, True, max_steps, render_mode
        )


class FourRoom(GridWorld):
    """One slippery map, where bumping costs more than walking."""

    def __init__(
        self,
        map: Map = ROOMS,
        goals: Sequence[Sequence[int]] | None = None,
        slip: float = 0.1,
        goal_reward: float = 10.0,
        bump_reward: float = -1.0,
        step_reward: float = -0.1,
        danger_reward: float = -10.0,
        max_steps: int | None = 150,
        render_mode: str | None = None,
    ) -> None:
        rewards = dict(goal_reward=goal_reward, danger_reward=danger_reward, step_reward=step_reward)
        super().__init__(
            [map], goals, slip, rewards | {"bump_reward": bump_reward}, False, False, max_steps, render_mode
        )
