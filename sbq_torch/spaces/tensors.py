"""Batches of observations as tensors, which stay on their device and in a traced graph."""

import builtins
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from sbq_torch.errors import InputError

from .actions import Actions
from .axes import Axes

_BUILTINS = {(builtins, "min"): min, (builtins, "max"): max, (math, "pow"): math.pow}


def is_tracing() -> bool:
    """Whether torch is recording a graph, in which a value that passed through NumPy would become a constant."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


@contextlib.contextmanager
def plain_builtins() -> Iterator[None]:
    """`torch.export` puts functions of its own in the place of these, and Numba cannot compile those."""
    theirs = {place: getattr(*place) for place in _BUILTINS}
    try:
        for place, function in _BUILTINS.items():
            setattr(*place, function)
        yield
    finally:
        for place, function in theirs.items():
            setattr(*place, function)


def is_off_cpu(batch: Any) -> bool:
    return torch.is_tensor(batch) and not batch.is_cpu


def vectors_of(axes: Axes, batch: Any) -> torch.Tensor:
    """A batch as a checked [rows, axes] tensor, with its gradient if it has one."""
    if not (is_tracing() or is_off_cpu(batch)):
        rows = axes.checked(batch)
        keeps_gradient = torch.is_tensor(batch) and batch.requires_grad
        return batch.reshape(rows.shape) if keeps_gradient else torch.from_numpy(rows)
    vectors = flattened(axes, batch)
    if is_tracing():
        assert_inside(torch.tensor(axes.limits, device=vectors.device), vectors)
    elif not vectors.is_meta and not is_inside(torch.tensor(axes.limits, device=vectors.device), vectors):
        axes.checked(batch)  # names the fault
    return vectors


def codes_of(actions: Actions, batch: Any) -> torch.Tensor:
    """`Actions.codes` as a tensor, likewise."""
    vectors = vectors_of(actions.axes, batch)
    if actions.continuous:
        return vectors
    strides = np.cumprod([1, *actions.sizes[:0:-1]])[::-1]
    low, strides = torch.tensor(np.array([actions.axes.low, strides], np.int64), device=vectors.device)
    return ((vectors.long() - low) * strides).sum(dim=1)


def flattened(axes: Axes, batch: Any) -> torch.Tensor:
    """A tensor, or a tuple or dict of them that is shaped like the space, as [rows, axes]."""
    if isinstance(batch, Mapping | tuple):
        batch = torch.cat([part.double().unsqueeze(-1).flatten(1) for part in axes.parts(batch)], dim=1)
    if not torch.is_tensor(batch) or batch.ndim == 0 or batch.shape[1:] not in (axes.space.shape, (axes.size,)):
        shape = tuple(batch.shape) if torch.is_tensor(batch) else type(batch).__name__
        raise InputError(f"a batch of {axes.name}s from {axes.space} needs a tensor with a row for each, not {shape}")
    return batch.unsqueeze(-1).flatten(1)


def as_batch(axes: Axes, vectors: torch.Tensor) -> torch.Tensor:
    """`Axes.batch` for a tensor: rows in the space's own shape and dtype."""
    like = torch.from_numpy(axes.batch(np.zeros((0, axes.size))))
    return vectors.reshape(-1, *like.shape[1:]).to(like.dtype)


def is_inside(limits: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    low, high, whole = limits.unbind(dim=1)
    inside = (vectors >= low) & (vectors <= high)
    return (inside & ((whole == 0) | (vectors == vectors.floor())) if vectors.is_floating_point() else inside).all()


def assert_inside(limits: torch.Tensor, vectors: torch.Tensor) -> None:
    """A check that stays in an exported graph. `limits` are those of `Axes`."""
    torch._assert_async(is_inside(limits, vectors), "an observation is outside its space")
