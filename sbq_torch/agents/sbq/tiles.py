"""The wide part of SBQ's kernel on noisy tasks, stored as tables over a few factors each (tile coding; Albus 1975).

Noise must be averaged over more states than a radius can list. A tiling looks at one factor or a few, and cuts
quantities into runs of levels. Each TD error goes to the state's tile in every tiling, so another state hears it in
proportion to the tiles that they share. Such a kernel is positive definite, so no pattern of errors feeds itself.

A tile holds a value for each action, as QK has, and one that all actions share. The shared one takes most of each
error. Otherwise the most-tried action would carry all the news about a state, and look better or worse for it.
"""

import math
from typing import NamedTuple

import numpy as np

from sbq_torch.jit import inline, outline, unsigned

SHARED, VISITS, FIRST_ACTION = range(3)  # the columns of a tile
TILING, FACTOR, WIDTH, SHIFT, STRIDE = range(5)  # of a part
FIRST_ROW, ROWS = range(2)
Tiling = list[tuple[int, int, int]]  # (factor, width, shift)

# Widths are in levels, or in eighths of a factor's spread if that is more.
_SINGLE_WIDTHS, _JOINT_WIDTHS, _SPREAD_UNITS = (3, 8), (3, 6), 8
_JOINT_FACTORS, _JOINT_TILINGS = 4, 8
_ENTRIES, _FEWEST_ROWS = 2**17, 256  # of a tiling, beyond which its tiles are hashed
# Step sizes, added up over the tilings of single factors and over the joint ones, and the delays of their fall.
_SHARED_STEPS, _SHARED_DELAY = (0.75, 0.15), 30.0
_ACTION_STEPS, _ACTION_DELAYS, _TRIES_DELAY = (0.28, 0.15), (0.3, 1.0), 11.0
MATURE = 14.0  # the visits from which a tile says anything about the differences between actions


class Layout(NamedTuple):
    parts: np.ndarray  # [parts, 5]: each is a factor of a tiling
    tilings: np.ndarray  # [tilings, 2]
    singles: int  # the first tilings, which have one factor each


class Tiles(NamedTuple):
    layout: Layout
    table: np.ndarray
    tries: np.ndarray  # by action
    rows: np.ndarray  # scratch: the tiles of the state last read


def level_units(states: np.ndarray, quantities: np.ndarray) -> np.ndarray:
    """By factor: the levels in a unit of width, or 0 for a label."""
    return np.where(quantities, np.maximum(states.std(axis=0) // _SPREAD_UNITS, 1), 0).astype(np.int64)


def _tilings(units: np.ndarray) -> tuple[list[Tiling], list[Tiling]]:
    """Those of one factor, and the joint ones."""

    def part(factor: int, width: int, share: float) -> tuple[int, int, int]:
        width = max(int(units[factor]) * width, 1)
        return factor, width, int(width * share)

    count, rng = len(units), np.random.RandomState(0)  # which never changes, as checkpoints need
    single = [[part(factor, 1, 0)] for factor in range(count)]
    for factor in np.flatnonzero(units).tolist():
        single += [[part(factor, width, share)] for width in _SINGLE_WIDTHS for share in (0.25, 0.75)]
    joint = []
    for tiling in range(count and max(_JOINT_TILINGS, count)):
        factors, (turn, kind) = np.sort(rng.permutation(count)[:_JOINT_FACTORS]).tolist(), divmod(tiling, 2)
        # Odd multiples keep the shifts off the diagonal (Miller and Glanz 1996).
        shares = [(turn * (2 * place + 1) % 4 + 0.5) / 4 for place in range(len(factors))]
        joint.append([part(factor, _JOINT_WIDTHS[kind], share) for factor, share in zip(factors, shares, strict=True)])
    return single, joint


def lay_tiles(sizes: list[int], units: np.ndarray, actions: int) -> Layout:
    """Empty `units` give no tilings."""
    (single, joint), parts, rows = _tilings(units), [], []
    most = max(_ENTRIES // actions, _FEWEST_ROWS) | 1
    for tiling, members in enumerate(single + joint):
        counts = [(sizes[factor] - 1 + shift) // width + 1 for factor, width, shift in members]
        rows.append(min(math.prod(counts), most))
        parts += [(tiling, *member, math.prod(counts[:place]) % most) for place, member in enumerate(members)]
    tilings = np.column_stack([np.cumsum([0, *rows])[:-1], rows]).astype(np.int64)
    return Layout(np.array(parts, dtype=np.int64).reshape(-1, 5), tilings, len(single))


@outline
def add_tiles(tiles: Tiles, digits: np.ndarray, values: np.ndarray) -> float:
    """Add a state's tiles to its values, and return the part that its actions share."""
    parts, rows, shared, familiar = tiles.layout.parts, tiles.rows, 0.0, True
    for tiling in range(len(rows)):
        rows[tiling] = 0
    for part in range(len(parts)):
        place = unsigned(digits[unsigned(parts[part, FACTOR])] + parts[part, SHIFT]) // unsigned(parts[part, WIDTH])
        rows[unsigned(parts[part, TILING])] += place * unsigned(parts[part, STRIDE])
    for tiling in range(len(rows)):
        row, count = rows[tiling], unsigned(tiles.layout.tilings[tiling, ROWS])
        rows[tiling] = row = (row if row < count else row % count) + unsigned(tiles.layout.tilings[tiling, FIRST_ROW])
        shared += tiles.table[row, SHARED]
        familiar &= tiling >= tiles.layout.singles or tiles.table[row, VISITS] >= MATURE
    # At a level that has hardly been seen, a guess could hold the task there for ever, as chance would not.
    for row in rows[: len(rows) * familiar]:
        for action in range(len(values)):
            values[action] += tiles.table[row, FIRST_ACTION + action]
    for action in range(len(values)):
        values[action] += shared
    return shared


@inline
def _falling(visits: float, delay: float) -> float:
    return 1.0 / math.sqrt(1.0 + visits / delay)


@inline
def teach_tiles(tiles: Tiles, action: int, error: float) -> float:
    """Broadcast an error from the state last read. Return the part of it that is put down to the action."""
    table, singles, fewest = tiles.table, tiles.layout.singles, math.inf
    for row in tiles.rows:
        fewest = min(fewest, table[row, VISITS] + 1.0)
    advantage = error * fewest / (fewest + MATURE)  # in a new place, an error says little about the action
    # The busy tiles of single factors must hold firm rules, which then carry over to places that are seldom seen.
    least = _falling(tiles.tries[action], _TRIES_DELAY)
    for tiling, row in enumerate(tiles.rows):
        visits, joint = table[row, VISITS], tiling >= singles
        share = 1.0 / (len(tiles.rows) - singles if joint else singles)
        by_action = _falling(visits / len(tiles.tries), _ACTION_DELAYS[int(joint)])
        by_action = _ACTION_STEPS[int(joint)] * (by_action if joint else max(by_action, least))
        table[row, SHARED] += share * _SHARED_STEPS[int(joint)] * _falling(visits, _SHARED_DELAY) * error
        table[row, FIRST_ACTION + action] += share * by_action * advantage
        table[row, VISITS] = visits + 1.0
    tiles.tries[action] += 1.0
    return advantage
