"""The kernel sums again, in torch: on any device, in chunks of bounded size, and differentiable.

They pass over exactly the atoms that compiled code does, so that an agent is one function however it is called.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from .store import Contents
from .supremum import HORIZON

HUGE = 1e300  # exponents stop here, so that their differences stay numbers
_CHUNK_ENTRIES = 2**22
Exponents = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class View(NamedTuple):
    """How a store is read."""

    contents: Contents
    exponents: Exponents  # between queries and its states; HUGE where an atom is not read at all
    horizon: float  # an atom whose kernel is below exp(-horizon) of the nearest one's is passed over
    sharpness: float  # as in `Sums`


def gaussian(bandwidth: torch.Tensor) -> Exponents:
    """Minus the log of the kernel, between each of two sets of points."""
    return lambda x, y: (0.5 * ((x[:, None] - y) / bandwidth).clamp(-1e150, 1e150).square().sum(dim=-1)).clamp(max=HUGE)


def kernel_sums(view: View, queries: torch.Tensor, actions: int) -> torch.Tensor:
    """[queries, actions, (mu, nu)]. With 0 actions there is one column, and a query ends in its action's place."""
    states, places, weights = (tensor.to(queries.device) for tensor in view.contents)
    axes, columns = states.shape[1], places[:, 0].long() if actions else places.new_zeros(len(places), dtype=torch.long)

    def chunk_sums(chunk: torch.Tensor) -> torch.Tensor:
        found = view.exponents(chunk[:, :axes], states)
        relative = found - found.detach().amin(dim=1, keepdim=True)
        read = (relative <= view.horizon) & (found < HUGE / 2)
        if not actions:
            apart = view.sharpness * (chunk[:, None, axes:] - places).square().sum(dim=-1)
            relative, read = relative + apart, read & (apart < HORIZON)
        kernel = torch.where(read, torch.exp(-relative), 0.0)
        return weights.new_zeros(len(chunk), actions or 1, 2).index_add(1, columns, kernel[..., None] * weights)

    if not len(states) or not len(queries):
        return weights.new_zeros(len(queries), actions or 1, 2) + 0 * queries.sum()
    chunks = queries.split(max(1, _CHUNK_ENTRIES // states.numel()))
    if len(chunks) > 1 and torch.is_grad_enabled():  # recomputing each chunk keeps the backward pass bounded too
        return torch.cat(
            [checkpoint(chunk_sums, chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        )
    return torch.cat([chunk_sums(chunk) for chunk in chunks])
