"""What the kernel expects of a pair: every outcome where they are few, and an even sample where they are many."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from sbq_torch.agents.planning.records import record
from sbq_torch.jit import inline, outline, signed, unsigned
from sbq_torch.streams import scramble

from .trees import ONWARD_REWARD, STATE, Kernel, is_over, leaf_of, level_after

FEWEST_SAMPLES, MOST_SAMPLES = 16, 128
TOO_MANY = -1
_BITS = 30
_LONG_TAIL, _LIKELY = 8, 0.85
_BRANCH = record("first stop", "chance doubt risk blur")  # its samples are order[first:stop]


class Spread(NamedTuple):
    """Scratch, with a row for each outcome. The first context is given with its state and action filled in."""

    contexts: np.ndarray
    branches: Any
    order: np.ndarray
    points: np.ndarray  # [targets, samples]
    salt: np.ndarray


@functools.cache
def _sobol_points(targets: int) -> np.ndarray:
    points = torch.quasirandom.SobolEngine(targets).draw(MOST_SAMPLES, dtype=torch.float64).numpy()
    return np.ascontiguousarray(points.T * 2**_BITS, dtype=np.int64)


def new_spread(factors: int) -> Spread:
    contexts = np.zeros((2 * MOST_SAMPLES, STATE + 2 * factors + 1), np.int64)
    return Spread(
        contexts,
        np.zeros(len(contexts), _BRANCH),
        np.zeros(MOST_SAMPLES, int),
        _sobol_points(factors + 1),
        np.zeros(1, int),
    )


@inline
def _salt(context: np.ndarray) -> int:
    """It depends on the state alone, so all actions meet the same luck and their differences are sharp."""
    salt = unsigned(0)
    for place in range(STATE, (len(context) + STATE) // 2):
        salt = scramble(salt + unsigned(context[place] + 1))
    return salt


@inline
def _take_samples(spread: Spread, target: int, shift: int, first: int, stop: int, share: float) -> int:
    """Move to the front those of order[first:stop] whose draw is below `share`, and return where they end."""
    order, points, bound = spread.order, spread.points[target], share * 2**_BITS
    for at in range(unsigned(first), unsigned(stop)):
        sample = order[at]
        order[at] = order[unsigned(first)]
        order[unsigned(first)] = sample
        first += (points[unsigned(sample)] ^ shift) < bound
    return first


@inline
def _write(kernel: Kernel, target: Any, outcome: Any, context: np.ndarray) -> None:
    for part in range(target.width):
        place = target.place + part
        context[unsigned(place)] = level_after(kernel, place, context, outcome.first_change + part)


@inline
def _is_mostly_one(kernel: Kernel, leaf: Any) -> bool:
    """A long tail behind one likely outcome is cheaper to sample than to list."""
    for outcome in kernel.outcomes[leaf.first : leaf.stop if leaf.stop - leaf.first > _LONG_TAIL else leaf.first]:
        if outcome.chance > _LIKELY:
            return True
    return False


@outline
def _branch(
    kernel: Kernel, spread: Spread, step: int, leaf: Any, at: int, count: int, samples: int, exact: bool
) -> int:
    """Give outcome `at` the first value that a leaf draws, and add one for each other. Return their new number."""
    contexts, branches, branch = spread.contexts, spread.branches, spread.branches[at]
    chance, first, stop, below, into = branch.chance, branch.first, branch.stop, 0.0, at
    if exact and (
        count + leaf.stop - leaf.first > 2 * samples or (samples == FEWEST_SAMPLES and _is_mostly_one(kernel, leaf))
    ):
        return TOO_MANY
    shift = signed(scramble(unsigned(spread.salt[0] + step)) >> unsigned(64 - _BITS))
    for position in range(leaf.first, leaf.stop):
        outcome, middle = kernel.outcomes[position], stop
        below += outcome.chance
        if not exact and position < leaf.stop - 1:
            middle = _take_samples(spread, step, shift, first, stop, below)
        if not exact and middle == first:
            continue
        if into == count:
            for place in range(contexts.shape[1]):
                contexts[into, place] = contexts[at, place]
            count += 1
        new = branches[into]
        new.first, new.stop, new.doubt, new.risk, new.blur = first, middle, branch.doubt, branch.risk, branch.blur
        new.chance = chance * outcome.chance if exact else (middle - first) / samples
        _write(kernel, kernel.targets[step], outcome, contexts[into])
        first, into = middle, count
    return count


@outline
def spread_out(kernel: Kernel, spread: Spread, samples: int, exact: bool) -> int:
    """Fill in the outcomes, and return their number. An exact list may have two for each of the `samples`."""
    contexts, root, count = spread.contexts, spread.branches[0], 1
    root.first, root.stop, root.chance, root.doubt, root.risk, root.blur = 0, samples, 1.0, 0.0, 0.0, 0.0
    if not exact:
        spread.salt[0] = signed(_salt(contexts[0]))
        for sample in range(samples):
            spread.order[sample] = sample
    for step in range(len(kernel.targets) + ONWARD_REWARD):
        target, leaf, known = kernel.targets[step], kernel.nodes[0], False
        for at in range(count):
            context, branch = contexts[unsigned(at)], spread.branches[unsigned(at)]
            if is_over(kernel, step, context):
                continue
            if target.chained or not known:
                leaf, known = leaf_of(kernel, target, context), True
            branch.doubt += leaf.doubt
            branch.risk += leaf.risk
            branch.blur += leaf.blur
            if leaf.stop == leaf.first + 1:
                _write(kernel, target, kernel.outcomes[unsigned(leaf.first)], context)
            else:
                count = _branch(kernel, spread, step, leaf, at, count, samples, exact)
                if count == TOO_MANY:
                    return TOO_MANY
    return count
