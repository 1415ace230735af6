"""Kernel sums in torch: on any device, in chunks of bounded size, and differentiable."""

from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

from .atoms import HUGE

_CHUNK_ENTRIES = 2**22
Exponents = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def gaussian(bandwidth: torch.Tensor) -> Exponents:
    """Minus the log of the kernel, between each of two sets of points."""
    return lambda x, y: (0.5 * ((x[:, None] - y) / bandwidth).square().sum(dim=-1)).clamp(max=HUGE)


def kernel_sums(
    queries: torch.Tensor,
    states: torch.Tensor,
    exponents: Exponents,
    weights: torch.Tensor,
    columns: torch.Tensor,
    width: int,
    horizon: float,
) -> torch.Tensor:
    """[queries, width, (mu, nu)]: each atom's weights times its kernel, added into its column.

    As in the compiled store, kernels are relative to the nearest atom's, and dropped beyond the horizon.
    """

    def chunk_sums(chunk: torch.Tensor) -> torch.Tensor:
        found = exponents(chunk, states)
        relative = found - found.detach().amin(dim=1, keepdim=True)
        kernel = torch.where((relative <= horizon) & (found < HUGE), torch.exp(-relative), 0.0)
        return weights.new_zeros(len(chunk), width, 2).index_add(1, columns, kernel[..., None] * weights)

    if not len(states) or not len(queries):
        return weights.new_zeros(len(queries), width, 2) + 0 * queries.sum()
    chunks = queries.split(max(1, _CHUNK_ENTRIES // states.numel()))
    if len(chunks) > 1 and torch.is_grad_enabled():  # recomputing each chunk keeps the backward pass bounded too
        return torch.cat(
            [checkpoint(chunk_sums, chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        )
    return torch.cat([chunk_sums(chunk) for chunk in chunks])
