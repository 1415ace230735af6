"""A finite model from NumPy or SciPy arrays."""

from typing import Any

import numpy as np
import scipy.sparse

from sbq_torch.errors import InputError, whole
from sbq_torch.settings.plain import float_array

from .model import FiniteModel

SLACK = 1e-6  # in a sum of probabilities
_FORMS = "[states, actions, states], [states * actions, states], or a list of one [states, states] matrix per action"


def model_from_arrays(transitions: Any, rewards: Any, start: Any = 0) -> FiniteModel:
    """A model that can be solved and scored. A pair with no transitions is forbidden.

    transitions: the chances, dense or sparse: an array [states, actions, states]; a matrix whose row
        `state * actions + action` is that pair's; or a list of one [states, states] matrix per action.
    rewards: [states, actions], [states], or one per transition in a form that `transitions` may have.
    start: one state, or a chance for each.

    A state without actions is terminal: entering it ends the episode.
    """
    chances = _by_pair("transitions", transitions)
    (pairs, states), counts = chances.shape, np.diff(chances.indptr)
    actions, totals = pairs // states, chances @ np.ones(states)
    if not chances.data.min(initial=0) >= 0:
        pair = np.searchsorted(chances.indptr, np.argmin(chances.data >= 0), side="right") - 1
        raise InputError(f"a probability at {_place(pair, actions)} is negative or NaN")
    for pair in np.flatnonzero((counts > 0) & ~(np.abs(totals - 1) <= SLACK))[:1]:
        raise InputError(f"the probabilities at {_place(pair, actions)} add up to {totals[pair]:g}, not 1")
    probability = np.repeat(totals, counts)
    np.divide(chances.data, probability, out=probability)
    terminal, starts = ~counts.reshape(states, actions).any(axis=1), start_chances(start, states)
    for state in np.flatnonzero(terminal & (starts > 0))[:1]:
        raise InputError(f"state {state} has no allowed action, yet an episode can start there")
    ended = terminal[chances.indices] if terminal.any() else np.zeros(chances.nnz, dtype=bool)
    columns = probability, chances.indices.astype(np.int32), _entry_rewards(rewards, chances), ended
    return FiniteModel(np.arange(states), starts, chances.indptr.astype(np.int64), *columns)


def start_chances(start: Any, states: int) -> np.ndarray:
    if np.ndim(start) == 0:
        start = np.arange(states) == whole("start", start, 0, states - 1)
    chances = float_array("start", start)
    if chances.shape != (states,) or (chances < 0).any() or not abs(chances.sum() - 1) <= SLACK:
        raise InputError(f"start must be one state, or {states} chances that add up to 1")
    return chances / chances.sum()


def _place(pair: Any, actions: int) -> str:
    return f"state {pair // actions}, action {pair % actions}"


def _is_list_of_matrices(given: Any) -> bool:
    """Nested lists are an array like any other."""
    return isinstance(given, list | tuple) and bool(given) and all(getattr(item, "ndim", 0) == 2 for item in given)


def _by_pair(name: str, given: Any) -> Any:
    """A CSR matrix [pairs, states] with no stored zeros. It may share the user's arrays."""
    if _is_list_of_matrices(given):
        states = given[0].shape[0]
        if {matrix.shape for matrix in given} != {(states, states)}:
            raise InputError(f"the matrices in {name} must be square and of one size, not {[m.shape for m in given]}")
        by_action = scipy.sparse.vstack([scipy.sparse.csr_array(matrix) for matrix in given], format="csr")
        given = by_action[np.arange(len(given) * states).reshape(-1, states).T.ravel()]
    given = given if scipy.sparse.issparse(given) else float_array(name, given)
    shape = given.shape
    if len(shape) == 3 and shape[0] == shape[2]:
        given = given.reshape((shape[0] * shape[1], shape[2]))
    if given.ndim != 2 or 0 in shape or given.shape[0] % given.shape[1]:
        hint = f"; if actions come first, pass list({name})" * (len(shape) == 3 and shape[1] == shape[2])
        raise InputError(f"{name} must be {_FORMS}, not of shape {shape}{hint}")
    matrix = scipy.sparse.csr_array(given, dtype=float)
    if not matrix.data.all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    return matrix


def _entry_rewards(rewards: Any, chances: Any) -> np.ndarray:
    (pairs, states), counts = chances.shape, np.diff(chances.indptr)
    if not _is_list_of_matrices(rewards) and not scipy.sparse.issparse(rewards):
        rewards = float_array("rewards", rewards)
    if getattr(rewards, "shape", None) in ((states,), (states, pairs // states)):
        dense = rewards.toarray() if scipy.sparse.issparse(rewards) else rewards
        entries = np.repeat(np.broadcast_to(dense.reshape(states, -1), (states, pairs // states)).ravel(), counts)
    elif _is_list_of_matrices(rewards) or (rewards.ndim > 1 and np.prod(rewards.shape) == pairs * states):
        if (matrix := _by_pair("rewards", rewards)).shape != chances.shape:
            raise InputError(f"rewards has {matrix.shape[0]:,} pairs, but transitions has {pairs:,}")
        entries = matrix[np.repeat(np.arange(pairs), counts), chances.indices]
    else:
        shapes = f"({states}, {pairs // states}), ({states},) or that of transitions"
        raise InputError(f"rewards needs the shape {shapes}, not {rewards.shape}")
    if not np.isfinite(entries).all():
        pair = np.searchsorted(chances.indptr, np.argmin(np.isfinite(entries)), side="right") - 1
        raise InputError(f"a reward at {_place(pair, pairs // states)} is not finite; to forbid it, give it no chances")
    return entries.astype(float, copy=False)
