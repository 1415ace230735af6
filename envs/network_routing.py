"""Route a packet across a network whose queues fill and drain.

Observation: the destination, then the queue level (0 to 3) behind each slot of the packet's node; an empty slot
reads 3. The node itself is hidden, unless `observe_node` appends it. Action: a slot; slots hold a node's neighbours
in ascending order. An empty slot pays -100 and a full queue -50, and both terminate. Delivery pays 100 and
terminates. Any other hop pays -1, -2 or -5, by the level of the queue that it joins.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from scipy.sparse import csgraph

from sbq_torch.errors import InputError, flag, number, whole
from sbq_torch.jit import inline, signed
from sbq_torch.spaces.metric import Metric
from sbq_torch.streams import below, bits
from sbq_torch.tasks.compiled import Dynamics

from . import drawing
from .task import ScriptedTask, read_links

_HUBS = {0: (1, 2, 3, 4, 5, 10), 5: (6, 7, 8, 9, 10), 10: (11, 12, 13, 14, 15)}
LINKS = tuple((hub, other) for hub, others in _HUBS.items() for other in others)
NODE, DESTINATION, QUEUES = range(3)  # the state: two entries, then a queue level per node
FULL = 3
_HALF_WORD = 2**32


class Params(NamedTuple):
    slots: np.ndarray  # [node, slot] -> neighbour, or -1
    arrival: int  # chances, out of 2**32
    service: int


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    nodes = len(params.slots)
    state[NODE] = below(stream, nodes)
    state[DESTINATION] = (state[NODE] + 1 + below(stream, nodes - 1)) % nodes
    for entry in range(QUEUES, len(state)):
        state[entry] = below(stream, 2)


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    target = params.slots[state[NODE], action]
    if target < 0:
        return -100.0, True
    level = state[QUEUES + target]
    for entry in range(QUEUES, len(state)):
        draw = signed(bits(stream))
        filled = min(state[entry] + (draw & (_HALF_WORD - 1) < params.arrival), FULL)
        state[entry] = max(filled - (draw >> 32 & (_HALF_WORD - 1) < params.service), 0)
    if level == FULL:
        return -50.0, True
    state[NODE], state[QUEUES + target] = target, min(state[QUEUES + target] + 1, FULL)
    if target == state[DESTINATION]:
        return 100.0, True
    return -1.0 - level * level, False


@inline
def observe(params: Params, state: np.ndarray, obs: np.ndarray) -> None:
    obs[0], obs[-1] = state[DESTINATION], state[NODE]  # the last slot overwrites the node, unless it has its own axis
    for slot in range(params.slots.shape[1]):
        target = params.slots[state[NODE], slot]
        obs[1 + slot] = state[QUEUES + target] if target >= 0 else FULL


class NetworkRouting(ScriptedTask):
    """Route a packet past full queues.

    `links` are undirected pairs of nodes. Each step, a queue gains one with chance `arrival`, then loses one
    with chance `service`.
    """

    dynamics = Dynamics(reset, step, observe)

    def __init__(
        self,
        links: Sequence[Sequence[int]] = LINKS,
        slots: int = 8,
        arrival: float = 0.2,
        service: float = 0.5,
        observe_node: bool = False,
        max_steps: int | None = 100,
        render_mode: str | None = None,
    ) -> None:
        self._joined = _adjacency(links)
        nodes, slots = len(self._joined), whole("slots", slots, 1, 1000)
        table = np.full((nodes, slots), -1)
        for node, joined in enumerate(self._joined):
            if joined.sum() > slots:
                raise InputError(f"node {node} has {joined.sum()} links, but there are {slots} slots; raise slots")
            table[node, : joined.sum()] = np.flatnonzero(joined)
        chances = [
            round(number(name, chance, 0, 1) * _HALF_WORD)
            for name, chance in (("arrival", arrival), ("service", service))
        ]
        own_node = flag("observe_node", observe_node)
        self.metric = Metric("manhattan", [math.inf] + [1] * slots + [math.inf] * own_node)
        super().__init__(
            spaces.MultiDiscrete([nodes] + [FULL + 1] * slots + [nodes] * own_node),
            spaces.Discrete(slots),
            state=np.zeros(QUEUES + nodes, dtype=np.int64),
            params=Params(table, *chances),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    @functools.cached_property
    def _hops(self) -> np.ndarray:
        return csgraph.shortest_path(self._joined, unweighted=True)

    def reference_action(self) -> int:
        """Follow a shortest path, with a detour round a full queue. It knows the packet's node, so agents that
        cannot see it fall short."""
        targets = self.params.slots[self.state[NODE]]
        targets = targets[targets >= 0]
        return int(
            np.argmin(self._hops[targets, self.state[DESTINATION]] + 100 * (self.state[QUEUES + targets] == FULL))
        )

    def draw(self) -> np.ndarray:
        nodes = len(self._joined)
        angles, radii = 2 * np.pi * np.arange(nodes) / nodes, np.where(self._joined.sum(axis=1) > 1, 1.5, 3.4)
        for node in np.flatnonzero(radii < 2).tolist():  # a hub sits in front of its leaves
            leaves = self._joined[node] & (radii > 2)
            angles[node] = np.angle(np.exp(1j * angles[leaves]).sum()) if leaves.any() else angles[node]
        places = 4 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        canvas = drawing.Canvas(8, 8.6)
        for link in np.argwhere(self._joined):
            canvas.line(places[link], drawing.GREY)
        for entry, colour, radius in ((DESTINATION, drawing.GREEN, 0.54), (NODE, drawing.BLUE, 0.45)):
            canvas.disc(places[self.state[entry]], radius, colour)
        for node, (x, y) in enumerate(places):
            canvas.disc(
                (x, y), 0.32, (drawing.GREY, drawing.YELLOW, drawing.ORANGE, drawing.RED)[self.state[QUEUES + node]]
            )
            canvas.text(x, y, str(node), 0.3)
        canvas.text(4, 8.25, "blue: packet   green: destination   red: full queue", 0.3)
        return canvas.pixels()


def _adjacency(links: Sequence[Sequence[int]]) -> np.ndarray:
    first, second = read_links(links, 999).T
    joined = np.zeros((max(*first, *second) + 1,) * 2, dtype=bool)
    joined[first, second] = joined[second, first] = True
    for node in np.flatnonzero(csgraph.connected_components(joined)[1])[:1]:
        raise InputError(f"node {node} has no path to node 0; add a link")
    return joined
