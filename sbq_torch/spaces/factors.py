"""Observations as finite factors: discrete axes as they are, and Box axes cut into bins."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sbq_torch.errors import InputError, whole
from sbq_torch.settings.plain import float_array

from .axes import Axes

MAX_FACTORS = 4096
MAX_BINS = 100_000
_DEFAULT_BINS = 10
_MAX_UNBINNED_INTEGERS = 256
_TAILS = (0.01, 0.99)  # the quantiles between which a sample counts as lying
_FILLED = 0.5  # the share of its bounds that a sample must span for them to be believed
_COARSEST = 0.4  # as a share of the default bins
_CROWDED = 0.75  # of a sample's distinct values
_STILL = 1e-6  # the first bins round a value that has not moved, as a share of its size
_OUTER_BINS = 64  # on each side: enough for states 100,000 times as far out as the sample


class Factors:
    """The `sizes` of an observation's factors, and the `cuts` between the bins of each (none if it is discrete).

    A value on a cut goes up, and one past the last cut falls in the outermost bin.
    """

    def __init__(self, axes: Axes, cuts: Sequence[np.ndarray]) -> None:
        self.axes, self.cuts = axes, list(cuts)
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

    def observations(self, digits: np.ndarray) -> np.ndarray:
        """A vector in each of these states: the centre of its bin, on a Box axis."""
        vectors = digits + np.where(self.axes.discrete, self.axes.low, 0.0)
        for axis in np.flatnonzero(~self.axes.discrete).tolist():
            vectors[:, axis] = self.centres(axis)[digits[:, axis]]
        return vectors

    def digits(self, vectors: np.ndarray) -> np.ndarray:
        digits = np.where(self.axes.discrete, vectors - self.axes.low, 0)
        for axis in np.flatnonzero(~self.axes.discrete).tolist():
            digits[:, axis] = np.searchsorted(self.cuts[axis], vectors[:, axis], side="right")
        return digits.astype(np.int64)

    def bins_used(self, vectors: np.ndarray) -> np.ndarray:
        """On each axis."""
        return np.array([len(np.unique(column)) for column in self.digits(vectors).T])

    def layout(self) -> np.ndarray:
        """All that gives a table's rows their meaning, as one array."""
        return np.concatenate([self.sizes, self.axes.low, *self.cuts])

    def with_layout(self, layout: np.ndarray, axes: np.ndarray) -> "Factors":
        """These factors, with the cuts that a stored `layout` gives to the marked axes."""
        count = self.axes.size
        if len(layout) < 2 * count:
            return self
        lengths = np.where(self.axes.discrete, 0, layout[:count].clip(1, MAX_BINS).astype(int) - 1)
        stored = np.split(layout[2 * count :], np.cumsum(lengths))
        return Factors(self.axes, [stored[axis] if axes[axis] else self.cuts[axis] for axis in range(count)])


