"""An action's effect: its change of state, factor by factor and modulo each factor's size."""

from sbq_torch.jit import inline, signed, unsigned
from sbq_torch.spaces.index import SIZE, find_digits
from sbq_torch.streams import scramble

from .beliefs import State


@inline
def checksum(first: int, second: int) -> int:
    """A hash from 1 to 2**31 - 1."""
    return signed(scramble(unsigned(first << 31) + unsigned(second)) >> unsigned(33)) | 1


@inline
def read_effect(agent: State, own: int, next_own: int, action: int, terminated: bool) -> tuple[int, int]:
    """Fill in `shift`, and return its length and the effect's checksum."""
    index, merging = agent.table.directory, agent.merging
    moved, effect = 0, checksum(action, terminated)
    merging.tries[action] += 1
    for factor in range(len(index.digits)):
        change = index.states[next_own, factor] - index.states[own, factor]
        if change:
            change += index.factors[factor, SIZE] if change < 0 else 0
            merging.changes[action, factor] += 1
            if not merging.idle[factor]:
                agent.shift[moved, 0], agent.shift[moved, 1] = factor, change
                moved += 1
            if not merging.redrawn[factor]:
                effect = checksum(checksum(effect, factor), change)
                if merging.idle[factor]:
                    agent.counters[0].next_review = 0  # it was idle only for never having changed
    return moved, effect


@inline
def shifted(agent: State, row: int, moved: int, factors: int) -> int:
    """The row of x + effect, or a negative number."""
    index, code = agent.table.directory, agent.beliefs.code[row, 0]
    for factor in range(0 if index.direct else factors):
        index.digits[factor] = index.states[row, factor]
    for entry in range(unsigned(moved)):
        factor, change = unsigned(agent.shift[entry, 0]), agent.shift[entry, 1]
        size = index.factors[factor, SIZE]
        change -= size if index.states[row, factor] + change >= size else 0
        code += change * index.strides[factor]
        if not index.direct:
            index.digits[factor] += change
    return index.slots[unsigned(code)] - 1 if index.direct else find_digits(index)
