"""The long-run average reward per step of a Markov chain, which may be periodic or have several closed classes."""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from .linear import solve

TOLERANCE = 1e-10  # of the largest mean reward


def average_reward(start: np.ndarray, onward: Any, reward: np.ndarray) -> float:
    """`onward` holds the [states, states] chances, with no stored zeros, and `reward` each state's mean."""
    count, classes = scipy.sparse.csgraph.connected_components(onward, connection="strong")
    sources = np.repeat(classes, np.diff(onward.indptr))
    leaks = np.bincount(sources[sources != classes[onward.indices]], minlength=count) > 0
    closed, passing = np.flatnonzero(~leaks[classes]), np.flatnonzero(leaks[classes])
    tolerance, averages = TOLERANCE * np.abs(reward).max(), np.zeros(len(reward))

    # Poisson's equation g + h = r + P h fixes h only up to a constant, so a class's first state holds g in its place.
    _, firsts, members = np.unique(classes[closed], return_index=True, return_inverse=True)
    inside = onward[closed][:, closed]
    to_first = scipy.sparse.csr_array((np.ones(len(closed)), firsts[members], np.arange(len(closed) + 1)), inside.shape)
    averages[closed] = to_first @ solve(_identity(closed) - inside + to_first, reward[closed], tolerance)
    if np.ptp(averages[closed]) <= tolerance:
        return float(averages[closed[0]])

    leaving = onward[passing]
    if len(passing):
        averages[passing] = solve(_identity(passing) - leaving[:, passing], leaving @ averages)
    return float(start @ averages.clip(averages[closed].min(), averages[closed].max()))


def _identity(states: np.ndarray) -> Any:
    return scipy.sparse.eye_array(len(states), format="csr")
