"""SBQ's values at states that it has not seen, in torch: `rule.appraise` and `greedy.tabular_rules` for a batch."""

from typing import Any

import numpy as np
import torch

from sbq_torch.agents.frozen import Constants, Frozen, demoted, in_chunks

from .geometry import DIVISOR, FIRST_COST, SIZE, SOURCE
from .tiles import FACTOR, FIRST_ACTION, FIRST_ROW, MATURE, ROWS, SHARED, SHIFT, STRIDE, TILING, VISITS, WIDTH, Tiles


class _Tiles(Constants):
    def __init__(self, tiles: Tiles) -> None:
        super().__init__(parts=tiles.layout.parts, tilings=tiles.layout.tilings, table=tiles.table)
        self._singles = tiles.layout.singles

    def forward(self, digits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The part of the values that all actions share, and the rest."""
        parts = self.parts
        places = (digits[:, parts[:, FACTOR]] + parts[:, SHIFT]) // parts[:, WIDTH] * parts[:, STRIDE]
        rows = digits.new_zeros(digits.shape[0], len(self.tilings)).index_add(1, parts[:, TILING], places)
        tiles = self.table[rows % self.tilings[:, ROWS] + self.tilings[:, FIRST_ROW]]
        familiar = (tiles[:, : self._singles, VISITS] >= MATURE).all(dim=1, keepdim=True)
        return tiles[..., SHARED].sum(dim=1, keepdim=True), tiles[..., FIRST_ACTION:].sum(dim=1) * familiar


class Broadcasts(Frozen):
    """Its `values` takes digits."""

    def __init__(self, state: Any, level: float) -> None:
        table, geometry = state.table, state.graph.geometry
        seen, beyond = table.directory.states[: table.directory.used[0]], len(geometry.distances)
        super().__init__(
            keys=(seen[:, geometry.parts[:, SOURCE]] // geometry.parts[:, DIVISOR] % geometry.parts[:, SIZE]).T,
            costs=geometry.costs.astype(np.int64) % (beyond + 1),  # out of reach becomes one rank more
            sums=np.pad(geometry.sums.astype(np.int64), (0, 1), constant_values=-1) % (beyond + 1),
            weights=np.append(state.kernel.weights, 0.0),
            sent=state.kernel.beta0 * state.kernel.sent[: len(seen)],
        )
        self.tiles = _Tiles(state.tiles) if len(state.tiles.rows) else None
        self._parts, self._initial_value, self._level = geometry.parts.tolist(), table.initial_value, level
        self._judges, self._needs_evidence = table.judges, table.needs_evidence

    def _heard(self, digits: torch.Tensor) -> torch.Tensor:
        ranks = digits.new_zeros(digits.shape[0], len(self.sent))
        for index, part in enumerate(self._parts):
            key = digits[:, part[SOURCE], None] // part[DIVISOR] % part[SIZE]
            ranks = self.sums[ranks, self.costs[part[FIRST_COST] + key * part[SIZE] + self.keys[index]]]
        return self.weights[ranks] @ self.sent

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        values = self._initial_value + in_chunks(self._heard, vectors, len(self.sent))
        unknown = self._initial_value
        if self.tiles is not None:
            unknown, by_action = self.tiles(vectors)
            values = values + by_action + unknown
        known, values = values != unknown, values + self._level
        return demoted(values, known) if self._needs_evidence and (greedy or self._judges) else values
