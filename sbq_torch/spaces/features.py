"""Observations as input to a network."""

from typing import Any

import numpy as np
import torch

from sbq_torch.errors import InputError

from .axes import Axes
from .tensors import vectors_of

MAX_FEATURES = 2**20


class Features(torch.nn.Module):
    """Maps a batch of observations to one-hot codes of their discrete axes, followed by their Box axes unchanged."""

    starts: torch.Tensor
    discrete: torch.Tensor
    box: torch.Tensor
    blank: torch.Tensor

    def __init__(self, axes: Axes) -> None:
        super().__init__()
        self.axes = axes
        sizes = (axes.high - axes.low + 1)[axes.discrete]
        self.size = int(sizes.sum()) + int((~axes.discrete).sum())
        if self.size > MAX_FEATURES:
            raise InputError(f"one-hot input needs {self.size:,} features, over {MAX_FEATURES:,}; use smaller factors")
        starts = (np.cumsum(sizes) - sizes - axes.low[axes.discrete]).astype(np.int64)
        self.register_buffer("starts", torch.tensor(starts), persistent=False)
        self.register_buffer("discrete", torch.tensor(np.flatnonzero(axes.discrete)), persistent=False)
        self.register_buffer("box", torch.tensor(np.flatnonzero(~axes.discrete)), persistent=False)
        self.register_buffer("blank", torch.zeros(1, self.size), persistent=False)

    def forward(self, obs: Any) -> torch.Tensor:
        return self.encode(vectors_of(self.axes, obs))

    def encode(self, vectors: torch.Tensor) -> torch.Tensor:
        """Encode rows that `Axes` has already checked."""
        if not len(self.discrete):
            return vectors.to(self.blank)
        vectors, blank = vectors.to(self.blank.device), self.blank.expand(vectors.shape[0], -1)
        if not len(self.box):
            return blank.scatter(1, vectors.long() + self.starts, 1.0)
        out = blank.scatter(1, vectors[:, self.discrete].long() + self.starts, 1.0)
        out[:, self.size - len(self.box) :] = vectors[:, self.box].to(out)
        return out
