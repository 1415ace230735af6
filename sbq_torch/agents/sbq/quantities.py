"""Which discrete factors are quantities, whose neighbouring levels are alike, and which are mere labels."""

from typing import Any

import numpy as np

from sbq_torch.errors import InputError, whole

_SIGNIFICANT = 3.5  # standard errors
_MOSTLY_LINEAR = 0.5


def checked_quantities(name: str, value: Any) -> bool | list[int]:
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple | range | np.ndarray):
        raise InputError(f"{name} must be true, false, or a list of factors such as [0, 2], not {value!r:.60}")
    return [whole(f"a factor in {name}", factor) for factor in value]


def told_quantities(told: bool | list[int] | None, count: int) -> np.ndarray:
    if not isinstance(told, list):
        return np.full(count, bool(told))
    return np.isin(range(count), [whole("a factor in quantities", factor, 0, count - 1) for factor in told])


def find_quantities(states: np.ndarray, reached: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """A factor is a quantity if it moves in short steps, or if the reward or another factor's change follows it."""
    effects = np.column_stack([reached - states, rewards]).astype(float)
    found = np.zeros(states.shape[1], dtype=bool)
    for factor in np.flatnonzero(np.ptp(states, axis=0) > 1).tolist():
        levels = states[:, factor].astype(float)
        found[factor] = _takes_short_steps(levels, reached[:, factor]) or _leads(levels, np.delete(effects, factor, 1))
    return found


def _takes_short_steps(levels: np.ndarray, reached: np.ndarray) -> bool:
    """Shorter than those between two of its levels taken at random."""
    steps, jumps = np.abs(reached - levels), np.abs(np.subtract.outer(reached[-128:], levels))
    steps, jumps = steps[steps > 0], jumps[jumps > 0]
    return len(steps) > 0 and (jumps.mean() - steps.mean()) * np.sqrt(len(steps)) > _SIGNIFICANT * jumps.std()


def _leads(levels: np.ndarray, effects: np.ndarray) -> bool:
    """Whether an effect depends on the level, and mostly along a straight line. A label's would go up and down."""
    distinct, places, counts = np.unique(levels, return_inverse=True, return_counts=True)
    levels, effects = _standardised(levels), _standardised(effects)
    correlations = levels @ effects / len(levels)
    strongest = np.abs(correlations).argmax()
    by_level = (np.bincount(places, effects[:, strongest]) ** 2 / counts).sum() - (len(distinct) - 1)  # less chance
    by_line = len(levels) * correlations[strongest] ** 2
    return len(distinct) > 2 and by_line > max(_SIGNIFICANT**2, _MOSTLY_LINEAR * by_level)


def _standardised(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=0)
    return centred / np.where(np.ptp(values, axis=0) > 0, centred.std(axis=0), np.inf)
