"""Turn off every light.

Observation: one bit per cell, row by row. Action a presses cell a, which inverts it and its edge neighbours; with
chance `slip` another cell is pressed instead. A dark board pays 1 and terminates; other steps pay 0. The start is
`scramble` uniform presses on a dark board, redrawn if it ends dark.
"""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import number, whole
from sbq_torch.jit import inline
from sbq_torch.spaces.metric import Metric
from sbq_torch.streams import below, uniform
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.model import FiniteModel

from . import drawing
from .task import MAX_MODEL_ENTRIES, once_per_task, successors


class Params(NamedTuple):
    presses: np.ndarray  # the cells that each press inverts; like the state, bit i is cell i
    slip: float
    scramble: int


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    state[0] = 0
    while not state[0]:
        for _ in range(params.scramble):
            state[0] ^= params.presses[below(stream, len(params.presses))]


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    cells = len(params.presses)
    if uniform(stream) < params.slip:
        action = (action + 1 + below(stream, cells - 1)) % cells
    state[0] ^= params.presses[action]
    return 0.0 if state[0] else 1.0, state[0] == 0


@inline
def observe(params: Params, state: np.ndarray, obs: np.ndarray) -> None:
    board = state[0]
    for cell in range(len(obs)):
        obs[cell] = board >> cell & 1


class LightsOut(CompiledEnv):
    """Turn off every light.

    A board of `size` by `size` cells. `scramble` defaults to the number of cells.
    """

    dynamics = Dynamics(reset, step, observe)
    metric = Metric("hamming")

    def __init__(
        self,
        size: int = 4,
        slip: float = 0.05,
        scramble: int | None = None,
        max_steps: int | None = 70,
        render_mode: str | None = None,
    ) -> None:
        self.size = whole("size", size, 2, 7)
        rows, columns = np.divmod(np.arange(self.size**2), self.size)
        inverts = np.abs(rows[:, None] - rows) + np.abs(columns[:, None] - columns) <= 1
        scramble = len(rows) if scramble is None else whole("scramble", scramble, 1, 10_000)
        super().__init__(
            spaces.MultiDiscrete([2] * len(rows)),
            spaces.Discrete(len(rows)),
            state=np.zeros(1, dtype=np.int64),
            params=Params(inverts @ (1 << np.arange(len(rows))), number("slip", slip, 0, 1), scramble),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    @once_per_task
    def finite_model(self) -> FiniteModel | None:
        params, cells = self.params, self.size**2
        boards = np.zeros(1, dtype=np.int64)
        for press in params.presses:
            boards = np.union1d(boards, boards ^ press)
            if len(boards) * cells**2 > MAX_MODEL_ENTRIES:
                return None
        moves = successors(self, params._replace(slip=0.0), boards[:, None])
        start = (boards == 0).astype(float)
        for _ in range(params.scramble):
            start = start[moves.next_state].mean(axis=1)  # a press undoes itself, so sources equal successors
        slips = np.where(np.eye(cells, dtype=bool), 1 - params.slip, params.slip / (cells - 1))
        return moves._replace(states=boards[:, None] >> np.arange(cells) & 1).model(self, start * (boards != 0), slips)

    def draw(self) -> np.ndarray:
        canvas = drawing.Canvas(self.size, self.size, 56)
        for cell in range(self.size**2):
            canvas.box(
                cell % self.size, cell // self.size, drawing.YELLOW if self.state[0] >> cell & 1 else drawing.DARK
            )
        return canvas.pixels()
