"""The lattice store: constant time and memory per step.

A Gaussian of width sigma is the convolution of two of width sigma / sqrt(2). An atom is spread over nearby nodes with
one, and a query gathers them with the other. Nodes come in blocks that exist only where data has been, so the lattice
has no edges. A discrete axis with a narrow bandwidth is not smoothed: each of its values has blocks of its own.

A node reaches only a few bandwidths. While data is sparse the exact rule looks further, and those first targets are
forgotten slowly. So the first atoms are kept exactly too, and read until there are enough to fill the space.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.jit import outline, signed, unsigned
from sbq_torch.spaces.index import Index, find_digits, hashed_index, insert

from . import atoms
from .store import MU, NU, Contents, Sums, add

MAX_WEIGHTS = 2**27  # 1 GiB
MAX_SMOOTHED = 6
NARROW = 0.15  # at this bandwidth, neighbouring integers share under 1e-9
_HEAD_ATOMS = 512
FAR = 2.0**50  # nodes from the origin; positions stop here, where floats can no longer tell nodes apart


def resolution(dimensions: int) -> tuple[int, float]:
    """The nodes that an atom touches along an axis, and their spacing in bandwidths. Cost is nodes ** dimensions."""
    return (12, 0.6) if dimensions <= 2 else (6, 0.85) if dimensions == 3 else (4, 0.9)


class Lattice(NamedTuple):
    head: atoms.Atoms  # the first atoms
    directory: Index  # of blocks
    weights: np.ndarray  # [block, node, column, (MU, NU)]; a column is an action, or a node in a Box of actions
    scale: np.ndarray  # per axis, 1 / the distance between nodes, or 0 if it is not smoothed
    width: int
    spacing: float
    boxed: bool
    places: np.ndarray  # of the columns
    corner: np.ndarray  # scratch, like the rest: the first block that the last point touches
    blocks: np.ndarray  # the rows of the 2 ** smoothed blocks that it may touch
    shares: np.ndarray  # per node touched: its share, and (which of those blocks, its place in the block)
    nodes: np.ndarray


@outline
def _cover(lattice: Lattice, obs: np.ndarray, create: bool) -> None:
    """List the nodes round a state, one axis at a time, and find their blocks."""
    width, shares, nodes, index = lattice.width, lattice.shares, lattice.nodes, lattice.directory
    shares[0], nodes[0, 0], nodes[0, 1] = 1.0, 0, 0
    listed, bit, needed = 1, 1, 0
    for axis in range(len(obs)):
        if not lattice.scale[axis]:
            lattice.corner[axis] = int(obs[axis])
            continue
        position = min(max(obs[axis] * lattice.scale[axis], -FAR), FAR)
        first = math.floor(position) - width // 2 + 1
        lattice.corner[axis], offset = divmod(first, width)
        needed |= bit if offset else 0
        for node in range(width - 1, -1, -1):
            share = (
                math.exp(-((lattice.spacing * (first + node - position)) ** 2)) * lattice.spacing / math.sqrt(math.pi)
            )
            block, place = (bit, offset + node - width) if offset + node >= width else (0, offset + node)
            for old in range(unsigned(listed)):
                new = unsigned(node * listed) + old
                shares[new] = shares[old] * share
                nodes[new, 0], nodes[new, 1] = nodes[old, 0] + block, nodes[old, 1] * width + place
        listed, bit = listed * width, bit * 2
    for block in range(bit):
        if block & ~needed:
            continue
        steps = block
        for axis in range(len(obs)):
            smoothed = lattice.scale[axis] > 0
            index.digits[axis], steps = lattice.corner[axis] + (steps & smoothed), steps >> smoothed
        row = find_digits(index)
        lattice.blocks[block] = insert(index, row) if create and row < 0 else row


@outline
def read(lattice: Lattice, obs: np.ndarray, sums: Sums) -> None:
    if lattice.head.used[0] < len(lattice.head.states):
        return atoms.read(lattice.head, obs, sums)
    _cover(lattice, obs, False)
    totals = sums.weights.reshape(-1)
    weights, length = lattice.weights.reshape(-1), unsigned(len(totals))
    for entry in range(length):
        totals[entry] = 0.0
    for node in range(len(lattice.shares)):
        block, share = lattice.blocks[lattice.nodes[node, 0]], lattice.shares[node]
        if block >= 0:
            start = unsigned(block * len(lattice.shares) + signed(lattice.nodes[node, 1])) * length
            for entry in range(length):
                totals[entry] += share * weights[start + entry]


@outline
def deposit(lattice: Lattice, obs: np.ndarray, place: np.ndarray, atom: Any) -> bool:
    if lattice.head.used[0] < len(lattice.head.states):
        atoms.deposit(lattice.head, obs, place, atom)
    _cover(lattice, obs, True)
    first, stop = (0, len(lattice.places)) if lattice.boxed else (int(place[0]), int(place[0]) + 1)
    for column in range(first, stop):
        share = 1.0
        for axis in range(len(place) if lattice.boxed else 0):
            gap = lattice.places[column, axis] - place[axis]
            near = share and abs(gap) < lattice.width * lattice.spacing / 2
            share = share * math.exp(-gap * gap) * lattice.spacing / math.sqrt(math.pi) if near else 0.0
        for node in range(len(lattice.shares) if share else 0):
            pair = lattice.weights[lattice.blocks[lattice.nodes[node, 0]], lattice.nodes[node, 1], column]
            add(pair, share * lattice.shares[node], atom)
    return lattice.directory.used[0] <= lattice.directory.row_limit


class LatticeStore:
    """Lays out, grows and opens an agent's lattice."""

    read, deposit = staticmethod(read), staticmethod(deposit)
    buffers = ("weights", "blocks")
    weight_buffers = ("weights", "head_weights")
    spread = 0.5  # the share of the kernel's variance that depositing has already applied

    def __init__(self, smoothed: np.ndarray, actions: int, box: np.ndarray | None) -> None:
        """`box` holds the lowest and highest continuous action, in bandwidths."""
        self.smoothed, self.boxed = smoothed, box is not None
        self.dimensions = int(smoothed.sum()) + (0 if box is None else box.shape[1])
        self.width, self.spacing = resolution(self.dimensions)
        self.nodes = self.width ** int(smoothed.sum())
        self._head = atoms.AtomStore(None, atoms.UNDERFLOW, prefix="head_")
        self._spare = 2 ** int(smoothed.sum())
        self._low: np.ndarray = np.zeros(0) if box is None else box[0]
        extent = [] if box is None else box[1] - box[0]
        self._sides = [math.ceil(length / self.spacing) + self.width - 1 for length in extent]
        self.columns = actions or math.prod(self._sides)

    def weights_needed(self, extent: np.ndarray) -> float:
        """To cover a box this many bandwidths wide on each smoothed axis."""
        blocks = math.prod(float(length) / self.spacing / self.width + 1 for length in extent)
        return 2.0 * self.columns * self.nodes * max(blocks, 4 * self._spare)

    def clear(self, agent: Any) -> None:
        rows = 2 * self._spare if self.smoothed.any() else 256
        agent.add_buffer("weights", np.zeros((rows, self.nodes, self.columns, 2)), grows=True)
        agent.add_buffer("blocks", np.zeros((rows, len(self.smoothed)), dtype=np.int64), grows=True)
        agent.add_buffer("used", np.zeros(1, dtype=np.int64))
        follows_exact_rule = self.smoothed.all() and not self.boxed and not agent.sharpen
        self._head.clear(agent, _HEAD_ATOMS if follows_exact_rule else 0)

    def _places(self) -> np.ndarray:
        nodes = np.indices(self._sides).reshape(len(self._sides), self.columns if self.boxed else 0).T
        return np.ascontiguousarray(self._low + self.spacing * (nodes - (self.width // 2 - 1)))

    def compiled(self, agent: Any) -> tuple[Lattice, Sums]:
        scale = np.where(self.smoothed, 1 / (self.spacing * agent._arrays["sigma"]), 0.0)
        index, places = hashed_index(agent._arrays["blocks"], agent._arrays["used"], self._spare), self._places()
        scratch = np.zeros(len(scale), dtype=np.int64), np.zeros(self._spare, dtype=np.int64)
        stencil = np.zeros(self.nodes), np.zeros((self.nodes, 2), dtype=np.uint32)
        shape = self.width, self.spacing, self.boxed, places
        lattice = Lattice(
            self._head.compiled(agent)[0], index, agent._arrays["weights"], scale, *shape, *scratch, *stencil
        )
        return lattice, Sums(np.zeros((self.columns, 2)), places, np.array([self.columns]), 1.0)

    def is_full(self, agent: Any) -> bool:
        return int(agent.used) + self._spare > len(agent.blocks)

    def positions(self, agent: Any) -> np.ndarray:
        """Roughly where the data lies."""
        return agent._arrays["blocks"][: int(agent.used)] * (self.width * self.spacing * agent._arrays["sigma"])

    def attend(self, agent: Any) -> None:
        if self.is_full(agent):
            rows = min(2 * len(agent.blocks), MAX_WEIGHTS // agent.weights[0].numel())
            if int(agent.used) + self._spare > rows:
                raise InputError(
                    f"the lattice has reached {MAX_WEIGHTS:,} weights; widen bandwidth or use store='exact'"
                )
            for name in self.buffers:
                agent._resize(name, rows)

    def contents(self, agent: Any) -> Contents:
        weights = agent._arrays["weights"][: agent._arrays["used"][0]]
        block, node, column = np.nonzero((weights[..., MU] != 0) | (weights[..., NU] != 0))
        states = agent._arrays["blocks"][block].astype(float)
        if self.smoothed.any():
            inside = np.column_stack(np.unravel_index(node, [self.width] * int(self.smoothed.sum())))
            step = self.spacing * agent._arrays["sigma"][self.smoothed]
            states[:, self.smoothed] = (states[:, self.smoothed] * self.width + inside) * step
        places = self._places()[column] if self.boxed else column[:, None].astype(float)
        return Contents(states, places, weights[block, node, column])
