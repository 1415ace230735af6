"""Which of a log's states are near each other."""

import numpy as np
from scipy.spatial import KDTree

from sbq_torch.agents.planning.kernel.cells import groups
from sbq_torch.agents.q_measure.features.samples import centre_and_spread

Listed = tuple[np.ndarray, ...]  # states, as positions in a list, and choices

_MOST_AXES = 6  # past which a search is slow, and finds little
_SAMPLE, _PROBES = 20_000, 1000
_ROWS_PER_CHOICE = 3
_TELLING = 0.8  # the share of an outcome's variance that is left between neighbours


def positions_of(states: np.ndarray) -> np.ndarray:
    """In units of each axis's spread."""
    centre, spread = centre_and_spread(states[:_SAMPLE])
    return (states - centre) / np.where(spread > 0, spread, 1.0)


def reduced(positions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """With many axes: the value, which matters most, and the main directions in which the states vary."""
    if positions.shape[1] <= _MOST_AXES:
        return positions
    sample = positions[:_PROBES]
    directions = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][: _MOST_AXES - 1]
    projected = positions @ directions.T
    return np.column_stack([projected, values * (2 * projected[:, 0].std() / (values.std() or 1.0))])


def nearest(places: np.ndarray, shown: Listed, wanted: Listed, count: int) -> np.ndarray:
    """[wanted, count]: the nearest pairs shown with the same choice, repeated if they are few.

    If none has that choice, any of the same sign will do, or else any at all.
    """
    found = np.zeros((len(wanted[0]), count), np.int64)
    for choice in np.unique(wanted[1]):
        options = shown[1] == choice, (shown[1] < 0) == (choice < 0), shown[1] == shown[1]
        rows, among = wanted[1] == choice, np.flatnonzero(next(filter(np.any, options)))
        ranks = list(range(1, 1 + min(count, len(among))))
        closest = KDTree(places[shown[0][among]]).query(places[wanted[0][rows]], ranks, eps=0.5)[1]
        found[rows] = among[closest[:, np.arange(count) * len(ranks) // count]]
    return found


def are_telling(positions: np.ndarray, pairs: Listed, outcomes: list[np.ndarray]) -> bool:
    """Whether near states have more alike outcomes than any two have. Those that are merely numbered alike do not."""
    firsts = groups(pairs[1] * len(positions) + pairs[0])[0][:_SAMPLE]
    listed = pairs[0][firsts], pairs[1][firsts]
    others = firsts[nearest(reduced(positions, np.zeros(len(positions))), listed, listed, 2)[:, 1]]
    gaps = [np.square(part[firsts] - part[others]).mean(axis=0) / 2 for part in outcomes]
    return any((gap < _TELLING * part[firsts].var(axis=0)).any() for gap, part in zip(gaps, outcomes, strict=True))


def coverage(positions: np.ndarray, shown: Listed, wanted: Listed, flows: np.ndarray, near_counts: bool) -> float:
    """The share of the flow through the pairs wanted for which a row shows that choice, in or near that state.

    Near is how far one must usually go to meet a few rows for each choice. Where states recur, that is nowhere.
    """
    probes = np.searchsorted(np.cumsum(flows), flows.sum() * (np.arange(_PROBES) + 0.5) / _PROBES)
    (states, choices), rows = (part[probes] for part in wanted[:2]), positions[shown[0][:_SAMPLE]]
    gaps = KDTree(rows).query(rows[:_PROBES], [min(_ROWS_PER_CHOICE * len(np.unique(shown[1])), len(rows))])[0]
    reach, covered = near_counts * np.quantile(gaps, 0.9) + 1e-9, 0
    for choice in np.intersect1d(choices, shown[1]):
        tree = KDTree(positions[np.unique(shown[0][shown[1] == choice])])
        covered += np.isfinite(tree.query(positions[states[choices == choice]], distance_upper_bound=reach)[0]).sum()
    return covered / _PROBES
