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

from .neighbours import are_telling, nearest, positions_of, reduced
from .rows import Log, distinct

_WAVES, _ROWS_PER_WAVE, _RIDGE = 256, 20, 0.01
_ENOUGH_ROWS = 4  # of a pair's own. Fewer are topped up from its neighbours, or chance could close a loop
_NEIGHBOURS = 8
_LARGEST_GAMMA = 1 - 1e-6


class Pairs(NamedTuple):
    states: np.ndarray
    choices: np.ndarray
    weights: np.ndarray  # the rows that show each; or for a policy, its share of its state's steps


class Estimate(NamedTuple):
    at_starts: np.ndarray
    errors: np.ndarray  # by row: its part of the error of their mean
    bias: float  # roughly, from the rows that stand in for other states
    flows: np.ndarray  # by pair of the policy: the discounted number of visits
    stranded: float  # the share of those that pile up where episodes were cut short


class HeldOut:
    """Rows, and the first states of episodes, as positions in a list of the distinct `states`."""

    def __init__(self, log: Log, made: np.ndarray, starts: np.ndarray, gamma: float, discrete: bool) -> None:
        self.log, self._gamma = log, min(gamma, _LARGEST_GAMMA) * ~log.terminated
        self.states, (self.here, self.there, self.starts) = distinct(log.obs, log.next_obs, starts)
        self.positions = positions_of(self.states)
        outcomes = [self.positions[self.there], log.rewards]
        self.near_counts = not discrete or are_telling(self.positions, (self.here, made), outcomes)
        self._smooth = self._logged_values()
        self.surprises = log.rewards + self._gamma * self._smooth[self.there] - self._smooth[self.here]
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
        policy = Pairs(np.arange(count), np.zeros(count, np.int64), np.ones(count))
        return self.of(policy, np.zeros(self.log.size, np.int64), np.arange(self.log.size))

    def of(self, policy: Pairs, made: np.ndarray, rows: np.ndarray) -> Estimate:
        """`made` is each row's choice, and `rows` are those that made the policy's."""
        count, here, there, gamma = len(self.states), self.here[rows], self.there[rows], self._gamma[rows]
        firsts, pairs = groups(made[rows] * count + here)
        shown, every = Pairs(here[firsts], made[rows[firsts]], np.bincount(pairs)), np.arange(len(rows))
        means = scipy.sparse.csr_array((1 / shown.weights[pairs], (pairs, every)))
        moves = means @ scipy.sparse.csr_array((gamma, (every, there)), (len(rows), count))
        outcomes = there, self.log.rewards[rows]
        is_certain = len(rows) >= 2 * len(firsts) and all(is_function(pairs, outcome) for outcome in outcomes)
        enough = 1 if is_certain else _ENOUGH_ROWS
        near, far = self._stitches(policy, shown, self._logged(policy, made), enough if self.near_counts else 1)
        totals = np.bincount(policy.states, near.sum(axis=1))[policy.states]
        choosing = scipy.sparse.csr_array((1 / totals, (policy.states, np.arange(len(totals)))))
        taking, begun = choosing @ near, np.bincount(self.starts, minlength=count) / len(self.starts)

        gains = _solve(lambda values: taking @ (moves @ values), taking @ (means @ self.surprises[rows]))
        visits = _solve(lambda flows: (flows @ taking) @ moves, begun).clip(0)
        targets, weights = self.surprises[rows] + gamma * gains[there], visits @ choosing
        # A row's noise is how far it lies from those that stand for its own pair, which include itself.
        own = self._stitches(shown._replace(weights=np.ones(len(firsts))), shown, shown.weights, enough)[0]
        by_pair, errors = means @ targets, np.zeros(self.log.size)
        noise = (targets - (own @ by_pair)[pairs]) / np.sqrt(1 - (own.diagonal() / shown.weights).clip(max=0.5))[pairs]
        errors[rows] = ((weights @ near) @ means) * noise
        bias, flows = float(weights @ ((far - near) @ by_pair)), weights * near.sum(axis=1)
        return Estimate((self._smooth + gains)[self.starts], errors, bias, flows, self._stranded(visits))

    def _logged(self, wanted: Pairs, made: np.ndarray) -> np.ndarray:
        """The rows of each pair, whichever copies chose it."""
        keys = np.append(wanted.choices * len(self.states) + wanted.states, made * len(self.states) + self.here)
        return np.bincount(groups(keys)[1])[: len(wanted.states)] - 1

    def _stranded(self, visits: np.ndarray) -> float:
        """If the process has not settled when episodes are cut, the chain piles up at their last states."""
        is_last = np.zeros(len(visits), bool)
        is_last[self.there], is_last[self.here] = True, False
        usual = np.mean(is_last[self.there] & ~self.log.terminated)
        return max(visits[is_last].sum() / visits.sum() - 2 * usual, 0.0)

    def _stitches(self, wanted: Pairs, shown: Pairs, logged: np.ndarray, enough: int) -> list[scipy.sparse.csr_array]:
        """[wanted, shown]: how far each pair shown stands for one wanted; by near pairs, and by farther ones.

        A row's weight rests on how many were `logged`, and not on how many copies chose its pair, as they saw its luck.
        """
        count, shape = len(self.states), (len(wanted.states), len(shown.states))
        keys = np.append(shown.choices * count + shown.states, wanted.choices * count + wanted.states)
        itself = groups(keys)[1][shape[1] :]
        exists = itself < shape[1]
        shares = exists * shown.weights[itself * exists] / np.maximum(logged, enough)
        own = scipy.sparse.csr_array((shares, (np.arange(shape[0]), itself * exists)), shape)
        lacking = 1 - np.minimum(logged, np.bincount(shown.states, shown.weights, count)[wanted.states]) / enough
        short = np.flatnonzero(lacking > 0)
        found = nearest(self._places, shown, (wanted.states[short], wanted.choices[short]), 2 * _NEIGHBOURS)
        stitches = []
        for part in np.split(found, 2, axis=1):
            weights = (part != itself[short, None]) + 1e-9
            weights *= (lacking * wanted.weights)[short, None] / weights.sum(axis=1, keepdims=True)
            borrowed = scipy.sparse.csr_array((weights.ravel(), (short.repeat(_NEIGHBOURS), part.ravel())), shape)
            stitches.append(own + borrowed)
        return stitches


def _solve(step: Callable[[np.ndarray], np.ndarray], constant: np.ndarray) -> np.ndarray:
    """x = constant + step(x)."""
    operator = LinearOperator((len(constant),) * 2, lambda x: x - step(x), dtype=float)
    return lgmres(operator, constant, rtol=1e-7, maxiter=200)[0]
