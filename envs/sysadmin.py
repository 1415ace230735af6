"""Keep a network of machines running (Guestrin and others 2003; by default instance 1 of IPPC 2011).

Observation: whether each machine runs. Action: the machine to reboot, or the last action for none. A rebooted machine
runs. A stopped one returns with chance `recovery`, and a running one stays up with chance
0.45 + 0.5 (1 + running parents) / (1 + parents). The reward is the number of machines running, less the cost of a
reboot. All run at the start.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import InputError, number, whole
from sbq_torch.jit import count_ones, inline
from sbq_torch.streams import happens
from sbq_torch.tasks.compiled import Dynamics

from . import drawing
from .operations import OperationsTask
from .task import read_links

_CHILDREN = {0: (3, 8), 1: (7,), 2: (3, 8), 3: (4,), 4: (6,), 5: (3, 7), 6: (8,), 7: (5, 9), 8: (5,), 9: (1,)}
LINKS = tuple((parent, child) for parent, children in _CHILDREN.items() for child in children)


class Params(NamedTuple):
    parents: np.ndarray  # of each machine, as bits
    by_children: np.ndarray  # the machines, those with the most children first
    recovery: float
    reboot_cost: float


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    for machine in range(len(state)):
        state[machine] = 1


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    running = 0
    for machine in range(len(state)):
        running |= state[machine] << machine
    for machine, parents in enumerate(params.parents):
        stays_up = 0.45 + 0.5 * (1 + count_ones(running & parents)) / (1 + count_ones(parents))
        state[machine] = happens(stream, 1.0 if machine == action else stays_up if state[machine] else params.recovery)
    return count_ones(running) - params.reboot_cost * (action < len(state)), False


@inline
def priority(params: Params, state: np.ndarray, knobs: np.ndarray) -> int:
    """Reboot the stopped machine that has the most children."""
    for machine in params.by_children:
        if not state[machine]:
            return machine
    return len(state)


class SysAdmin(OperationsTask):
    """Choose which machine to reboot.

    `links` are (parent, child) pairs of machines, counted from 0. A number of `machines` makes a ring in their place.
    """

    dynamics, rule = Dynamics(reset, step), staticmethod(priority)

    def __init__(
        self,
        links: Sequence[Sequence[int]] = LINKS,
        machines: int | None = None,
        recovery: float = 0.05,
        reboot_cost: float = 0.75,
        max_steps: int | None = 40,
        render_mode: str | None = None,
    ) -> None:
        if machines is not None:
            if links is not LINKS:
                raise InputError("give links or machines, not both")
            links = [(machine, (machine + 1) % machines) for machine in range(whole("machines", machines, 2, 62))]
        self._links = read_links(links, 61)
        count = self._links.max() + 1
        parents = np.zeros(count, dtype=np.int64)
        np.bitwise_or.at(parents, self._links[:, 1], 1 << self._links[:, 0])
        by_children = np.argsort(-np.bincount(self._links[:, 0], minlength=count), kind="stable")
        self.factor_names = [f"machine {machine}" for machine in range(count)]
        super().__init__(
            spaces.MultiDiscrete([2] * count),
            spaces.Discrete(count + 1),
            state=np.zeros(count, dtype=np.int64),
            params=Params(parents, by_children, number("recovery", recovery, 0, 1), number("reboot_cost", reboot_cost)),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    def knob_choices(self) -> Iterable[tuple[int, ...]]:
        return [(0,)]

    def draw(self) -> np.ndarray:
        angles = 2 * np.pi * np.arange(len(self.state)) / len(self.state)
        places, canvas = 3.5 + 2.9 * np.column_stack([np.sin(angles), -np.cos(angles)]), drawing.Canvas(7, 7)
        for link in self._links:
            canvas.line(places[link], drawing.GREY)
        for machine, (x, y) in enumerate(places):
            canvas.disc((x, y), 0.36, drawing.GREEN if self.state[machine] else drawing.RED)
            canvas.text(x, y, str(machine), colour=drawing.PAPER)
        return canvas.pixels()
