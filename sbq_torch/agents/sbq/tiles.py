"""The wide part of SBQ's kernel on noisy tasks, stored as tables over a few factors each (tile coding; Albus 1975).

Noise must be averaged over more states than a radius can list. A tiling looks at one factor or a few, and cuts
quantities into runs of levels. Each TD error goes to the state's tile in every tiling, so another state hears it in
proportion to the tiles that they share. Such a kernel is positive definite, so no pattern of errors feeds itself.

A tile holds a value for each action, as QK has, and one that all actions share. The shared one takes most
of each error. Otherwise the most-tried action would carry all the news about a state, and look better or worse for it.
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
# Step sizes, added up over the tilings of one kind. Each falls as 1 / sqrt(1 + visits / its delay).
_SINGLE_STEPS, _JOINT_STEPS = (0.75, 0.28), (0.15, 0.15)  # shared, and by action
_SHARED_DELAY, _SINGLE_DELAY, _JOINT_DELAY = 30.0, 11.0, 1.0
_MATURE = 14.0  # the visits at which a place's errors count half towards the differences between actions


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

    count, rng = len(units), np.random.default_rng(0)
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
    parts, rows, shared = tiles.layout.parts, tiles.rows, 0.0
    for tiling in range(len(rows)):
        rows[tiling] = 0
    for part in range(len(parts)):
        place = unsigned(digits[unsigned(parts[part, FACTOR])] + parts[part, SHIFT]) // unsigned(parts[part, WIDTH])
        rows[unsigned(parts[part, TILING])] += place * unsigned(parts[part, STRIDE])
    for tiling in range(len(rows)):
        row, count = rows[tiling], unsigned(tiles.layout.tilings[tiling, ROWS])
        rows[tiling] = row = (row if row < count else row % count) + unsigned(tiles.layout.tilings[tiling, FIRST_ROW])
        shared += tiles.table[row, SHARED]
        for action in range(len(values)):
            values[action] += tiles.table[row, FIRST_ACTION + action]
    for action in range(len(values)):
        values[action] += shared
    return shared


@inline
def teach_tiles(tiles: Tiles, action: int, error: float) -> None:
    """Broadcast an error from the state last read."""
    table, singles, fewest = tiles.table, tiles.layout.singles, math.inf
    for row in tiles.rows:
        fewest = min(fewest, table[row, VISITS] + 1.0)
    advantage = error * fewest / (fewest + _MATURE)  # in a new place, an error says little about the action
    # A single factor's rare levels do not get larger steps by action, or the noise there would decide far and wide.
    single_step = _SINGLE_STEPS[1] / singles / math.sqrt(1.0 + tiles.tries[action] / _SINGLE_DELAY)
    joints = len(tiles.rows) - singles
    for tiling, row in enumerate(tiles.rows):
        visits, shared_step, action_step = table[row, VISITS], _SINGLE_STEPS[0] / singles, single_step
        if tiling >= singles:
            shared_step = _JOINT_STEPS[0] / joints
            action_step = _JOINT_STEPS[1] / joints / math.sqrt(1.0 + visits / len(tiles.tries) / _JOINT_DELAY)
        table[row, SHARED] += shared_step * error / math.sqrt(1.0 + visits / _SHARED_DELAY)
        table[row, FIRST_ACTION + action] += action_step * advantage
        table[row, VISITS] = visits + 1.0
    tiles.tries[action] += 1.0
