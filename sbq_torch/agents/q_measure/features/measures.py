"""Q-measure-learning in the kernel's feature space.

With phi(z) the features of a pair and psi(s) those of a state, each transition adds, after all old weights have shrunk:

    mu     += phi(z) phi(z)^T
    paid   += phi(z) r
    onward += phi(z) gamma psi(s')^T

If V(s) = psi(s) . v, then nu = paid + onward v is the sum of phi(z) (r + gamma V(s')): the paper's nu, but with every
target as it would be formed today. The paper's division becomes q(z) = phi(z) . (mu + ridge)^-1 nu. A sweep does that,
and then fits v to sup q on a sample of next states. Those suprema are first clipped to what the rewards can add up to,
so v, nu and q stay bounded whatever the data. With multi-step returns, phi(z) on the left is an eligibility trace.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from sbq_torch.errors import DivergenceError
from sbq_torch.jit import native

RIDGE = 0.012  # the variance of a target's noise, as a share of the prior variance of values
_ROUNDING = 1e-6  # more ridge for each transition, so that float32 can factor the sums
_LEAST_RIDGE, _MOST_RIDGE = 1e-3, 300.0  # for the advantages, besides
_ATTEMPTS = 8
_CARRYING_RIDGE = 0.006


class Sums(NamedTuple):
    """The matrices are stored transposed, as BLAS wants them. Only one triangle of mu is kept."""

    mu: np.ndarray
    paid: np.ndarray  # and under it the same for rewards of 1, so that they can be measured from any rate
    onward: np.ndarray
    traces: np.ndarray  # by environment


@native
def _trace(traces: np.ndarray, links: np.ndarray, pairs: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(pairs)):
        trace, kept = traces[int(links[row, 0])], np.float32(links[row, 1])
        for feature in range(len(trace)):
            out[row, feature] = trace[feature] = kept * trace[feature] + pairs[row, feature]


class Embedded(NamedTuple):
    """Transitions in feature space."""

    pairs: np.ndarray
    rewards: np.ndarray
    onward: np.ndarray  # gamma psi(s'), or 0 at a termination
    links: np.ndarray  # [rows, 2]: the environment, and the share of its trace that reaches this row


def add(sums: Sums, rows: Embedded, shrink: float) -> None:
    _trace(sums.traces, rows.links, rows.pairs, traces := np.empty_like(rows.pairs))
    blas.ssyrk(1.0, rows.pairs.T, shrink, sums.mu.T, overwrite_c=True)
    sums.paid[:] = shrink * sums.paid + np.array([rows.rewards, np.ones(len(traces))]) @ traces
    blas.sgemm(1.0, traces.T, rows.onward.T, shrink, sums.onward.T, trans_b=True, overwrite_c=True)
    if rows.links[:, 1].any():  # an earlier return that carries on through s no longer stops at V(s)
        states = rows.pairs[:, : len(sums.onward)]
        blas.sgemm(-1.0, (traces - rows.pairs).T, states.T, 1.0, sums.onward.T, trans_b=True, overwrite_c=True)


def _divide(factor: np.ndarray, x: np.ndarray) -> np.ndarray:
    return blas.strsv(factor, blas.strsv(factor, x.astype(np.float32), trans=1))


def _divider(squares: np.ndarray, ridge: Any) -> tuple[Callable[[np.ndarray], np.ndarray], Any]:
    """x -> (squares + ridge)^-1 x, from the upper triangle of a matrix in Fortran order; and the ridge that it used."""
    ridge = ridge + _ROUNDING * float(squares[0, 0])  # which is the count, as the first feature is 1
    for _ in range(_ATTEMPTS):
        raised = squares.copy("F")
        raised[np.diag_indices(len(squares))] += ridge
        factor, failed = lapack.spotrf(raised, overwrite_a=True, clean=False)
        if not failed:
            return functools.partial(_divide, factor), ridge
        ridge *= 4  # rounding has made the sums indefinite
    raise DivergenceError("the measures in feature space are damaged; load a whole state_dict")


class Sweep:
    """sup q at the sample whose psi are `states` -> q's next weights. `ridge` is for the advantages."""

    def __init__(self, sums: Sums, scale: Any, states: np.ndarray, ridge: float) -> None:
        self._is_advantage = np.arange(len(sums.mu)) >= len(sums.onward)
        self._by_mu, ridges = _divider(sums.mu.T, RIDGE + ridge * self._is_advantage)
        self._states, self._onward, self._ridge = np.ascontiguousarray(states), sums.onward, ridges[-1]
        self._by_sample = _divider(blas.ssyrk(1.0, self._states.T), RIDGE)[0] if len(states) else np.zeros_like
        self._paid = (sums.paid[0] - scale.rate * sums.paid[1]) / scale.unit

    def __call__(self, suprema: np.ndarray) -> np.ndarray:
        return self._by_mu(self._paid + self._by_sample(suprema.astype(np.float32) @ self._states) @ self._onward)

    def freedom(self, rng: np.random.Generator, probes: int) -> float:
        """How many of the advantages' weights the data decide, rather than the ridge. Random signs give the trace."""
        signs = rng.choice([-1.0, 1.0], (probes, len(self._paid))) * self._is_advantage
        return max(float(np.mean([row @ (row - self._ridge * self._by_mu(row)) for row in signs])), _LEAST_RIDGE)

    def likelier_ridge(self, ridge: float, weights: np.ndarray, noise: float, freedom: float) -> float:
        """Go halfway to the ridge that the evidence favours (MacKay 1992), given the variance of a target.

        A supremum picks out the noise in the advantages, and each sweep would add that to the values again. So they
        are shrunk harder the less they stand out from the noise.
        """
        wanted = noise * freedom / max(np.square(weights[self._is_advantage], dtype=float).sum(), 1e-60)
        return min(max(math.sqrt(wanted * ridge), _LEAST_RIDGE), _MOST_RIDGE)


def carry_over(sums: Sums, weights: np.ndarray, old: np.ndarray, new: np.ndarray, cuts: np.ndarray) -> None:
    """Restate everything in new features. On a sample, each part's old and new features are fitted to each other."""
    forward = np.zeros(sums.mu.shape, np.float32)
    for start, stop in itertools.pairwise(cuts):
        before, after = old[:, start:stop].astype(float), new[:, start:stop].astype(float)
        ridge, cross = _CARRYING_RIDGE * before[0, 0] ** 2 * np.eye(stop - start), before.T @ after
        forward[start:stop, start:stop] = np.linalg.solve(before.T @ before + ridge, cross)
        weights[:, start:stop] = np.linalg.solve(after.T @ after + ridge, (weights[:, start:stop] @ cross).T).T
    sums.mu[:] = forward.T @ (np.tril(sums.mu) + np.tril(sums.mu, -1).T) @ forward
    sums.onward[:] = forward[: cuts[1], : cuts[1]].T @ sums.onward @ forward
    sums.paid[:], sums.traces[:] = sums.paid @ forward, sums.traces @ forward
