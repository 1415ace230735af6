"""Solving the sparse linear systems that give a policy's values."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg
import threadpoolctl

_FACTORISED = 2000  # unknowns, up to which factorising is always quick
_ITERATIONS, _RESTARTS, _SHRINK = 500, 20, 1e-6

_threads = functools.cache(threadpoolctl.ThreadpoolController)


def rounding(constant: np.ndarray, sizes: Any, x: np.ndarray) -> np.ndarray:
    """How far each row of `constant + matrix @ x` may be off from rounding alone. `sizes` is abs(matrix), as CSR."""
    terms = np.diff(sizes.indptr)
    return np.finfo(float).eps * (8 + 2 * np.sqrt(terms)) * (np.abs(constant) + sizes @ np.abs(x))


def approach(apply: Callable[[np.ndarray], np.ndarray], target: np.ndarray, shrink: float, iterations: int) -> Any:
    """An x with `apply(x)` near `target`, by BiCGSTAB. None if that came no nearer than 0 is."""
    size = np.abs(target).max()
    operator = scipy.sparse.linalg.LinearOperator((len(target),) * 2, apply, dtype=float)
    # Threads would gain nothing here, and make the last digits depend on their number.
    with _threads().limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
        target = target / size  # the method's tests for a breakdown are absolute
        found = scipy.sparse.linalg.bicgstab(operator, target, rtol=shrink, maxiter=iterations)[0]
        return size * found if np.linalg.norm(target - apply(found)) < np.linalg.norm(target) else None


def solve(matrix: Any, target: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    """Solve `matrix @ x = target` until no row is off by more than `tolerance`, rounding aside.

    Iterating suits large, well-mixed models, and factorising suits long episodes.
    """
    found, sizes = np.zeros(len(target)), abs(matrix).tocsr()
    for _ in range(_RESTARTS if len(target) > _FACTORISED else 0):
        residual = target - matrix @ found
        if (np.abs(residual) <= tolerance + rounding(target, sizes, found)).all():
            return found
        if (step := approach(matrix.dot, residual, _SHRINK, _ITERATIONS)) is None:
            break
        found += step
    factorised = scipy.sparse.linalg.factorized(matrix.tocsc())
    found = factorised(target)
    return found + factorised(target - matrix @ found)
