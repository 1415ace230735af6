"""The kernel as compiled code reads it. Two transitions are near when they share a leaf of a tree, or a cell in it.

A transition is a vector of integers, its context. Its parts are predicted in turn, each from those before: the factors
of the next state and whether the episode ends, and then the reward. A last tree says which actions are allowed.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.planning.records import record
from sbq_torch.jit import inline, signed, unsigned
from sbq_torch.streams import scramble

# Places in a context. PICKED repeats the factor that the action picks. After the state come the next one and the end.
ZERO, ACTION, PICKED, STATE = range(4)
ONWARD_REWARD, LAST_REWARD, ALLOWED = -3, -2, -1  # among the targets
NONE = -1
Difference = tuple[int, int]  # of two places in a context

# What one tree predicts: `width` places of a context, from `place` on. It is `chained` if it reads any predicted place.
TARGET = record("root place width chained first_key stop_key first_term stop_term")
# A place is predicted as a change from the sum of two others. One that `wraps` goes round, as an angle does.
PLACE = record("reference inflow wraps levels")
# A context goes to `child` if low <= context[plus] - context[minus] <= high, and to the node after that if not.
# A leaf or a cell has the outcomes first:stop, or else a mean `value`. `doubt` is the chance that an untried pair
# does something else, `risk` is the part of that which a greedy choice should fear, and `blur` is the variance of
# the estimate as a share of that of one outcome.
NODE = record("plus minus low high child first stop", "value doubt risk blur")
# A cell's key is its leaf's number, plus the sum of these factors times their differences.
KEY = record("plus minus factor")
OUTCOME = record("first_change", "chance")
# A part of the reward: the weight times a difference, or times whether the difference is `level`.
TERM = record("plus minus linear level", "weight")


class Kernel(NamedTuple):
    targets: Any
    places: Any
    nodes: Any  # none while nothing is pooled
    outcomes: Any
    changes: np.ndarray
    terms: Any
    keys: Any
    cells: np.ndarray  # a hash table of (key, node)
    picks: np.ndarray  # by action: the place that PICKED repeats


@functools.cache
def key_factor(plus: int, minus: int) -> int:
    return int(np.random.default_rng([plus, minus]).integers(2**62)) * 2 + 1


@inline
def slot_for(slots: np.ndarray, key: int) -> int:
    """In a hash table of (key, entry), where the entry is 0 in an empty slot."""
    slot = signed(scramble(unsigned(key))) & (len(slots) - 1)
    while slots[slot, 1] and slots[slot, 0] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inline
def set_action(kernel: Kernel, context: np.ndarray, action: int) -> None:
    """Call it after the state has been written."""
    context[ACTION], context[PICKED] = action, context[kernel.picks[action]] if len(kernel.picks) else 0


@inline
def leaf_of(kernel: Kernel, target: Any, context: np.ndarray) -> Any:
    """The context's cell if that has been seen, and otherwise its leaf."""
    at = target.root
    node = kernel.nodes[unsigned(at)]
    while node.child:
        value = context[unsigned(node.plus)] - context[unsigned(node.minus)]
        at = node.child + ((value < node.low) | (value > node.high))
        node = kernel.nodes[unsigned(at)]
    if target.stop_key == target.first_key:
        return node
    key = at
    for position in range(unsigned(target.first_key), unsigned(target.stop_key)):
        part = kernel.keys[position]
        key += part.factor * (context[unsigned(part.plus)] - context[unsigned(part.minus)])
    return kernel.nodes[unsigned(kernel.cells[slot_for(kernel.cells, key), 1] or at)]


@inline
def level_after(kernel: Kernel, place: int, context: np.ndarray, change: int) -> int:
    about = kernel.places[unsigned(place)]
    level = context[unsigned(about.reference)] + context[unsigned(about.inflow)] + kernel.changes[unsigned(change)]
    if about.wraps:
        return level - about.levels if level >= about.levels else level
    return min(max(level, 0), about.levels - 1)


@inline
def is_over(kernel: Kernel, target: int, context: np.ndarray) -> bool:
    """If the end is predicted first, an episode that has ended needs no next state."""
    return target > 0 and kernel.targets[0].place == len(context) - 1 and context[-1] == 1


@inline
def reward_of(kernel: Kernel, context: np.ndarray) -> tuple[float, float, float]:
    """The mean reward of a whole transition, and its leaf's doubt and blur."""
    target = kernel.targets[ONWARD_REWARD + context[-1]]
    leaf = leaf_of(kernel, target, context)
    reward = leaf.value
    for at in range(target.first_term, target.stop_term):
        term = kernel.terms[at]
        value = context[term.plus] - context[term.minus]
        reward += term.weight * (value if term.linear else value == term.level)
    return reward, leaf.doubt, leaf.blur


@inline
def chance_of(kernel: Kernel, context: np.ndarray) -> tuple[float, float]:
    """The chance of a transition's outcome, and the doubt of the leaves on the way."""
    chance, doubt = 1.0, 0.0
    for at in range(len(kernel.targets) + ONWARD_REWARD):
        if is_over(kernel, at, context):
            break
        target, found = kernel.targets[at], 0.0
        leaf = leaf_of(kernel, target, context)
        for outcome in kernel.outcomes[leaf.first : leaf.stop]:
            same = True
            for part in range(target.width):
                place = target.place + part
                same &= level_after(kernel, place, context, outcome.first_change + part) == context[place]
            found += outcome.chance * same
        chance, doubt = chance * found, doubt + leaf.doubt
    return chance, doubt


@inline
def predicts_allowed(kernel: Kernel, context: np.ndarray) -> bool:
    if not len(kernel.nodes) or kernel.targets[ALLOWED].root == NONE:
        return True
    return leaf_of(kernel, kernel.targets[ALLOWED], context).value > 0
