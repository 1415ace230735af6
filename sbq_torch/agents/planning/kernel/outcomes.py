"""What the kernel expects of a pair: every outcome where they are few, and an even sample where they are many."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from sbq_torch.agents.planning.records import record
from sbq_torch.jit import inline, outline, signed, unsigned
from sbq_torch.streams import scramble

from .trees import ONWARD_REWARD, STATE, Kernel, leaf_of, level_after

FEWEST_SAMPLES, MOST_SAMPLES = 16, 128
TOO_MANY = -1
_BITS = 30
_BRANCH = record("first stop", "chance doubt risk blur")  # its samples are order[first:stop]


class Spread(NamedTuple):
    """Scratch, with a row for each outcome. The first context is given with its state and action filled in."""

    contexts: np.ndarray
    branches: Any
    order: np.ndarray
    points: np.ndarray  # [targets, samples]


@functools.cache
def _sobol_points(targets: int) -> np.ndarray:
    points = torch.quasirandom.SobolEngine(targets).draw(MOST_SAMPLES, dtype=torch.float64).numpy()
    return np.ascontiguousarray(points.T * 2**_BITS, dtype=np.int64)


def new_spread(factors: int) -> Spread:
    contexts = np.zeros((2 * MOST_SAMPLES, STATE + 2 * factors + 1), np.int64)
    return Spread(contexts, np.zeros(len(contexts), _BRANCH), np.zeros(MOST_SAMPLES, int), _sobol_points(factors + 1))


@inline
def _salt(context: np.ndarray) -> int:
    """It depends on the state alone, so all actions meet the same luck and their differences are sharp."""
    salt = unsigned(0)
    for place in range(STATE, len(context) // 2 + 1):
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


@outline
def spread_out(kernel: Kernel, spread: Spread, samples: int, exact: bool) -> int:
    """Fill in the outcomes, and return their number. An exact list may have two for each of the `samples`."""
    contexts, branches, count = spread.contexts, spread.branches, 1
    targets, salt = len(kernel.targets) + ONWARD_REWARD, unsigned(0) if exact else _salt(contexts[0])
    root = branches[0]
    root.first, root.stop, root.chance, root.doubt, root.risk, root.blur = 0, samples, 1.0, 0.0, 0.0, 0.0
    for sample in range(0 if exact else samples):
        spread.order[sample] = sample
    doubt = risk = blur = 0.0  # of the leaves that all outcomes share
    for target in range(targets):
        about, place = kernel.targets[target], unsigned(contexts.shape[1] - targets + target)
        shift = signed(scramble(salt + unsigned(target)) >> unsigned(64 - _BITS))
        leaf = leaf_of(kernel, target, contexts[0])
        if leaf.stop == leaf.first + 1 and not about.chained:
            change = kernel.outcomes[leaf.first].change
            for at in range(unsigned(count)):
                contexts[at, place] = level_after(about, contexts[at], change)
            doubt, risk, blur = doubt + leaf.doubt, risk + leaf.risk, blur + leaf.blur
            continue
        for at in range(count):
            context, branch = contexts[at], branches[at]
            if at and about.chained:
                leaf = leaf_of(kernel, target, context)
            branch.doubt, branch.risk = branch.doubt + leaf.doubt, branch.risk + leaf.risk
            branch.blur += leaf.blur
            if leaf.stop == leaf.first + 1:
                context[place] = level_after(about, context, kernel.outcomes[leaf.first].change)
                continue
            chance, first, stop, below, into = branch.chance, branch.first, branch.stop, 0.0, at
            for position in range(leaf.first, leaf.stop):
                outcome, middle = kernel.outcomes[position], stop
                below += outcome.chance
                if not exact and position < leaf.stop - 1:
                    middle = _take_samples(spread, target, shift, first, stop, below)
                if not exact and middle == first:
                    continue
                if into == count:
                    if count == 2 * samples:
                        return TOO_MANY
                    for entry in range(place):
                        contexts[into, entry] = context[entry]
                    count += 1
                new = branches[into]
                new.first, new.stop, new.doubt, new.risk = first, middle, branch.doubt, branch.risk
                new.blur = branch.blur
                new.chance = chance * outcome.chance if exact else (middle - first) / samples
                contexts[into, place] = level_after(about, context, outcome.change)
                first, into = middle, count
    for branch in branches[:count]:
        branch.doubt, branch.risk, branch.blur = branch.doubt + doubt, branch.risk + risk, branch.blur + blur
    return count
