"""Schedule a server that two classes of job share (the criss-cross network, as in Dai and Gluzman 2022).

Two streams of jobs reach station 1. A direct job leaves once it is served there, and an onward job then queues at
station 2. Observation: the onward and direct jobs at station 1, and the jobs at station 2. Action 0 has station 1 serve
onward jobs, and action 1 direct ones; it idles if there is none of that class. A step is one event of the uniformised
process, and its reward is minus the number of jobs. An arrival at a queue of `max_queue` is turned away, and station 1
is blocked while station 2 is full. It starts empty.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import number, whole
from sbq_torch.jit import inline
from sbq_torch.streams import choose
from sbq_torch.tasks.compiled import Dynamics

from . import drawing
from .operations import OperationsTask, empty

ONWARD, DIRECT, SECOND = range(3)  # the queues; the first two also number the actions, and the events of their arrivals
FIRST_SERVES, SECOND_SERVES = 2, 3


class Params(NamedTuple):
    events: np.ndarray  # their chances
    holding_cost: float
    max_queue: int


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    cost, event = params.holding_cost * state.sum(), choose(stream, params.events)
    if event < FIRST_SERVES:
        state[event] = min(state[event] + 1, params.max_queue)
    elif event == SECOND_SERVES:
        state[SECOND] = max(state[SECOND] - 1, 0)
    elif action == DIRECT:
        state[DIRECT] = max(state[DIRECT] - 1, 0)
    elif state[ONWARD] and state[SECOND] < params.max_queue:
        state[ONWARD], state[SECOND] = state[ONWARD] - 1, state[SECOND] + 1
    return -cost, False


@inline
def priority(params: Params, state: np.ndarray, knobs: np.ndarray) -> int:
    """Serve direct jobs first, unless station 2 has fewer jobs than a safety stock."""
    return ONWARD if state[ONWARD] and (state[SECOND] < knobs[0] or not state[DIRECT]) else DIRECT


class CrissCross(OperationsTask):
    """Choose which of two queues a station serves.

    `arrival` is the rate of each stream, and `first_service` and `second_service` are those of the stations.
    """

    dynamics, rule = Dynamics(empty, step), staticmethod(priority)
    factor_names = ("onward", "direct", "station 2")

    def __init__(
        self,
        arrival: float = 0.6,
        first_service: float = 2.0,
        second_service: float = 1.0,
        holding_cost: float = 1.0,
        max_queue: int = 20,
        max_steps: int | None = 1000,
        render_mode: str | None = None,
    ) -> None:
        given = {"arrival": arrival, "first_service": first_service, "second_service": second_service}
        arrival, *services = (number(name, rate, 0, above=True) for name, rate in given.items())
        rates, max_queue = np.array([arrival, arrival, *services]), whole("max_queue", max_queue, 1, 2000)
        super().__init__(
            spaces.MultiDiscrete([max_queue + 1] * 3),
            spaces.Discrete(2),
            state=np.zeros(3, dtype=np.int64),
            params=Params(rates / rates.sum(), number("holding_cost", holding_cost, 0), max_queue),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    def knob_choices(self) -> Iterable[tuple[int, ...]]:
        return [(stock,) for stock in range(self.params.max_queue + 1)]

    def draw(self) -> np.ndarray:
        colours = [drawing.BLUE, drawing.ORANGE, drawing.BLUE]
        return drawing.bars(self.state, self.params.max_queue, list(self.factor_names), colours)
