"""The best action in a Box, given the sums at a state. All positions are in bandwidths.

q cannot vary much within a bandwidth, so a coarse scan finds the right hills, and gradient ascent with secant
(Barzilai-Borwein) steps climbs the best of them.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from sbq_torch.jit import inline, outline, unsigned

from .store import MU, NEGLIGIBLE, NU, Sums

SCAN_SPACING = 1.0
_MAX_SCANNED = 256
HILLS = 2
CLIMBS = 12
SETTLED = 1e-3
NO_DATA = -1e300  # a height below all others
HORIZON = 16.0  # entries weighing under exp(-16) of their own weight are passed over


class Search(NamedTuple):
    box: np.ndarray  # [(low, high), axes]
    scan: np.ndarray  # the points scanned; the last is scratch, for the most promising entry's place
    offsets: np.ndarray  # where the kernels from a scanned point are known ahead: a sparse row for each
    entries: np.ndarray
    kernels: np.ndarray
    heights: np.ndarray  # scratch, like the rest
    slope: np.ndarray  # [(of MU, of NU), axes]; `height` leaves the gradient in the second
    point: np.ndarray
    trial: np.ndarray
    gradient: np.ndarray
    best: np.ndarray


def new_search(box: np.ndarray, fixed: Sums | None) -> Search:
    """`fixed` are the sums of a store whose places never change."""
    sides = [math.ceil((high - low) / SCAN_SPACING) + 1 for low, high in box.T]
    if math.prod(sides) <= _MAX_SCANNED:
        scan = np.array(list(itertools.product(*map(np.linspace, *box, sides))))
    else:
        scan = np.random.default_rng(0).uniform(box[0], box[1], (_MAX_SCANNED, len(sides)))
    exponents = np.empty((0, 0)) if fixed is None else fixed.sharpness * cdist(scan, fixed.places, "sqeuclidean")
    near = exponents < HORIZON
    known = np.cumsum([0, *near.sum(axis=1)]), np.nonzero(near)[1].astype(np.uint32), np.exp(-exponents[near])
    scratch = np.zeros(len(scan) + 1), np.zeros((2, len(sides))), *np.zeros((4, len(sides)))
    return Search(box, np.vstack([scan, box[:1]]), *known, *scratch)


@inline
def _copy(source: np.ndarray, out: np.ndarray) -> None:
    for axis in range(len(out)):
        out[axis] = source[axis]


@outline
def height(sums: Sums, point: np.ndarray, slope: np.ndarray, fallback: float) -> float:
    """nu / mu at a point, or `fallback` where there is no mass."""
    mu = nu = 0.0
    for axis in range(len(point)):
        slope[MU, axis] = slope[NU, axis] = 0.0
    for entry in range(unsigned(sums.used[0])):
        exponent = 0.0
        for axis in range(len(point)):
            exponent += sums.sharpness * (sums.places[entry, axis] - point[axis]) ** 2
            if exponent >= HORIZON:
                break
        if exponent < HORIZON and sums.weights[entry, MU]:
            kernel = math.exp(-exponent)
            mass, payoff = kernel * sums.weights[entry, MU], kernel * sums.weights[entry, NU]
            mu, nu = mu + mass, nu + payoff
            for axis in range(len(point)):
                slope[MU, axis] += mass * (sums.places[entry, axis] - point[axis])
                slope[NU, axis] += payoff * (sums.places[entry, axis] - point[axis])
    if mu <= NEGLIGIBLE:
        for axis in range(len(point)):
            slope[NU, axis] = 0.0
        return fallback
    for axis in range(len(point)):
        slope[NU, axis] = 2 * sums.sharpness * (slope[NU, axis] - nu / mu * slope[MU, axis]) / mu
    return nu / mu


@inline
def _scanned_height(search: Search, sums: Sums, at: int, fallback: float) -> float:
    if at + 1 >= len(search.offsets):
        return height(sums, search.scan[at], search.slope, fallback)
    mu = nu = 0.0
    for known in range(unsigned(search.offsets[at]), unsigned(search.offsets[at + 1])):
        mu += search.kernels[known] * sums.weights[search.entries[known], MU]
        nu += search.kernels[known] * sums.weights[search.entries[known], NU]
    return nu / mu if mu > NEGLIGIBLE else fallback


@inline
def _climb(search: Search, sums: Sums, fallback: float) -> float:
    """Move `search.point` uphill, and return its height."""
    point, trial, gradient = search.point, search.trial, search.gradient
    value, stride = height(sums, point, search.slope, fallback), 0.5
    _copy(search.slope[NU], gradient)
    for _ in range(CLIMBS):
        steepness = 0.0
        for axis in range(len(point)):
            pinned = point[axis] >= search.box[1, axis] if gradient[axis] > 0 else point[axis] <= search.box[0, axis]
            gradient[axis] = 0.0 if pinned else gradient[axis]
            steepness += gradient[axis] ** 2
        steepness = math.sqrt(steepness)
        if stride < SETTLED or not steepness > 0:
            break
        for axis in range(len(point)):
            moved = point[axis] + stride * gradient[axis] / steepness
            trial[axis] = min(max(moved, search.box[0, axis]), search.box[1, axis])
        reached = height(sums, trial, search.slope, fallback)
        travel = bend = onward = 0.0
        for axis in range(len(point)):
            travel += (trial[axis] - point[axis]) ** 2
            bend += (trial[axis] - point[axis]) * (gradient[axis] - search.slope[NU, axis])
            onward += search.slope[NU, axis] ** 2
        if reached > value:
            value, stride = reached, min(math.sqrt(onward) * travel / bend, 1.0) if bend > 0 else 1.0
            _copy(trial, point)
            _copy(search.slope[NU], gradient)
        else:
            stride = min(steepness * travel / bend, stride / 2) if bend > 0 else stride / 4
    return value


@outline
def supremum(search: Search, sums: Sums, fallback: float) -> tuple[float, bool]:
    """The greatest height, whose point is left in `search.best`, and whether all points are equally high."""
    scan, heights, promise = search.scan, search.heights, -np.inf
    _copy(search.box[0], scan[-1])
    for entry in range(sums.used[0]):
        if sums.weights[entry, MU] > NEGLIGIBLE and sums.weights[entry, NU] / sums.weights[entry, MU] > promise:
            promise = sums.weights[entry, NU] / sums.weights[entry, MU]
            for axis in range(scan.shape[1]):
                scan[-1, axis] = min(max(sums.places[entry, axis], search.box[0, axis]), search.box[1, axis])
    lowest, best = np.inf, -np.inf
    for at in range(len(scan)):
        heights[at] = _scanned_height(search, sums, at, fallback)
        lowest = min(lowest, heights[at])
    for _ in range(HILLS):
        start = 0
        for at in range(len(scan)):
            start = at if heights[at] > heights[start] else start
        if heights[start] == -np.inf:
            break
        _copy(scan[start], search.point)
        value = _climb(search, sums, fallback)
        if value > best:
            best = value
            _copy(search.point, search.best)
        for at in range(len(scan)):  # the next start must be on another hill
            apart = 0.0
            for axis in range(scan.shape[1]):
                apart = max(apart, abs(scan[at, axis] - search.point[axis]))
            heights[at] = heights[at] if apart > SCAN_SPACING and at != start else -np.inf
    return best, best == lowest
