"""How soon a pair's own counts should take over from the kernel, judged from the pairs that have been tried again."""

import numpy as np
from scipy.special import gammaln

LEAST_BETA, MOST_BETA = 1e-6, 1e5
_BETAS = np.array([LEAST_BETA, *np.geomspace(0.01, MOST_BETA, 15)])
_UNEXPECTED = 1e-12  # the chance given to an outcome that the kernel does not know
_MOST_LINKS = 4000


def beta_of(pairs: np.ndarray, counts: np.ndarray, chances: np.ndarray) -> float:
    """The beta under which each pair's counts are likeliest, as a Dirichlet draw round the kernel's chances.

    All three are by link. Where the counts cannot tell, a kernel that sees noise is trusted, and any other is not.
    """
    visits = np.bincount(pairs, counts)
    kept = (visits[pairs] > 1) & (pairs % (1 + (visits[pairs] > 1).sum() // _MOST_LINKS) == 0)
    sees_noise = ((chances > 0) & (chances < 1 - 1e-9)).any()
    if not sees_noise and np.count_nonzero(visits) == len(pairs):
        return LEAST_BETA
    betas, visits = _BETAS[:, None], visits[np.unique(pairs[kept])]
    priors = betas * np.maximum(chances[kept], _UNEXPECTED)
    evidence = (gammaln(counts[kept] + priors) - gammaln(priors)).sum(1) - (
        gammaln(visits + betas) - gammaln(betas)
    ).sum(1)
    return float(_BETAS[evidence >= evidence.max() - sees_noise][-1])


def reward_beta_of(pairs: np.ndarray, counts: np.ndarray, errors: np.ndarray, squares: np.ndarray) -> float:
    """The variance of the kernel's errors within a pair, over that between pairs: 0 if the rewards have no noise."""
    visits, sums = np.bincount(pairs, counts), np.bincount(pairs, counts * errors)
    squares = np.bincount(pairs, squares + counts * errors**2)
    products, couples = sums**2 - squares, (visits * (visits - 1)).sum()
    if not couples:
        return MOST_BETA if squares.any() else 0.0
    within = (squares - sums**2 / np.maximum(visits, 1)).sum() / np.maximum(visits - 1, 0).sum()
    between = (products.sum() - 2 * within * np.sqrt(2 * couples)) / couples  # less two standard errors
    return 0.0 if within <= 0 else float(within / max(between, within / MOST_BETA))
