"""Growing one tree, for classes or for a mean.

A split must pay for itself: its evidence must beat the log of the number of splits that could have been chosen.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.planning.records import record
from sbq_torch.jit import inline, native, outline, unsigned

LEVELS = 256
_LOOKAHEAD = 2  # splits in a row that do not pay, in case they open the way for one that does
MEAN_TALLY = 4
_COUNT, _SUM, _SQUARES, _NOISE = range(MEAN_TALLY)  # a tally for classes has their counts instead

# Its rows are order[first:stop]. `worth` is the evidence that it gains by the splits kept below it.
BUD = record("first stop column low high child unpaid", "worth")


class Job(NamedTuple):
    codes: np.ndarray  # [columns, rows], each below LEVELS
    columns: np.ndarray  # those that may be split on
    counts: np.ndarray  # by row
    classes: np.ndarray  # by row, or none for a mean
    values: np.ndarray  # by row: its mean, and its sum of squares round that
    variances: np.ndarray  # by row: the least that its noise is taken to be
    prior: float  # the weight of each class before any data
    negligible: float  # a difference between values
    price: float
    order: np.ndarray  # the rows to explain
    buds: Any  # their number limits the tree
    leaves: np.ndarray  # written, by row
    tallies: np.ndarray  # scratch: a row for each level, and then the whole node's and a running sum
    present: np.ndarray  # scratch: the tallies' columns in use
    entropies: np.ndarray
    result: np.ndarray  # written: the tree's evidence, and the work done


@functools.cache
def entropy_table() -> np.ndarray:
    counts = np.arange(2.0**16)
    return counts * np.log(np.maximum(counts, 1))


@inline
def _n_log_n(job: Job, count: float) -> float:
    return job.entropies[unsigned(int(count))] if count < len(job.entropies) else count * math.log(count)


@outline
def _class_gain(job: Job, part: np.ndarray, whole: np.ndarray, kinds: int) -> float:
    """The gain in log likelihood, less what chance alone would give."""
    gain = inside = total = 0.0
    for at in range(kinds):
        some, every = part[unsigned(job.present[at])], whole[unsigned(job.present[at])]
        gain += _n_log_n(job, some) + _n_log_n(job, every - some) - _n_log_n(job, every)
        gain -= 0.5 * ((some > 0) & (some < every))
        inside, total = inside + some, total + every
    return gain + _n_log_n(job, total) - _n_log_n(job, inside) - _n_log_n(job, total - inside)


@inline
def _variance_of_mean(count: float, total: float, squares: float, parent_mean: float, least: float) -> float:
    """A few far values count as loud, so that rare costs cause no splits."""
    mean = total / count
    return max(squares / count - mean * mean + (mean - parent_mean) ** 2 / (count + 1), least) / count


@outline
def _mean_gain(job: Job, part: np.ndarray, whole: np.ndarray) -> float:
    inside, outside, rest = part[_COUNT], whole[_COUNT] - part[_COUNT], whole[_SUM] - part[_SUM]
    square, weight = (part[_SUM] / inside - rest / outside) ** 2, inside * outside / whole[_COUNT]
    mean = whole[_SUM] / whole[_COUNT]
    variance = whole[_SQUARES] / whole[_COUNT] - mean * mean
    within, without = part[_NOISE] / inside, (whole[_NOISE] - part[_NOISE]) / outside
    noise = _variance_of_mean(inside, part[_SUM], part[_SQUARES], mean, max(within, variance))
    noise += _variance_of_mean(outside, rest, whole[_SQUARES] - part[_SQUARES], mean, max(without, variance))
    return 0.5 * (square / noise - math.log(weight))


@inline
def _tally(job: Job, tally: np.ndarray, row: int, origin: float) -> None:
    count = job.counts[row]
    if len(job.classes):
        tally[unsigned(job.classes[row])] += count
    else:
        value = job.values[row, 0] - origin
        tally[_COUNT] += count
        tally[_SUM] += count * value
        tally[_SQUARES] += count * value * value + job.values[row, 1]
        tally[_NOISE] += count * job.variances[row]


@outline
def _survey(job: Job, bud: Any) -> int:
    """Tally a node's rows. Return the number of columns in use, or 1 if there is nothing to explain."""
    whole, kinds, varies = job.tallies[LEVELS], 0, False
    origin = 0.0 if len(job.classes) else job.values[job.order[bud.first], 0]
    for column in range(len(whole)):
        whole[column] = 0.0
    for at in range(bud.first, bud.stop):
        _tally(job, whole, job.order[at], origin)
        varies |= len(job.classes) > 0 or abs(job.values[job.order[at], 0] - origin) > job.negligible
    for column in range(len(whole)):
        if whole[column] or not len(job.classes):
            job.present[kinds], kinds = column, kinds + 1
    return kinds if varies else 1


