"""A policy's discounted return, from the rows that made its choice.

Those rows are stitched into a Markov chain: from a state, go where one of its own rows went, or else a near state's.
The chain's visits weigh the rows' TD errors under a smooth fit of the logged policy's values, which makes up for the
distance to those near states. That is a doubly robust estimate by matching (Lin, Ding and Han 2023), and its error is
the same weighted sum of noise, which gives the interval (Kallus and Uehara 2022).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, lgmres

from sbq_torch.agents.planning.kernel.cells import groups, is_function
from sbq_torch.agents.q_measure.features import waves
from sbq_torch.agents.q_measure.features.prior import Prior, relative_bandwidth

from .neighbours import nearest, positions_of, reduced
from .rows import Log, distinct

_WAVES, _ROWS_PER_WAVE, _RIDGE = 256, 20, 0.01
_ENOUGH_ROWS = 4  # of a pair's own. Fewer are topped up from its neighbours, or chance could close a loop
_NEIGHBOURS = 8
_LARGEST_GAMMA = 1 - 1e-6


class Choices(NamedTuple):
    """A policy, as pairs of a state and a choice."""

    states: np.ndarray
    choices: np.ndarray
    chances: np.ndarray


class Estimate(NamedTuple):
    at_starts: np.ndarray
    errors: np.ndarray  # by row: its part of the error of their mean
    bias: float  # roughly, from the rows that stand in for other states
    flows: np.ndarray  # by pair of the policy: the discounted number of visits


class HeldOut:
    """Rows, and the first states of episodes, as positions in a list of the distinct `states`."""

    def __init__(self, log: Log, starts: np.ndarray, gamma: float) -> None:
        self.log, self._gamma = log, min(gamma, _LARGEST_GAMMA) * ~log.terminated
        self.states, (self.here, self.there, self.starts) = distinct(log.obs, log.next_obs, starts)
        self.positions = positions_of(self.states)
        self._smooth = self._logged_values()
        self._surprises = log.rewards + self._gamma * self._smooth[self.there] - self._smooth[self.here]
        self._places = reduced(self.positions, self._smooth)

    def _logged_values(self) -> np.ndarray:
        """By least squares on the TD errors (Bradtke and Barto 1996), which is stable for the logged policy."""
        (count, axes), prior = self.states.shape, Prior(1.0, spreads=(2.0, 2.0))
        amplitudes, cuts = waves.lay_out(min(_WAVES, self.log.size // _ROWS_PER_WAVE), np.zeros(0), prior)
        drawn = waves.draw(np.random.default_rng(0), np.zeros(axes, bool), cuts, prior)
        found = waves.Waves(*drawn, amplitudes, cuts, np.zeros(axes), np.full(axes, 1 / relative_bandwidth(axes)))
        features = waves.features_of(found, self.positions).astype(float)
        leaving = scipy.sparse.csr_array((self._gamma, (self.here, self.there)), (count, count))
        flux = scipy.sparse.diags_array(np.bincount(self.here, minlength=count), dtype=float) - leaving
        ridge = np.diag(np.append(0.0, np.full(cuts[-1] - 1, _RIDGE)))  # the first feature is a constant
        paid = np.bincount(self.here, self.log.rewards, count) @ features
        return features @ np.linalg.solve(features.T @ (flux @ features) + ridge, paid)

    def of_the_log(self) -> Estimate:
        count = len(self.states)
        policy = Choices(np.arange(count), np.zeros(count, np.int64), np.ones(count))
        return self.of(policy, np.arange(self.log.size), np.zeros(self.log.size, np.int64))

    def of(self, policy: Choices, rows: np.ndarray, made: np.ndarray) -> Estimate:
        """`rows` made the policy's choice, which is in `made`."""
        count, here, there, gamma = len(self.states), self.here[rows], self.there[rows], self._gamma[rows]
        firsts, pairs = groups(made * count + here)
        sizes = np.bincount(pairs)
        means = scipy.sparse.csr_array((1 / sizes[pairs], (pairs, np.arange(len(rows)))))
        moves = means @ scipy.sparse.csr_array((gamma, (np.arange(len(rows)), there)), (len(rows), count))
        is_certain = (
            sizes.sum() >= 2 * len(sizes) and is_function(pairs, there) and is_function(pairs, self._surprises[rows])
        )
        near, far = self._stitches(
            policy, Choices(here[firsts], made[firsts], sizes), 1 if is_certain else _ENOUGH_ROWS
        )
        choosing = scipy.sparse.csr_array((policy.chances, (policy.states, np.arange(len(policy.states)))))
        taking = choosing @ near

        gains = _solve(lambda values: taking @ (moves @ values), taking @ (means @ self._surprises[rows]))
        begun = np.bincount(self.starts, minlength=count) / len(self.starts)
        visits = _solve(lambda flows: (flows @ taking) @ moves, begun).clip(0)
        targets, flows = self._surprises[rows] + gamma * gains[there], visits @ choosing
        # Each row is compared with as many as stand for its own pair, which include itself.
        own = self._stitches(
            Choices(here[firsts], made[firsts], sizes),
            Choices(here[firsts], made[firsts], sizes),
            1 if is_certain else _ENOUGH_ROWS,
        )[0]
        by_pair, errors = means @ targets, np.zeros(self.log.size)
        noise = (targets - (own @ by_pair)[pairs]) / np.sqrt(1 - (own.diagonal() / sizes).clip(max=0.5))[pairs]
        errors[rows] = ((flows @ near) @ means) * noise
        return Estimate((self._smooth + gains)[self.starts], errors, float(flows @ ((far - near) @ by_pair)), flows)

    def _stitches(self, wanted: Choices, shown: Choices, enough: int) -> list[scipy.sparse.csr_array]:
        """[wanted, shown]: how far each pair shown stands for one wanted; by near pairs, and by farther ones.

        The `chances` of those shown are their numbers of rows.
        """
        count, shape = len(self.states), (len(wanted.states), len(shown.states))
        keys = np.append(shown.choices * count + shown.states, wanted.choices * count + wanted.states)
        itself = groups(keys)[1][shape[1] :]
        exists = itself < shape[1]
        share = np.where(exists, shown.chances[itself * exists] / enough, 0.0).clip(max=1)
        own = scipy.sparse.csr_array((share, (np.arange(shape[0]), itself * exists)), shape)
        short = np.flatnonzero(share < 1)
        found = nearest(self._places, shown[:2], (wanted.states[short], wanted.choices[short]), 2 * _NEIGHBOURS)
        stitches = []
        for part in np.split(found, 2, axis=1):
            weights = shown.chances[part].clip(max=enough) * ((part != itself[short, None]) + 1e-9)
            weights *= (1 - share[short, None]) / weights.sum(axis=1, keepdims=True)
            stitches.append(
                own + scipy.sparse.csr_array((weights.ravel(), (short.repeat(_NEIGHBOURS), part.ravel())), shape)
            )
        return stitches


def _solve(step: Callable[[np.ndarray], np.ndarray], constant: np.ndarray) -> np.ndarray:
    """x = constant + step(x)."""
    operator = LinearOperator((len(constant),) * 2, lambda x: x - step(x), dtype=float)
    return lgmres(operator, constant, rtol=1e-7, maxiter=200)[0]
