"""Actions that each pick one of several like things, such as a queue or a machine, whose state then decides the reward.

One test of "the thing picked" does the work of a branch for every action.
"""

import numpy as np
from scipy.special import gammaln

from .trees import ACTION, STATE, ZERO

_FEWEST_THINGS = 3
_MOST_LEVELS = 16  # of a thing, and of the reward
_ROWS = 4000


def picks_of(contexts: np.ndarray, rewards: np.ndarray, sizes: list[int], actions: int) -> np.ndarray:
    """By action: the place of the factor that best foretells its reward, or ZERO. All are ZERO unless they differ."""
    picks, size = np.full(actions, ZERO), max(sizes, key=sizes.count)
    things = STATE + np.flatnonzero(np.array(sizes) == size)
    if min(len(things), actions) < _FEWEST_THINGS or size > _MOST_LEVELS:
        return picks
    contexts, rewards = (column[:: 1 + len(rewards) // _ROWS] for column in (contexts, rewards))
    cuts = np.quantile(np.unique(rewards), np.arange(1, _MOST_LEVELS) / _MOST_LEVELS)
    grades = np.unique(np.searchsorted(cuts, rewards), return_inverse=True)[1]
    kinds = grades.max() + 1

    def evidence(place: int) -> np.ndarray:
        cells = (contexts[:, ACTION] * size + contexts[:, place]) * kinds + grades
        table = np.bincount(cells, minlength=actions * size * kinds).reshape(actions, size, kinds)
        return (gammaln(table + 1 / kinds) - gammaln(1 / kinds)).sum((1, 2)) - gammaln(table.sum(2) + 1).sum(1)

    gains = np.array([evidence(place) for place in things.tolist()]) - evidence(ZERO)
    found = np.where(gains.max(axis=0) > np.log(len(things)), things[gains.argmax(axis=0)], ZERO)
    return found if len(set(found) - {ZERO}) >= _FEWEST_THINGS else picks
