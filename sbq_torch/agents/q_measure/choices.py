"""Choosing the bandwidths and a store for the user."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist

from sbq_torch.errors import InputError
from sbq_torch.settings.plain import per_axis
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes

from .atoms import AtomStore
from .features.actions import MAX_ACTIONS
from .lattice import MAX_SMOOTHED, MAX_WEIGHTS, NARROW, LatticeStore

WIDEST = 1e100  # bandwidth; the narrowest is its inverse
DEFAULT_BUDGET = 4096
_FEATURES_FROM = 2  # continuous axes of the state
_RATIO_ONLY = ("step_sizes", "max_atoms", "kernel", "initial_value")
_AUTO_SMOOTHED = 4
_AUTO_WEIGHTS = 2**24
_DISCRETE_BANDWIDTH = 0.1
_NOMINAL_BOUNDS = 1000  # bounds this many units and standard deviations apart say nothing about the scale
_RANGE_IN_DEVIATIONS = 10.0
_ACTION_SHARE = 1 / 8  # of a Box's range
_LEVEL_BANDWIDTH = 0.35  # for a discrete part beside a Box: little is shared, yet no place between levels lacks data
_MAX_MIXED_ACTIONS = 4096


class ActionKernel(NamedTuple):
    sigma: np.ndarray
    box: np.ndarray  # the lowest and highest continuous action, in bandwidths
    mixing: np.ndarray  # the kernel between ordered discrete actions, or empty

    @property
    def place_size(self) -> int:
        return self.box.shape[1]


def checked_bandwidth(name: str, value: Any, axes: int) -> np.ndarray:
    bandwidth = per_axis(name, value, axes)
    if not ((bandwidth >= 1 / WIDEST) & (bandwidth <= WIDEST)).all():
        raise InputError(f"{name} must be positive (from 1e-100 to 1e100), not {value!r}")
    return bandwidth


def checked_widening(bandwidth: torch.Tensor, own: np.ndarray) -> torch.Tensor:
    if (bandwidth.detach().numpy() ** 2 <= 0.5 * own**2).any():
        raise InputError("this store is already smoothed, so bandwidth must exceed 0.71 sigma; use store='exact'")
    return bandwidth


def may_depart(agent: Any) -> bool:
    """A given bandwidth, like the paper's step sizes, asks for the paper's limit."""
    return agent.step_sizes is None and agent.bandwidth is None


def wants_features(agent: Any) -> bool:
    """For "auto", by the number of continuous dimensions, unless a setting that was given belongs to one store."""
    given = [name for name, entry in agent._setting_entries.items() if entry.chosen and entry.value]
    for_ratio = [name for name in _RATIO_ONLY if getattr(agent, name) is not None] + ["sharpen"] * ("sharpen" in given)
    if agent.encoder is not None and agent.store not in ("auto", "features"):
        raise InputError(f"an encoder needs store='features', not {agent.store!r}")
    if agent.encoder is not None or agent.store == "features" or (agent.store == "auto" and "features" in given):
        for name in for_ratio[:1]:
            raise InputError(f"{name} is for store='exact' or 'lattice', not for features or an encoder")
        return True
    names_a_kernel = agent.bandwidth is not None or agent.action_bandwidth is not None
    suits = (~agent.axes.discrete).sum() >= _FEATURES_FROM and agent.actions.count <= MAX_ACTIONS
    return bool(agent.store == "auto" and suits and not (for_ratio or names_a_kernel or agent._loaded_a_ratio))


def auto_bandwidth(axes: Axes, seen: np.ndarray, scale: float) -> np.ndarray:
    """A share of each axis's range that grows with the dimension. An axis without one is measured on the data seen."""
    dimensions = int((~axes.discrete).sum())
    share = 0.02 if dimensions <= 2 else 0.01 * dimensions if dimensions <= 4 else 0.06 * np.sqrt(dimensions)
    deviation = seen.std(axis=0) if len(seen) else np.zeros(axes.size)
    declared = axes.high - axes.low
    measured = np.where(deviation > 0, _RANGE_IN_DEVIATIONS * deviation, np.where(np.isfinite(declared), declared, 1.0))
    extent = np.where((declared > 0) & (declared <= _NOMINAL_BOUNDS * np.maximum(deviation, 1)), declared, measured)
    return np.where(axes.discrete, _DISCRETE_BANDWIDTH, np.clip(scale * share * extent, 1 / WIDEST, WIDEST))


def action_kernel(actions: Actions, given: Any) -> ActionKernel:
    bounds = np.array([actions.axes.low, actions.axes.high])
    sigma = np.maximum(_ACTION_SHARE * np.ptp(bounds, axis=0), 1e-100)
    if given is not None:
        sigma = checked_bandwidth("action_bandwidth", given, actions.axes.size)
    if actions.continuous:
        sigma = np.where(actions.axes.discrete & (given is None), _LEVEL_BANDWIDTH, sigma)
        return ActionKernel(sigma, bounds / sigma, np.empty((0, 0)))
    if given is not None and actions.count > _MAX_MIXED_ACTIONS:
        raise InputError(f"at most {_MAX_MIXED_ACTIONS:,} ordered actions can share a kernel; use a Box")
    places = actions.vectors(np.arange(0 if given is None else actions.count)) / sigma
    return ActionKernel(sigma, np.zeros((2, 1)), np.exp(-0.5 * cdist(places, places, "sqeuclidean")))


def choose_store(agent: Any, box: np.ndarray | None, horizon: float) -> AtomStore | LatticeStore:
    axes, sigma = agent.axes, agent.sigma.numpy()
    if agent.store == "lattice" and (agent.kernel or agent.max_atoms):
        raise InputError("a kernel and max_atoms are for store='exact'; the lattice is Gaussian and has no atoms")
    if agent.store != "exact" and not agent.kernel and not agent.max_atoms:
        smoothed = ~axes.discrete | (sigma > NARROW)
        lattice = LatticeStore(smoothed, agent.actions.count, box)
        extent = np.nan_to_num((axes.high - axes.low) / sigma, posinf=1 / 0.04)[smoothed]
        if agent.store == "lattice":
            if lattice.dimensions > MAX_SMOOTHED or lattice.weights_needed(extent) > MAX_WEIGHTS:
                raise InputError(
                    f"a lattice takes up to {MAX_SMOOTHED} dimensions and {MAX_WEIGHTS:,} weights, not "
                    f"{lattice.dimensions} and {lattice.weights_needed(extent):.2g}; "
                    "widen bandwidth or use store='exact'"
                )
            return lattice
        suits = lattice.dimensions <= _AUTO_SMOOTHED and not (smoothed & axes.discrete).any()
        if suits and lattice.weights_needed(extent) <= _AUTO_WEIGHTS:
            return lattice
    budget = agent.max_atoms or (None if agent.store == "exact" else max(DEFAULT_BUDGET, 4 * agent.actions.count))
    if budget and budget < 2 * max(agent.actions.count, 1):
        raise InputError(f"max_atoms must be at least twice the number of actions, {2 * max(agent.actions.count, 1)}")
    return AtomStore(budget, horizon)
