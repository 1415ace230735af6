"""From an observation to its row in a table. Rows are handed out in the order in which states are first seen."""

from typing import NamedTuple

import numpy as np

from sbq_torch.jit import Packed, inline, native, outline, signed, unsigned
from sbq_torch.streams import scramble

from .factors import Factors

MAX_DIRECT_STATES = 2**22  # up to here there is a slot for every state; beyond it, slots are hashed
SPARE_ROWS = 4  # the most that one update adds
LOW, SIZE, FIRST_CUT = range(3)


class Index(NamedTuple):
    states: np.ndarray  # [rows, factors]: the digits of each state seen
    used: np.ndarray  # one entry: rows in use
    factors: np.ndarray  # [factors, 3], with FIRST_CUT -1 for a discrete factor
    cuts: np.ndarray
    strides: np.ndarray
    origin: int  # the code of the lowest observation
    slots: np.ndarray  # row + 1, or 0 if empty
    digits: np.ndarray  # scratch: the state last looked up
    direct: bool
    binned: bool
    row_limit: int  # with more rows in use than this, the tables must grow


@inline
def _bin(index: Index, factor: int, value: float) -> int:
    first, low, high = index.factors[factor, FIRST_CUT], 0, index.factors[factor, SIZE] - 1
    if first < 0:
        return int(value) - index.factors[factor, LOW]
    while low < high:
        middle = (low + high) >> 1
        if value >= index.cuts[first + middle]:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def code_of(index: Index, digits: np.ndarray) -> int:
    """A state's position in the product space, last factor fastest; or a hash of it, if the index is not direct."""
    code = 0
    for factor in range(len(digits)):
        code += int(digits[factor]) * index.strides[factor]
    return code


@inline
def find_digits(index: Index) -> int:
    """The row of the state in `index.digits`, or -1 - slot, with the empty slot where it belongs."""
    slot = code_of(index, index.digits)
    if not index.direct:
        mask = len(index.slots) - 1
        slot = signed(scramble(unsigned(slot))) & mask
        while index.slots[slot]:
            same = True
            for factor in range(len(index.digits)):
                same &= index.states[index.slots[slot] - 1, factor] == index.digits[factor]
            if same:
                break
            slot = (slot + 1) & mask
    return index.slots[slot] - 1 if index.slots[slot] else -1 - slot


@inline
def read_digits(index: Index, obs: np.ndarray) -> None:
    for factor in range(len(obs)):
        index.digits[factor] = _bin(index, factor, obs[factor])


@outline
def _find_slowly(index: Index, obs: np.ndarray) -> int:
    read_digits(index, obs)
    return find_digits(index)


@inline
def find(index: Index, obs: np.ndarray) -> int:
    """The row of an observation. If there is none, a negative number for `insert`, with `index.digits` filled in."""
    if index.direct and not index.binned:
        slot = code_of(index, obs) - index.origin
        if index.slots[unsigned(slot)]:
            return index.slots[unsigned(slot)] - 1
    return _find_slowly(index, obs)


@inline
def insert(index: Index, missing: int) -> int:
    """Give the next row to the state that `find` has just missed."""
    row = index.used[0]
    if row == len(index.states):
        raise MemoryError("the tables have not been given room to grow")
    for factor in range(len(index.digits)):
        index.states[row, factor] = index.digits[factor]
    index.slots[-1 - missing] = row + 1
    index.used[0] = row + 1
    return row


@inline
def find_or_insert(index: Index, obs: np.ndarray) -> int:
    row = find(index, obs)
    return row if row >= 0 else insert(index, row)


@native
def find_rows(index: Index, observations: np.ndarray) -> np.ndarray:
    """The row of each observation, or -1."""
    rows = np.empty(len(observations), dtype=np.int64)
    for position in range(len(rows)):
        rows[position] = max(find(index, observations[position]), -1)
    return rows


@native
def rows_for_digits(index: Index, states: np.ndarray) -> np.ndarray:
    """The row of each state, given by its digits. There must be room for those that are new."""
    rows = np.empty(len(states), dtype=np.int64)
    for position in range(len(rows)):
        for factor in range(len(index.digits)):
            index.digits[factor] = states[position, factor]
        row = find_digits(index)
        rows[position] = row if row >= 0 else insert(index, row)
    return rows


@native
def _fill_slots(index: Index) -> None:
    for row in range(index.used[0]):
        for factor in range(len(index.digits)):
            index.digits[factor] = index.states[row, factor]
        missing = find_digits(index)
        if missing < 0:
            index.slots[-1 - missing] = row + 1


def hashing_strides(width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**62, size=(width,)) * 2 + 1


def hashed_index(states: np.ndarray, count: np.ndarray, spare_rows: int) -> Index:
    """Index the first `count[0]` rows of any integers, for `find_digits`."""
    width = states.shape[1]
    index = Index(
        states,
        count,
        factors=np.zeros((width, 3), dtype=np.int64),
        cuts=np.empty(0),
        strides=hashing_strides(width),
        origin=0,
        slots=np.zeros(2 << len(states).bit_length(), dtype=np.int32),
        digits=np.zeros(width, dtype=np.int64),
        direct=False,
        binned=False,
        row_limit=len(states) - spare_rows,
    )
    if count[0]:
        _fill_slots(Packed(index))
    return index


def build_index(factors: Factors, states: np.ndarray, count: np.ndarray, most_rows: int) -> Index:
    """Index the first `count[0]` states, which must be valid, for `find` as well."""
    direct, discrete, sizes = factors.states <= MAX_DIRECT_STATES, factors.axes.discrete, factors.sizes
    index = hashed_index(states, 0 * count if direct else count, 0 if len(states) >= most_rows else SPARE_ROWS)
    index = index._replace(used=count, cuts=np.concatenate(factors.cuts), direct=direct, binned=not discrete.all())
    index.factors[:, LOW], index.factors[:, SIZE] = np.where(discrete, factors.axes.low, 0), sizes
    index.factors[:, FIRST_CUT] = np.where(discrete, -1, np.cumsum([0, *map(len, factors.cuts)])[:-1])
    if direct:
        index.strides[:] = np.cumprod([1, *sizes[:0:-1]])[::-1]
        slots, origin = np.zeros(factors.states, dtype=np.int32), int(index.factors[:, LOW] @ index.strides)
        codes, first_rows = np.unique(states[: count[0]] @ index.strides, return_index=True)
        slots[codes] = first_rows + 1
        index = index._replace(slots=slots, origin=origin)
    return index
