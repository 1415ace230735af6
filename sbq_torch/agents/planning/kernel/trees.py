"""The kernel as compiled code reads it. Two transitions are near when they reach the same leaf of a tree.

A transition is a vector of integers, its context. The targets are predicted in turn, each from the context so far: the
factors of the next state, whether the episode ends, and the reward. A last tree says which actions are allowed.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.planning.records import record
from sbq_torch.jit import inline, signed, unsigned
from sbq_torch.streams import scramble

ZERO, ACTION, STATE = range(3)  # places in a context; the state's factors are followed by the next state's, and the end
ONWARD_REWARD, LAST_REWARD, ALLOWED = -3, -2, -1  # among the targets
NONE = -1
KNOBS = np.zeros(32)
Difference = tuple[int, int]  # of two places in a context

# A factor is predicted as a change from the context's entry `reference`. One that `wraps` is an angle.
TARGET = record("root reference size wraps chained first_term stop_term first_key stop_key")
# A context goes to `child` if low <= context[plus] - context[minus] <= high, and to the node after that if not.
# A leaf has the outcomes first:stop, or else a mean. Its `doubt` is the chance that a new pair in it does something
# that it has not seen, and its `risk` is the part of that which comes from having explained every exception.
NODE = record("plus minus low high child first stop", "mean doubt risk blur")
# A cell's key is its leaf's number plus the sum of these factors times their differences.
KEY = record("plus minus factor")
OUTCOME = record("change", "chance")
# A part of the reward: the weight times a difference, or times whether the difference is `level`.
TERM = record("plus minus linear level", "weight")


class Kernel(NamedTuple):
    targets: Any
    nodes: Any  # none while nothing is pooled
    outcomes: Any
    terms: Any
    keys: Any
    cells: np.ndarray  # a hash table of (key, node)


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
def leaf_of(kernel: Kernel, target: int, context: np.ndarray) -> Any:
    """The context's cell if that has been seen, and otherwise its leaf."""
    about = kernel.targets[target]
    at = about.root
    node = kernel.nodes[at]
    while node.child:
        value = context[unsigned(node.plus)] - context[unsigned(node.minus)]
        at = node.child + ((value < node.low) | (value > node.high))
        node = kernel.nodes[unsigned(at)]
    if about.stop_key == about.first_key:
        return node
    key = at
    for part in kernel.keys[about.first_key : about.stop_key]:
        key += part.factor * (context[unsigned(part.plus)] - context[unsigned(part.minus)])
    return kernel.nodes[kernel.cells[slot_for(kernel.cells, key), 1] or at]


@inline
def level_after(target: Any, context: np.ndarray, change: int) -> int:
    level = context[unsigned(target.reference)] + change
    if target.wraps:
        return level - target.size if level >= target.size else level
    return min(max(level, 0), target.size - 1)


@inline
def reward_of(kernel: Kernel, context: np.ndarray) -> tuple[float, float, float, float]:
    """The mean reward of a whole transition, and its leaf's doubt and risk."""
    target = ONWARD_REWARD + context[-1]
    leaf = leaf_of(kernel, target, context)
    reward = leaf.mean
    for at in range(kernel.targets[target].first_term, kernel.targets[target].stop_term):
        term = kernel.terms[at]
        value = context[term.plus] - context[term.minus]
        reward += term.weight * (value if term.linear else value == term.level)
    return reward, leaf.doubt, leaf.risk, leaf.blur


@inline
def chance_of(kernel: Kernel, context: np.ndarray) -> tuple[float, float]:
    """The chance of a transition's outcome, and the doubt of the leaves on the way."""
    chance, doubt, count = 1.0, 0.0, len(kernel.targets) + ONWARD_REWARD
    for target in range(count):
        leaf, found = leaf_of(kernel, target, context), 0.0
        for at in range(leaf.first, leaf.stop):
            level = level_after(kernel.targets[target], context, kernel.outcomes[at].change)
            found += kernel.outcomes[at].chance if level == context[target - count] else 0.0
        chance, doubt = chance * found, doubt + leaf.doubt
    return chance, doubt


@inline
def predicts_allowed(kernel: Kernel, context: np.ndarray) -> bool:
    return not len(kernel.nodes) or kernel.targets[ALLOWED].root == NONE or leaf_of(kernel, ALLOWED, context).mean > 0
