"""What the exact store and the lattice have in common.

A store holds the weights of mu and nu, each up to a running scale that the agent keeps. It has two compiled functions:

    read(store, obs, sums): sum both measures against the kernel at a state, leaving one entry per action or per
        place in a Box of actions.
    deposit(store, obs, place, atom): add an atom. A finite action's place is its index.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from sbq_torch.jit import inline, native, record_type

MU, NU = range(2)
NEGLIGIBLE = 1e-280  # a smaller sum of weights says nothing


class Sums(NamedTuple):
    weights: np.ndarray  # [entries, (MU, NU)]
    places: np.ndarray  # [entries, axes] in a Box of actions, in bandwidths
    used: np.ndarray  # one entry: how many are in use
    sharpness: float  # an entry counts exp(-sharpness u^2) at a distance of u bandwidths from its place


class Contents(NamedTuple):
    """A store's atoms, or its nodes that have any mass."""

    states: np.ndarray
    places: np.ndarray
    weights: np.ndarray  # [atoms, (MU, NU)]


class Measures(NamedTuple):
    """The atoms of the probability measure mu and the signed measure nu, which share their positions."""

    states: torch.Tensor  # [atoms, axes]
    actions: torch.Tensor  # [atoms] indices, or [atoms, axes] in a Box
    mu: torch.Tensor
    nu: torch.Tensor


# An atom to deposit: its two weights and its target, and then what sharpening needs.
ATOM = record_type("mu nu target sharpen estimate lowest highest")


@inline
def add(weights: np.ndarray, share: float, atom: Any) -> None:
    """Add a share of an atom to one (mu, nu) pair.

    Sharpening moves the target by the pair's own departure from the smoothed estimate, so that detail which
    smoothing blurs is kept. The result stays within the range of all targets, which keeps q bounded.
    """
    target = atom.target
    if atom.sharpen and weights[MU] > NEGLIGIBLE:
        target += atom.sharpen * (weights[NU] / weights[MU] - atom.estimate)
        target = min(max(target, atom.lowest), atom.highest)
    weights[MU] += share * atom.mu
    weights[NU] += share * atom.nu * target


@functools.cache
def depositor(deposit: Callable[..., bool]) -> Callable[[Any, Any, int], int]:
    @native
    def deposit_from(agent: Any, atoms: Contents, start: int) -> int:
        """Deposit atoms until the store must grow, and return the position reached."""
        atom = agent.atom[0]
        for row in range(start, len(atoms.states)):
            atom.mu, atom.nu = atoms.weights[row, MU], atoms.weights[row, NU]
            atom.target, atom.sharpen = 1.0, 0.0
            if not deposit(agent.store, atoms.states[row], atoms.places[row], atom):
                return row + 1
        return len(atoms.states)

    return deposit_from
