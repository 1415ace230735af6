"""Observations as finite factors: discrete axes as they are, and Box axes cut into bins."""

import math
from typing import Any

import numpy as np

from .errors import InputError, whole
from .settings import float_array
from .spaces import Axes

MAX_FACTORS = 4096
MAX_BINS = 100_000
_DEFAULT_BINS = 10
_MAX_UNBINNED_INTEGERS = 256


class Factors:
    """The `sizes` of an observation's factors, and the `cuts` between the bins of each (none if it is discrete).

    bins: None, a number of bins for every Box axis, or a list with one entry per Box axis: a number of bins, or
    the cuts themselves. A value on a cut goes up, and one past the bounds falls in the outermost bin.
    """

    def __init__(self, axes: Axes, bins: Any = None) -> None:
        if axes.size > MAX_FACTORS:
            raise InputError(f"a table takes at most {MAX_FACTORS:,} factors, not {axes.size:,}; encode them first")
        self.axes, box_axes = axes, np.flatnonzero(~axes.discrete)
        entries = list(bins) if isinstance(bins, list | tuple | np.ndarray) else [bins] * max(len(box_axes), 1)
        if len(entries) != max(len(box_axes), 1):
            raise InputError(
                f"bins needs one number, or {len(box_axes)} entries (one per Box axis), not {len(entries)}"
            )
        self.cuts = [np.empty(0)] * axes.size
        for axis, entry in zip(box_axes, entries, strict=False):
            self.cuts[axis] = _cuts(entry, axes.low[axis], axes.high[axis], axes.integer[axis])
        self.sizes = [
            int(high - low) + 1 if discrete else len(cuts) + 1
            for low, high, discrete, cuts in zip(axes.low, axes.high, axes.discrete, self.cuts, strict=True)
        ]
        self.states = math.prod(self.sizes)

    def centres(self, axis: int) -> np.ndarray:
        """The value that each level of a factor stands for."""
        low, high, cuts = self.axes.low[axis], self.axes.high[axis], self.cuts[axis]
        if self.axes.discrete[axis]:
            return np.arange(low, high + 1)
        if not len(cuts):
            return np.array([(low + high) / 2 if np.isfinite([low, high]).all() else np.clip(0.0, low, high)])
        widths = np.diff(cuts) if len(cuts) > 1 else np.ones(1)
        margin = 0.5 * self.axes.integer[axis]
        first = low - margin if -np.inf < low <= cuts[0] else cuts[0] - widths[0]
        last = high + margin if cuts[-1] <= high < np.inf else cuts[-1] + widths[-1]
        edges = np.concatenate([[first], cuts, [last]])
        return (edges[:-1] + edges[1:]) / 2


def _cuts(entry: Any, low: float, high: float, integer: bool) -> np.ndarray:
    if isinstance(entry, list | tuple | np.ndarray):
        cuts = float_array("bins", entry)
        if cuts.ndim != 1 or not np.isfinite(cuts).all() or (np.diff(cuts) <= 0).any():
            raise InputError(f"the cuts in bins must be finite and increasing, not {entry!r:.60}")
        return cuts
    if integer:
        low, high = low - 0.5, high + 0.5
    default = int(high - low) if integer and high - low <= _MAX_UNBINNED_INTEGERS else _DEFAULT_BINS
    count = default if entry is None else whole("bins", entry, 1, MAX_BINS)
    fractions = np.arange(1, count) / count
    if np.isfinite([low, high]).all():
        return np.unique(low + (high - low) * fractions)
    # With no scale to go by, use the quantiles of a Cauchy law: narrow bins near 0 or the bound, wide ones far out.
    if np.isfinite(low):
        return low + np.tan(np.pi / 2 * fractions)
    if np.isfinite(high):
        return high - np.tan(np.pi / 2 * (1 - fractions))
    return np.tan(np.pi * (fractions - 0.5))