class Binning:
    """How to cut each Box axis.

    bins: None, a number of bins for every Box axis, or a list with one entry per Box axis: a number of bins, or
    the cuts themselves. `measured` marks the axes whose cuts depend on the data: those left to the default, unless
    they have a bin per integer, and those without bounds. With `fixed_sizes`, data moves cuts but adds none.
    """

    def __init__(self, axes: Axes, bins: Any = None, fixed_sizes: bool = False) -> None:
        if axes.size > MAX_FACTORS:
            raise InputError(f"a table takes at most {MAX_FACTORS:,} factors, not {axes.size:,}; encode them first")
        box_axes = np.flatnonzero(~axes.discrete)
        entries = list(bins) if isinstance(bins, list | tuple | np.ndarray) else [bins] * max(len(box_axes), 1)
        if len(entries) != max(len(box_axes), 1):
            raise InputError(
                f"bins needs one number, or {len(box_axes)} entries (one per Box axis), not {len(entries)}"
            )
        self.axes, self._fixed_sizes, self._entries = axes, fixed_sizes, dict(zip(box_axes, entries, strict=False))
        self._declared, self.measured = [np.empty(0)] * axes.size, np.zeros(axes.size, dtype=bool)
        for axis, entry in self._entries.items():
            if isinstance(entry, list | tuple | np.ndarray):
                self._declared[axis] = _listed_cuts(entry)
                continue
            low, high = self._bounds(axis)
            per_value = entry is None and axes.integer[axis] and high - low <= _MAX_UNBINNED_INTEGERS
            count = int(high - low) if per_value else _DEFAULT_BINS if entry is None else entry
            self._declared[axis] = _even_cuts(low, high, whole("bins", count, 1, MAX_BINS))
            self.measured[axis] = not per_value and (entry is None or high - low == np.inf)

    def _bounds(self, axis: int) -> tuple[float, float]:
        """Infinite where an integer's bound is merely that of its dtype."""
        low, high = self.axes.low[axis], self.axes.high[axis]
        if not self.axes.integer[axis]:
            return low, high
        return low - 0.5 if low > 2 - 2**31 else -np.inf, high + 0.5 if high < 2**31 - 2 else np.inf

    def factors(self, sample: np.ndarray | None = None) -> Factors:
        """The factors that suit a sample of observations, or the bounds alone."""
        cuts = list(self._declared)
        if sample is not None:
            for axis in np.flatnonzero(self.measured).tolist():
                cuts[axis] = self._uncrowded_cuts(axis, sample[:, axis])
        return Factors(self.axes, cuts)

    def fitted(self, factors: Factors) -> np.ndarray:
        """Which axes of these factors have cuts that came from data."""
        return np.array([not np.array_equal(*pair) for pair in zip(factors.cuts, self._declared, strict=True)])

    def _uncrowded_cuts(self, axis: int, values: np.ndarray) -> np.ndarray:
        """A few far values, such as a code for "no reading", can crowd all the others into one bin. Cut that one up."""
        while True:
            cuts, distinct = self._measured_cuts(axis, values), np.unique(values)
            bins = np.searchsorted(cuts, distinct, side="right")
            crowd = distinct[bins == np.bincount(bins).argmax()]
            if not max(_CROWDED * len(distinct), 2) < len(crowd) < len(distinct):
                return cuts
            values = values[(crowd[0] <= values) & (values <= crowd[-1])]

    def _measured_cuts(self, axis: int, values: np.ndarray) -> np.ndarray:
        (low, high), count, integer = self._bounds(axis), len(self._declared[axis]) + 1, self.axes.integer[axis]
        # The states to learn multiply with each axis, so the more axes there are, the coarser the sample is cut.
        share = max(len(self._entries) ** -0.5, _COARSEST) if self._entries[axis] is None else 1.0
        first, last = np.quantile(values, _TAILS, method="nearest")
        if first == last:
            first, last = values.min(), values.max()
        if integer:
            first, last = first - 0.5, last + 0.5
        if count == 1 or (low <= first and last <= high and last - first >= _FILLED * share * (high - low)):
            return self._declared[axis]
        outer = _OUTER_BINS
        if first == last:  # nothing has moved, so there must be bins for any scale
            half = (0.05 if self._fixed_sizes else _STILL) * (abs(first) or min(high - low, 1.0) or 1.0)
            first, last, outer = first - half, last + half, 2 * _OUTER_BINS
        if self._fixed_sizes:
            return _even_cuts(first, last, count)
        count = round(share * count)
        if integer and self._entries[axis] is None and last - first <= _MAX_UNBINNED_INTEGERS:
            count = int(last - first)
        # Beyond the sample each bin is wider than the last, so whatever range the states come to span, its outermost
        # bins are about as wide as equal ones over that range would be.
        beyond = (last - first) / 2 * (1 + 2 / min(count, _DEFAULT_BINS)) ** np.arange(1, outer + 1)
        if integer:  # a count that starts small keeps a bin per value for longer
            beyond = np.append(beyond, (last - first) / 2 + np.arange(1, _DEFAULT_BINS))
        middle = (first + last) / 2
        cuts = np.concatenate([middle - beyond, np.linspace(first, last, count + 1), middle + beyond])
        cuts = np.unique(np.floor(cuts) + 0.5 if integer else cuts)
        return cuts[(min(low, first) < cuts) & (cuts < max(high, last))]


def _listed_cuts(entry: Any) -> np.ndarray:
    cuts = float_array("bins", entry)
    if cuts.ndim != 1 or not np.isfinite(cuts).all() or (np.diff(cuts) <= 0).any():
        raise InputError(f"the cuts in bins must be finite and increasing, not {entry!r:.60}")
    return cuts


def _even_cuts(low: float, high: float, count: int) -> np.ndarray:
    fractions = np.arange(1, count) / count
    if np.isfinite([low, high]).all():
        return np.unique(low + (high - low) * fractions)
    # Until there is data, use the quantiles of a Cauchy law: narrow bins near 0 or the bound, wide ones far out.
    if np.isfinite(low):
        return low + np.tan(np.pi / 2 * fractions)
    if np.isfinite(high):
        return high - np.tan(np.pi / 2 * (1 - fractions))
    return np.tan(np.pi * (fractions - 0.5))
