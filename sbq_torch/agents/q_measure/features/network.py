"""A user's encoder, and the kernel's features on its output."""

import math
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces

from sbq_torch.errors import InputError

from . import waves
from .prior import prior_for

_GAIN = 20.0  # of q's weights, which have further to go than an encoder's at the same learning rate


def checked_encoder(name: str, value: Any) -> Any:
    if not callable(value):
        raise InputError(f"{name} must be a torch.nn.Module, or a function that makes one, not {value!r:.60}")
    return value


class Network(torch.nn.Module):
    """Checked vectors -> the parts of their values, as `actions.py` has them."""

    directions: torch.Tensor
    phases: torch.Tensor
    runs: torch.Tensor

    def __init__(self, agent: Any, amplitudes: np.ndarray, cuts: np.ndarray) -> None:
        super().__init__()
        space, axes = agent.observation_space, agent.axes
        self.encoder = agent.encoder if isinstance(agent.encoder, torch.nn.Module) else agent.encoder()
        if not isinstance(self.encoder, torch.nn.Module):
            raise InputError(f"encoder() must return a torch.nn.Module, not {self.encoder!r:.60}")
        self._shape = (axes.size,) if space.shape is None else space.shape
        self._takes_indices = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        like = next(self.encoder.parameters(), torch.zeros(0))
        self.weights = torch.nn.Parameter(torch.zeros(len(amplitudes), dtype=like.dtype, device=like.device))
        size = self._code_size(torch.tensor(np.clip(0.0, axes.low, axes.high)).repeat(2, 1))
        directions, phases = waves.draw(agent.rng, np.zeros(size, dtype=bool), cuts, prior_for(agent))
        arrays = {
            "directions": math.tau * directions / (agent.bandwidth_scale * math.sqrt(size)),
            "phases": math.tau * phases,
            "runs": _GAIN * waves.by_part(cuts, amplitudes),
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array).to(self.weights))

    def _code_size(self, vectors: torch.Tensor) -> int:
        try:
            with torch.no_grad():
                codes = self.eval()._encode(vectors)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            shape = ", ".join(["rows", *map(str, self._shape)])
            raise InputError(f"the encoder must take a batch of shape ({shape}), but it raised: {error}") from error
        if not torch.is_tensor(codes) or codes.shape[:1] != (2,) or not codes.is_floating_point():
            raise InputError("the encoder must return one tensor of floats, with a row for each observation")
        return codes[0].numel()

    def _encode(self, vectors: torch.Tensor) -> torch.Tensor:
        dtype = torch.long if self._takes_indices else self.weights.dtype
        return self.encoder(vectors.reshape(-1, *self._shape).to(self.weights.device, dtype))

    def train(self, mode: bool = True) -> Self:
        """A part whose parameters are all frozen keeps its statistics too."""
        super().train(mode)
        for module in self.encoder.modules() if mode else ():
            if {weight.requires_grad for weight in module.parameters()} == {False}:
                module.eval()
        return self

    def restate(self, factor: float, shift: float) -> None:
        """Multiply all values by a factor, and then shift them."""
        self.weights.data *= factor
        self.weights.data[0] += shift / _GAIN

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        # Two constants join the code while it is normalised, so that even a code of one number keeps its meaning.
        codes = self._encode(vectors).unsqueeze(-1).flatten(1)
        padded = torch.nn.functional.pad(torch.nn.functional.pad(codes, (0, 1), value=0.5), (0, 1), value=-0.5)
        codes = torch.nn.functional.layer_norm(padded, padded.shape[1:])[:, :-2]
        features = torch.cos(torch.addmm(self.phases, codes, self.directions))
        return (features @ (self.weights[:, None] * self.runs)).double()
