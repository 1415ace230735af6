"""What `fit_log` leaves with an agent, so that its greedy choices keep to what the log supports.

Each state falls in a cell: its own if the log has it, and otherwise a leaf of a tree. A cell has a number for each
action. It holds until the agent learns from anything else.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.jit import Packed, native
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.index import Index, build_index, find_digits, read_digits
from sbq_torch.spaces.tensors import is_tracing

from .frozen import Constants, Digits, Frozen, SortedIndex, demoted
from .hooks import Hooks

COLUMN, LOW, HIGH, CHILD = range(4)
_REMOTEST = 10.0


class Cells(NamedTuple):
    factors: Factors
    states: np.ndarray  # the digits of those with a cell of their own. These cells come first, and then one per node
    sums: np.ndarray  # [sums, factors]: whole weights. A state's columns are its digits, and then these sums of them
    nodes: np.ndarray  # go to CHILD if LOW <= column <= HIGH, and else to the node after it. A leaf leads to itself

    def finder(self) -> Callable[[np.ndarray], np.ndarray]:
        """Vectors -> their cells."""
        index = build_index(self.factors, self.states, np.array([len(self.states)]), len(self.states))
        return functools.partial(_find_cells, Packed(index), self.sums, self.nodes)


@native
def _find_cells(index: Index, sums: np.ndarray, nodes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    cells, digits = np.empty(len(vectors), np.int64), index.digits
    for row in range(len(vectors)):
        read_digits(index, vectors[row])
        cell, at = find_digits(index), 0
        while cell < 0 and nodes[at, CHILD] != at:
            column = nodes[at, COLUMN]
            value = digits[column] if column < len(digits) else 0
            for factor in range(0 if column < len(digits) else len(digits)):
                value += sums[column - len(digits), factor] * digits[factor]
            at = nodes[at, CHILD] + ((value < nodes[at, LOW]) | (value > nodes[at, HIGH]))
        cells[row] = cell if cell >= 0 else index.used[0] + at
    return cells


class Caution(NamedTuple):
    cells: Cells
    offsets: np.ndarray  # [cells, choices]: added to the agent's values; minus infinity where there is no support
    choices: np.ndarray  # [cells, choices, axes] in a Box, and otherwise empty
    visits: np.ndarray  # [states with a cell, choices]
    whitening: np.ndarray  # for `remoteness`, which multiplies the offsets
    stands_alone: bool = False  # whether the offsets are the whole values, as in a table


def remoteness(whitening: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """[rows, 1]: how much larger errors are than at the log's typical states, if those lie in a Gaussian cloud.

    `whitening` has a row for each of the cloud's directions: weights for the axes, and then a constant.
    """
    squares = (vectors.double() @ whitening[:, :-1].T + whitening[:, -1]).square().sum(dim=1, keepdim=True)
    return ((squares - whitening.shape[0]) / 4).clamp(0, _REMOTEST).exp()


class Guard(Constants):
    """A `Caution` in torch."""

    def __init__(self, caution: Caution) -> None:
        (factors, states, sums, nodes), self.stands_alone = caution.cells, caution.stands_alone
        super().__init__(
            sums=sums, nodes=nodes, offsets=caution.offsets, choices=caution.choices, whitening=caution.whitening
        )
        self.digits, self.index, self._states = Digits(factors), SortedIndex(states), len(states)
        depths = np.zeros(len(nodes), int)
        for at in np.flatnonzero(nodes[:, CHILD] != np.arange(len(nodes))):
            depths[nodes[at, CHILD] :][:2] = depths[at] + 1
        self._depth = int(depths.max())

    def cells(self, vectors: torch.Tensor) -> torch.Tensor:
        digits = self.digits(vectors)
        columns = torch.cat([digits, (digits[:, None] * self.sums).sum(dim=2)], dim=1)
        at = torch.zeros_like(digits[:, 0])
        for _ in range(self._depth):
            column, low, high, child = self.nodes[at].unbind(dim=1)
            value = columns.gather(1, column[:, None])[:, 0]
            at = child + ((value < low) | (value > high)).long()
        if not self._states:
            return at
        rows, found = self.index(digits)
        return torch.where(found, rows, self._states + at)

    def forward(self, vectors: torch.Tensor, cells: torch.Tensor, own: Callable[[], torch.Tensor]) -> torch.Tensor:
        offsets = self.offsets[cells]
        if self.stands_alone:
            return offsets
        supported = offsets > -torch.inf
        return demoted(own() + torch.where(supported, offsets, 0.0) * remoteness(self.whitening, vectors), supported)


class Guarded(Frozen):
    """An agent's own copy in torch, under its guard. In a Box, that copy gives values `among` each row's actions."""

    def __init__(self, guard: Guard, own: Any) -> None:
        super().__init__()
        self.guard, self.own = guard, own

    def _among(self, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cells = self.guard.cells(vectors)
        choices = self.guard.choices[cells]
        return self.guard(vectors, cells, lambda: self.own.among(vectors, choices)), choices

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        if len(self.guard.choices):
            return self._among(vectors)[0].amax(dim=1, keepdim=True)
        return self.guard(vectors, self.guard.cells(vectors), lambda: self.own.values(vectors, False))

    def best(self, vectors: torch.Tensor) -> torch.Tensor:
        values, choices = self._among(vectors)
        return choices.gather(1, values.argmax(dim=1)[:, None, None].expand(-1, 1, choices.shape[2]))[:, 0]

    def at(self, vectors: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.own.at(vectors, actions)


class Cautious(Hooks):
    """The part of an agent that keeps a `Caution`, in flat buffers."""

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        for name in ("header", "states", "sums", "nodes", "visits"):
            self._add_optional_buffer(f"caution_{name}", np.zeros(0, np.int64))
        for name in ("layout", "offsets", "choices", "whitening"):
            self._add_optional_buffer(f"caution_{name}", np.zeros(0))

    def _keep_caution(self, caution: Caution) -> None:
        header = np.array([self.steps, caution.offsets.shape[1], caution.stands_alone])
        arrays = {"header": header, "layout": caution.cells.factors.layout()}
        for name, array in (arrays | caution.cells._asdict() | caution._asdict()).items():
            if isinstance(array, np.ndarray):
                self._hold(f"caution_{name}", array.astype(self._arrays[f"caution_{name}"].dtype).ravel())

    def _is_cautious(self) -> bool:
        header = self._arrays["caution_header"]
        return len(header) > 0 and header[0] == self.steps

    def _caution(self) -> Caution:
        arrays = {name.removeprefix("caution_"): array for name, array in self._arrays.items() if "caution_" in name}
        (_, width, stands_alone), nodes = arrays["header"], arrays["nodes"].reshape(-1, CHILD + 1)
        states, sums = (arrays[name].reshape(-1, self.axes.size) for name in ("states", "sums"))
        return Caution(
            Cells(_factors_from(self.axes, arrays["layout"]), states, sums, nodes),
            arrays["offsets"].reshape(-1, width),
            arrays["choices"].reshape(-1, width, self.actions.axes.size),
            arrays["visits"].reshape(-1, width),
            arrays["whitening"].reshape(-1, self.axes.size + 1),
            bool(stands_alone),
        )

    def _guard_on_cpu(self) -> tuple[Guard, Callable[[np.ndarray], np.ndarray]]:
        """And what finds its cells. A cached property would not do, as `torch.jit.trace` reads every one."""
        if "_guarding" not in vars(self):
            vars(self)["_guarding"] = Guard(caution := self._caution()), caution.cells.finder()
        return vars(self)["_guarding"]

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        vars(self).pop("_guarding", None)

    def _cautious_values(self, vectors: torch.Tensor, own: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The values of finite actions, given the agent's own."""
        if is_tracing() or not vectors.is_cpu:
            guard = Guard(self._caution()).on(vectors.device)
            return guard(vectors, guard.cells(vectors), own)
        guard, find = self._guard_on_cpu()
        return guard(vectors, torch.from_numpy(find(vectors.detach().double().contiguous().numpy())), own)

    def _guarded(self, own: Callable[[], Frozen]) -> Frozen:
        if not self._is_cautious():
            return own()
        guard = Guard(self._caution())
        return Guarded(guard, None if guard.stands_alone else own())


def _factors_from(axes: Axes, layout: np.ndarray) -> Factors:
    return Factors(axes, [np.empty(0)] * axes.size).with_layout(layout, ~axes.discrete)
