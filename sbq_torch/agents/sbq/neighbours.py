"""Which of the states seen lie within the radius of a given state.

A neighbourhood is never listed in full, since it can hold millions of states that never occur. The states seen
form a prefix tree, and a walk that gives up on branches out of reach finds the neighbours among them. Each state's
list is then cached in a pool of bounded size. All of this can be rebuilt from the index, so none of it is saved.
"""

from typing import NamedTuple

import numpy as np

from sbq_torch.jit import Packed, inline, native, outline, signed
from sbq_torch.spaces.index import Index, code_of
from sbq_torch.spaces.metric import ANY

from .geometry import DIVISOR, FIRST_COST, SIZE, SOURCE, WHOLE_STATE, Geometry

_POOL_ENTRIES = 2**24  # 6 bytes each, and untouched until used
VALUE, CHILD, SIBLING = range(3)  # of a tree node; a leaf's CHILD is its row
START, LENGTH, ROOM = range(3)  # of a cached list; LENGTH 0 means that it is not cached
NODES, POOLED = range(2)


class Graph(NamedTuple):
    geometry: Geometry
    tree: np.ndarray
    used: np.ndarray
    lists: np.ndarray
    rows: np.ndarray  # the pool: neighbours' rows. Its first entries, one per table row, take a walk's results
    ranks: np.ndarray  # the pool: the ranks of their distances
    path: np.ndarray  # scratch, per part: the sought value, and the walk's node and rank
    counts: np.ndarray  # scratch: [2, ranks]


@inline
def _read_key(graph: Graph, index: Index, digits: np.ndarray) -> None:
    parts = graph.geometry.parts
    for part in range(len(parts)):
        value = code_of(index, digits) if parts[part, SOURCE] == WHOLE_STATE else digits[parts[part, SOURCE]]
        if value >= parts[part, SIZE] or parts[part, DIVISOR] > 1:
            value = value // parts[part, DIVISOR] % parts[part, SIZE]
        graph.path[part, 0] = value


@inline
def _extend(graph: Graph, part: int, value: int, rank: int) -> int:
    """The rank of a partial distance once `value` is compared with the key at this part, or -1."""
    geometry = graph.geometry
    cost = geometry.costs[geometry.parts[part, FIRST_COST] + graph.path[part, 0] * geometry.parts[part, SIZE] + value]
    return geometry.sums[rank, cost] if cost >= 0 else -1


@outline
def search(graph: Graph, index: Index, digits: np.ndarray) -> int:
    """Put the seen neighbours of a state at the start of the pool, and return how many there are."""
    _read_key(graph, index, digits)
    tree, path, last = graph.tree, graph.path, len(graph.path) - 1
    found, part, rank, node = 0, 0, 0, signed(tree[0, CHILD])
    while node or part:
        if not node:
            part -= 1
            node, rank = path[part, 1], path[part, 2]
            continue
        reached, sibling = _extend(graph, part, tree[node, VALUE], rank), signed(tree[node, SIBLING])
        if reached < 0:
            node = sibling
        elif part == last:
            graph.rows[found], graph.ranks[found] = tree[node, CHILD], reached
            found, node = found + 1, sibling
        else:
            path[part, 1], path[part, 2] = sibling, rank
            part, rank, node = part + 1, reached, signed(tree[node, CHILD])
    return found


@inline
def _plant(graph: Graph, row: int) -> None:
    """Add the key last read to the tree."""
    tree, parent = graph.tree, 0
    for part in range(len(graph.path)):
        node = signed(tree[parent, CHILD])
        while node and tree[node, VALUE] != graph.path[part, 0]:
            node = signed(tree[node, SIBLING])
        if not node:
            node = graph.used[NODES]
            graph.used[NODES] += 1
            tree[node, VALUE], tree[node, SIBLING] = graph.path[part, 0], tree[parent, CHILD]
            tree[parent, CHILD] = node
        parent = node
    tree[parent, CHILD] = row


@inline
def _cache(graph: Graph, row: int, found: int) -> None:
    """Keep a walk's results as a row's list, with room to grow. A full pool is emptied."""
    room = min(2 * found + 2, len(graph.lists))
    if graph.used[POOLED] + room > len(graph.rows):
        for other in range(len(graph.lists)):
            graph.lists[other, LENGTH] = 0
        graph.used[POOLED] = len(graph.lists)
    start = graph.used[POOLED]
    graph.used[POOLED] += room
    graph.lists[row, START], graph.lists[row, LENGTH], graph.lists[row, ROOM] = start, found, room
    for entry in range(found):
        graph.rows[start + entry], graph.ranks[start + entry] = graph.rows[entry], graph.ranks[entry]


@inline
def link(graph: Graph, row: int, found: int) -> None:
    """Add a new state, straight after the `search` that found its neighbours."""
    _plant(graph, row)
    lists = graph.lists
    for entry in range(found):
        other = graph.rows[entry]
        length = lists[other, LENGTH]
        if 0 < length < lists[other, ROOM]:
            end = lists[other, START] + length
            graph.rows[end], graph.ranks[end], lists[other, LENGTH] = row, graph.ranks[entry], length + 1
        else:
            lists[other, LENGTH] = 0
    graph.rows[found], graph.ranks[found] = row, 0
    _cache(graph, row, found + 1)


@inline
def neighbours(graph: Graph, index: Index, row: int) -> tuple[int, int]:
    """The range of the pool that lists a row's seen neighbours, itself included, in no fixed order."""
    if not graph.lists[row, LENGTH]:
        _cache(graph, row, search(graph, index, index.states[row]))
    return graph.lists[row, START], graph.lists[row, START] + graph.lists[row, LENGTH]


@inline
def total_weight(graph: Graph, weights: np.ndarray) -> float:
    """Sum the weights, by rank, over the whole neighbourhood of the state last searched for, seen or not."""
    patterns, counts, total = graph.geometry.patterns, graph.counts, 0.0
    for pattern in range(len(patterns)):
        for rank in range(len(weights)):
            counts[0, rank], counts[1, rank] = rank == 0, 0.0
        for part in range(len(graph.path)):
            old, level = part & 1, patterns[pattern, part]
            first, stop = (0, graph.geometry.parts[part, SIZE]) if level == ANY else (level, level + 1)
            for rank in range(len(weights)):
                for value in range(first, stop if counts[old, rank] else first):
                    reached = _extend(graph, part, value, rank)
                    if reached >= 0:
                        counts[1 - old, reached] += counts[old, rank]
                counts[old, rank] = 0.0
        for rank in range(len(weights)):
            total += (-1.0 if pattern else 1.0) * counts[len(graph.path) & 1, rank] * weights[rank]
    return total


@native
def _plant_all(graph: Graph, index: Index) -> None:
    for row in range(index.used[0]):
        _read_key(graph, index, index.states[row])
        _plant(graph, row)


def build_graph(geometry: Geometry, index: Index) -> Graph:
    rows, parts = len(index.states), len(geometry.parts)
    pool = 2 * rows + min(_POOL_ENTRIES, 4 * rows * rows)
    graph = Graph(
        geometry,
        tree=np.zeros((rows * parts + 1, 3), dtype=np.int32),
        used=np.array([1, rows]),
        lists=np.zeros((rows, 3), dtype=np.int64),
        rows=np.empty(pool, dtype=np.uint32),
        ranks=np.empty(pool, dtype=np.uint16),
        path=np.zeros((parts, 3), dtype=np.int64),
        counts=np.zeros((2, len(geometry.distances))),
    )
    if index.used[0]:
        _plant_all(Packed(graph), Packed(index))
    return graph
