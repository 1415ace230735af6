"""What an agent has learned, copied into plain torch operations: for other devices, and for `torch.export`."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from sbq_torch.errors import InputError
from sbq_torch.exploration import SMALLEST_GAP, VISIBLE_GAP
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.index import hashing_strides
from sbq_torch.spaces.tensors import assert_inside, flattened, is_tracing

_CHUNK_ENTRIES = {"cpu": 2**22, "cuda": 2**26}


class Constants(torch.nn.Module):
    """Holds a copy of each array as a buffer."""

    def __init__(self, **arrays: Any) -> None:
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(np.ascontiguousarray(array)))

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Constants follow a change of device, and keep their dtypes."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse=False)


class Frozen(Constants):
    """Functions of checked [rows, axes] vectors."""

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        """What the agent's `greedy_values` gives, or else its `forward`."""
        raise NotImplementedError

    def best(self, vectors: torch.Tensor) -> torch.Tensor:
        """[rows, axes]: the greedy actions in a Box."""
        raise NotImplementedError

    def on(self, device: torch.device) -> Self:
        """Move the constants. Unlike `to`, this leaves alone any layers that are the agent's own, and can be traced."""
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False) if isinstance(module, Constants) else ():
                setattr(module, name, buffer.to(device))
        return self


class GreedyPolicy(Constants):
    """A batch of observations, and perhaps a [rows, actions] mask -> the greedy actions. A tie goes to the first.

    Observations and actions have their space's shape after the first dimension. Those of a Tuple or Dict are flat rows.
    """

    def __init__(self, frozen: Frozen, axes: Axes, actions: Actions) -> None:
        listed = actions.vectors(actions.empty_codes(0) if actions.continuous else np.arange(actions.count))
        super().__init__(limits=axes.limits, listed=actions.axes.batch(listed))
        self.frozen, self._axes, self._continuous = frozen, axes, actions.continuous

    def forward(self, obs: Any, mask: torch.Tensor | None = None) -> torch.Tensor:
        vectors = flattened(self._axes, obs)
        assert_inside(self.limits, vectors)
        if self._continuous:
            if mask is not None:
                raise InputError("an action mask needs discrete actions")
            return self.frozen.best(vectors).detach().reshape(-1, *self.listed.shape[1:]).to(self.listed.dtype)
        return self.listed[only_allowed(self.frozen.values(vectors, True), mask).argmax(dim=1)]


class Digits(Constants):
    """`Factors.digits`."""

    def __init__(self, factors: Factors) -> None:
        discrete, boxed = factors.axes.discrete, np.flatnonzero(~factors.axes.discrete)
        cuts = np.full((len(boxed), max(map(len, factors.cuts)) + 1), np.inf)
        for row, axis in zip(cuts, boxed, strict=True):
            row[: len(factors.cuts[axis])] = factors.cuts[axis]
        super().__init__(low=np.where(discrete, factors.axes.low, 0).astype(np.int64), boxed=boxed, cuts=cuts)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        digits = vectors.long() - self.low
        if not len(self.boxed):
            return digits
        bins = torch.searchsorted(self.cuts, vectors[:, self.boxed].double().T.contiguous(), right=True)
        return digits.index_copy(1, self.boxed, bins.T)


class SortedIndex(Constants):
    """Finds rows of integers by a hash of each. Gives the position of each row sought, and whether it is there."""

    def __init__(self, rows: np.ndarray) -> None:
        strides = hashing_strides(rows.shape[1])
        order = np.argsort(rows @ strides, kind="stable")
        nowhere = np.full((1, rows.shape[1]), np.iinfo(np.int64).min)  # so that a search past the end finds a row
        padded = {"rows": np.vstack([rows[order], nowhere]), "order": np.append(order, 0)}
        super().__init__(strides=strides, hashes=np.append(rows[order] @ strides, np.iinfo(np.int64).max), **padded)

    def forward(self, sought: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        place = torch.searchsorted(self.hashes, (sought * self.strides).sum(dim=-1))
        return self.order[place], (self.rows[place] == sought).all(dim=-1)


def only_allowed(values: torch.Tensor, masks: Any) -> torch.Tensor:
    if masks is None:
        return values
    return values.masked_fill(torch.as_tensor(masks, device=values.device) == 0, -torch.inf)


def demoted(values: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """`exploration.demote`, for a batch."""
    lowest = torch.where(known, values.detach(), torch.inf).amin(dim=1, keepdim=True)
    below = lowest - (VISIBLE_GAP * lowest.abs()).clamp(min=SMALLEST_GAP)
    return torch.where(known | lowest.isinf() | (values < below), values, below)


def in_chunks(function: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor, entries: int) -> torch.Tensor:
    """Apply a function that needs this many entries of memory for a row. A traced graph takes its rows all at once."""
    size = max(1, _CHUNK_ENTRIES.get(rows.device.type, _CHUNK_ENTRIES["cpu"]) // max(entries, 1))
    if is_tracing() or len(rows) <= size:
        return function(rows)
    if not torch.is_grad_enabled():
        return torch.cat([function(chunk) for chunk in rows.split(size)])
    # Recomputing each chunk keeps the backward pass bounded too.
    return torch.cat(
        [checkpoint(function, chunk, use_reentrant=False, preserve_rng_state=False) for chunk in rows.split(size)]
    )
