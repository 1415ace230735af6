"""The exact store and the lattice in torch: on any device, in chunks of bounded size, and differentiable.

They pass over exactly the atoms that compiled code does, so that an agent is one function however it is called.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.frozen import Constants, Frozen, SortedIndex, demoted, in_chunks

from .atoms import HUGE, Kernel, user_exponents
from .lattice import FAR, Lattice
from .state import State, fallback, units
from .store import MU, NEGLIGIBLE, NU, Contents
from .supremum import CLIMBS, HILLS, HORIZON, NO_DATA, SCAN_SPACING, SETTLED


class FrozenQ(Frozen):
    def at(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """[rows]: q at these actions in a Box."""
        return self.among(vectors, actions[:, None])[:, 0]

    def among(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """[rows, choices]: likewise, for actions of shape [rows, choices, axes]."""
        raise NotImplementedError


class AtomSums(Constants):
    """States -> `Sums.weights` for each, as [rows, entries, (MU, NU)]. `actions` is 0 for a Box."""

    def __init__(self, contents: Contents, sigma: Any, horizon: float, actions: int, kernel: Kernel | None) -> None:
        # One atom without mass stands in for none.
        held = contents if len(contents.states) else Contents._make(np.zeros((1, c.shape[1])) for c in contents)
        super().__init__(**held._asdict())
        self.register_buffer("sigma", sigma if torch.is_tensor(sigma) else torch.tensor(sigma))
        self._horizon, self._actions, self._kernel, self.cost = horizon, actions, kernel, held.states.size

    def exponents(self, queries: torch.Tensor) -> torch.Tensor:
        """Minus the log of the kernel, or HUGE where an atom is not read at all."""
        if self._kernel:
            return user_exponents(self._kernel, queries, self.states)
        gaps = ((queries[:, None] - self.states) / self.sigma).clamp(-1e150, 1e150)
        return (0.5 * gaps.square().sum(dim=-1)).clamp(max=HUGE)

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        found = self.exponents(queries)
        relative = found - found.detach().amin(dim=1, keepdim=True)
        kernel = torch.where((relative <= self._horizon) & (found < HUGE / 2), torch.exp(-relative), 0.0)
        if not self._actions:
            return kernel[..., None] * self.weights
        weighted = kernel[..., None] * self.weights
        columns = self.places[None, :, :1].long().expand_as(weighted)
        return kernel.new_zeros(kernel.shape[0], self._actions, 2).scatter_add(1, columns, weighted)


class WidenedSums(AtomSums):
    """A lattice's nodes as atoms, to read it with another bandwidth."""

    def __init__(
        self, lattice: Lattice, contents: Contents, own: np.ndarray, sigma: torch.Tensor, actions: int
    ) -> None:
        width = (sigma**2 - 0.5 * torch.tensor(own) ** 2).sqrt()  # depositing has applied half the variance
        super().__init__(contents, width, math.inf, actions, None)
        reach = (lattice.width // 2 * width.detach() / torch.tensor(math.sqrt(0.5) * own) - 1e-9).ceil()
        self.register_buffer("reach", torch.where(torch.tensor(lattice.scale > 0), reach, 0.5))  # in nodes
        self.register_buffer("scale", torch.tensor(np.where(lattice.scale > 0, lattice.scale, 1.0)))

    def exponents(self, queries: torch.Tensor) -> torch.Tensor:
        ahead = (self.states * self.scale).round() - (queries.detach() * self.scale).clamp(-FAR, FAR).floor()[:, None]
        return torch.where(
            ((ahead > -self.reach) & (ahead <= self.reach)).all(dim=-1), super().exponents(queries), HUGE
        )


class LatticeSums(Constants):
    """`lattice.read` for a batch: it gathers only the nodes round each state."""

    def __init__(self, lattice: Lattice) -> None:
        used, smoothed = lattice.directory.used[0], np.flatnonzero(lattice.scale)
        corners = np.zeros((2 ** len(smoothed), len(lattice.scale)), dtype=np.int64)
        corners[:, smoothed] = np.arange(len(corners))[:, None] >> np.arange(len(smoothed)) & 1
        weights = lattice.weights[: max(used, 1)].reshape(-1, lattice.weights[0, 0].size)
        super().__init__(weights=weights, scale=lattice.scale, corners=corners, places=lattice.places)
        self.index, self._smoothed = SortedIndex(lattice.directory.states[:used]), smoothed.tolist()
        self._width, self._spacing, self._nodes = lattice.width, lattice.spacing, len(lattice.shares)
        self.cost = self._nodes * weights.shape[1]

    def forward(self, queries: torch.Tensor) -> torch.Tensor:
        positions, width = (queries * self.scale).clamp(-FAR, FAR), self._width
        firsts = positions.detach().floor().long() - width // 2 + 1
        blocks, exist = self.index(torch.where(self.scale > 0, firsts // width, queries.long())[:, None] + self.corners)
        shares = queries.new_ones(queries.shape[0], 1)
        corner = place = torch.zeros_like(shares, dtype=torch.long)
        for bit, axis in enumerate(self._smoothed):
            nodes = firsts[:, axis, None] + torch.arange(width, device=queries.device)
            along = torch.exp(-(self._spacing * (nodes - positions[:, axis, None])).square())
            crossed = nodes // width - nodes[:, :1] // width
            shares = (shares[:, :, None] * (along * self._spacing / math.sqrt(math.pi))[:, None]).flatten(1)
            corner = (corner[:, :, None] + (crossed * 2**bit)[:, None]).flatten(1)
            place = (place[:, :, None] * width + (nodes % width)[:, None]).flatten(1)
        gathered = self.weights[blocks.gather(1, corner) * self._nodes + place]
        return ((shares * exist.gather(1, corner))[:, None] @ gathered)[:, 0].unflatten(1, (-1, 2))


class FrozenRatio(FrozenQ):
    """`reading.py` and `supremum.py` for a batch."""

    def __init__(self, state: State, sums: AtomSums | LatticeSums, level: float) -> None:
        search, wandering = state.search, state.wandering
        arrays = {"box": search.box, "scan": search.scan[:-1], "limits": wandering.box, "whole": wandering.whole}
        super().__init__(mixing=state.mixing, action_bandwidth=state.action_bandwidth, **arrays)
        self.sums, self._sharpness, self._needs_evidence = sums, state.sums.sharpness, state.needs_evidence
        self._units, self._fallback, self._level = float(units(state)), float(fallback(state)), level
        self._boxed = not len(state.values)
        self._cost = sums.cost + self._boxed * len(sums.places) * (len(self.scan) + HILLS * len(self.whole))

    def _ratio(self, sums: torch.Tensor, otherwise: float) -> tuple[torch.Tensor, torch.Tensor]:
        known = sums[..., MU] > NEGLIGIBLE
        return torch.where(
            known, sums[..., NU] / torch.where(known, sums[..., MU], 1.0) * self._units, otherwise
        ), known

    def _kernel(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Between points in the Box and the entries; and the gaps between them."""
        gaps = self.sums.places - points[..., None, :]
        exponents = self._sharpness * gaps.square().sum(dim=-1)
        return torch.where(exponents < HORIZON, torch.exp(-exponents), 0.0), gaps

    def _height(self, sums: torch.Tensor, points: torch.Tensor, otherwise: float) -> tuple[torch.Tensor, torch.Tensor]:
        """At one point for each row, with its gradient."""
        kernel, gaps = self._kernel(points)
        weighted = kernel[..., None] * sums
        total, pull = weighted.sum(dim=1), gaps.mT @ weighted
        height, known = self._ratio(total, otherwise)
        slope = (
            2 * self._sharpness * (pull[..., NU] * self._units - height[:, None] * pull[..., MU]) / total[:, MU, None]
        )
        return height, torch.where(known[:, None], slope, 0.0)

    def _climb(self, sums: torch.Tensor, point: torch.Tensor, otherwise: float) -> tuple[torch.Tensor, torch.Tensor]:
        value, gradient = self._height(sums, point, otherwise)
        stride = torch.full_like(value, 0.5)
        for _ in range(CLIMBS):
            gradient = torch.where(torch.where(gradient > 0, point >= self.box[1], point <= self.box[0]), 0.0, gradient)
            steepness = gradient.square().sum(dim=1).sqrt()
            moves = (stride >= SETTLED) & (steepness > 0)
            trial = (point + torch.where(moves, stride / steepness, 0.0)[:, None] * gradient).clamp(
                self.box[0], self.box[1]
            )
            reached, slope = self._height(sums, trial, otherwise)
            travel, bend = (trial - point).square().sum(dim=1), ((trial - point) * (gradient - slope)).sum(dim=1)
            better = moves & (reached > value)
            onward = torch.where(bend > 0, (slope.square().sum(dim=1).sqrt() * travel / bend).clamp(max=1.0), 1.0)
            shorter = torch.where(bend > 0, torch.minimum(steepness * travel / bend, stride / 2), stride / 4)
            value, stride = torch.where(better, reached, value), torch.where(better, onward, shorter)
            point, gradient = torch.where(better[:, None], trial, point), torch.where(better[:, None], slope, gradient)
        return value, point

    def _peak(self, sums: torch.Tensor, otherwise: float) -> torch.Tensor:
        promising = self.sums.places[self._ratio(sums, -math.inf)[0].argmax(dim=1)].clamp(self.box[0], self.box[1])
        scan = torch.cat([self.scan.expand(sums.shape[0], -1, -1), promising[:, None]], dim=1)
        scanned = self._ratio(self._kernel(self.scan)[0] @ sums, otherwise)[0]
        heights = torch.cat([scanned, self._height(sums, promising, otherwise)[0][:, None]], dim=1)
        best, peak = torch.full_like(heights[:, 0], -math.inf), promising
        for _ in range(HILLS):
            top, start = heights.max(dim=1, keepdim=True)
            value, point = self._climb(
                sums, scan.gather(1, start[..., None].expand(-1, -1, len(self.whole)))[:, 0], otherwise
            )
            better = (value > best) & (top[:, 0] > -math.inf)
            best, peak = torch.where(better, value, best), torch.where(better[:, None], point, peak)
            apart = (scan - point[:, None]).abs().amax(dim=-1) > SCAN_SPACING
            heights = torch.where(apart, heights, -math.inf).scatter(1, start, -math.inf)
        return peak

    def _at(self, sums: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return self._ratio(self._kernel(places)[0] @ sums, self._fallback)[0] + self._level

    def _each(self, function: Callable[[torch.Tensor], torch.Tensor], vectors: torch.Tensor) -> torch.Tensor:
        return in_chunks(lambda rows: function(self.sums(rows)), vectors.double(), self._cost)

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        if self._boxed:
            return self._each(lambda sums: self._at(sums, self._peak(sums.detach(), self._fallback)[:, None]), vectors)
        sums = self._each(lambda sums: self.mixing @ sums if len(self.mixing) else sums, vectors)
        values, known = self._ratio(sums, self._fallback)
        return demoted(values + self._level, known) if greedy and self._needs_evidence else values + self._level

    def best(self, vectors: torch.Tensor) -> torch.Tensor:
        def with_evidence(sums: torch.Tensor) -> torch.Tensor:
            peak = self._peak(sums, self._fallback)
            if not self._needs_evidence:
                return peak
            has_data = self._height(sums, peak, NO_DATA)[0] > NO_DATA
            return torch.where(has_data[:, None], peak, self._peak(sums, NO_DATA))

        wanted = self._each(with_evidence, vectors) * self.action_bandwidth
        return torch.where(self.whole, (wanted + 0.5).floor(), wanted).clamp(self.limits[0], self.limits[1])

    def among(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        def read(rows: torch.Tensor) -> torch.Tensor:
            return self._at(self.sums(rows[:, :axes]), rows[:, axes:].unflatten(1, actions.shape[1:]))

        axes, joined = vectors.shape[1], torch.hstack([vectors.double(), (actions / self.action_bandwidth).flatten(1)])
        return in_chunks(read, joined, self._cost)