@outline
def _evidence(job: Job, bud: Any) -> float:
    """The log of the Dirichlet-multinomial marginal likelihood of a node's classes."""
    evidence = total = 0.0
    for at in range(_survey(job, bud)):
        count = job.tallies[LEVELS, job.present[at]]
        evidence, total = evidence + math.lgamma(count + job.prior) - math.lgamma(job.prior), total + count
    return evidence - math.lgamma(total + 1.0)


@outline
def _best_split(job: Job, bud: Any, kinds: int) -> float:
    """Try each threshold and each single level of every column. Note the best in the bud, and return its gain."""
    tallies, whole, below, best = job.tallies, job.tallies[LEVELS], job.tallies[LEVELS + 1], -math.inf
    origin = 0.0 if len(job.classes) else job.values[job.order[bud.first], 0]
    for column in job.columns:
        codes, lowest, highest = job.codes[column], LEVELS, 0
        for at in range(unsigned(bud.first), unsigned(bud.stop)):
            row = unsigned(job.order[at])
            lowest, highest = min(lowest, codes[row]), max(highest, codes[row])
            _tally(job, tallies[codes[row]], row, origin)
        job.result[1] += bud.stop - bud.first + 4 * kinds * (highest - lowest + 1)
        for at in range(kinds):
            below[job.present[at]] = 0.0
        for level in range(lowest, highest + 1):
            tally, used = tallies[level], False
            for at in range(kinds):
                below[job.present[at]] += tally[job.present[at]]
                used |= tally[job.present[at]] != 0.0
            for alone in range((1 + (level > lowest)) if used and level < highest else 0):
                part = tally if alone else below
                gain = _class_gain(job, part, whole, kinds) if len(job.classes) else _mean_gain(job, part, whole)
                if gain > best + 1e-9:  # rounding must not decide a tie
                    best, bud.column, bud.low, bud.high = gain, column, level if alone else -1, level
            for at in range(kinds):
                tally[job.present[at]] = 0.0
    return best


@inline
def _split(job: Job, bud: Any, child: int) -> None:
    middle = bud.first
    for at in range(bud.first, bud.stop):
        row = job.order[at]
        if bud.low <= job.codes[bud.column, row] <= bud.high:
            job.order[at], job.order[middle], middle = job.order[middle], row, middle + 1
    inside, outside = job.buds[child], job.buds[child + 1]
    inside.first, inside.stop, outside.first, outside.stop, bud.child = bud.first, middle, middle, bud.stop, child


@outline
def _prune(job: Job, count: int) -> int:
    """Drop the splits that do not pay, and close up the nodes that are left. Return their number."""
    buds, kept = job.buds, 1
    for at in range(count - 1, -1, -1):
        bud = buds[at]
        if bud.child:
            bud.worth += buds[bud.child].worth + buds[bud.child + 1].worth
        if bud.worth <= 0:
            bud.child, bud.worth = 0, 0.0
    for at in range(count):
        if at == kept:
            break
        bud = buds[at]
        if bud.child:
            buds[kept], buds[kept + 1] = buds[bud.child], buds[bud.child + 1]
            bud.child, kept = kept, kept + 2
        for position in range(bud.first, bud.first if bud.child else bud.stop):
            job.leaves[job.order[position]] = at
    return kept


@native
def grow(job: Job) -> int:
    """Return the number of nodes."""
    buds, at, count = job.buds, 0, 1
    buds[0].stop = len(job.order)
    while at < count:
        bud, at = buds[at], at + 1
        kinds = _survey(job, bud)
        if kinds == 1 or bud.unpaid > _LOOKAHEAD:
            continue
        if count + 2 > len(buds):
            break
        gain = _best_split(job, bud, kinds)
        if gain == -math.inf:
            continue
        _split(job, bud, count)
        if len(job.classes):
            gain = _evidence(job, buds[count]) + _evidence(job, buds[count + 1]) - _evidence(job, bud)
        bud.worth = gain - job.price
        buds[count].unpaid = buds[count + 1].unpaid = 0 if bud.worth > 0 else bud.unpaid + 1
        count += 2
    count = _prune(job, count)
    job.result[0] = buds[0].worth + (_evidence(job, buds[0]) if len(job.classes) else 0.0)
    return count
