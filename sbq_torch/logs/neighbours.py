"""Which of a log's states are near each other."""

import numpy as np
from scipy.spatial import KDTree

from sbq_torch.agents.q_measure.features.samples import centre_and_spread

Pairs = tuple[np.ndarray, ...]  # states, as positions in a list, and choices

_MOST_AXES = 6  # past which a search is slow, and finds little
_SAMPLE, _PROBES = 20_000, 1000
_USUAL_NEIGHBOURS = 5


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


def nearest(places: np.ndarray, shown: Pairs, wanted: Pairs, count: int) -> np.ndarray:
    """[wanted, count]: the nearest pairs shown with the same choice, or with any if it has none. Few are repeated."""
    found = np.zeros((len(wanted[0]), count), np.int64)
    for choice in np.unique(wanted[1]):
        rows, among = wanted[1] == choice, np.flatnonzero((shown[1] == choice) | (choice not in shown[1]))
        ranks = list(range(1, 1 + min(count, len(among))))
        closest = KDTree(places[shown[0][among]]).query(places[wanted[0][rows]], ranks, eps=0.5)[1]
        found[rows] = among[closest[:, np.arange(count) * len(ranks) // count]]
    return found


def coverage(positions: np.ndarray, shown: Pairs, wanted: Pairs, flows: np.ndarray) -> float:
    """The share of the flow through the pairs wanted for which a row shows that choice, in or near that state.

    Near is as near as the log's rows usually are to each other. Where most states recur, that is the same state.
    """
    probes = np.searchsorted(np.cumsum(flows), flows.sum() * (np.arange(_PROBES) + 0.5) / _PROBES)
    (states, choices), rows = (part[probes] for part in wanted[:2]), positions[shown[0][:_SAMPLE]]
    gaps = KDTree(rows).query(rows[:_PROBES], [min(1 + _USUAL_NEIGHBOURS, len(rows))])[0]
    reach, covered = np.quantile(gaps, 0.9) + 1e-9, 0
    for choice in np.intersect1d(choices, shown[1]):
        tree = KDTree(positions[np.unique(shown[0][shown[1] == choice])])
        covered += np.isfinite(tree.query(positions[states[choices == choice]], distance_upper_bound=reach)[0]).sum()
    return covered / _PROBES
