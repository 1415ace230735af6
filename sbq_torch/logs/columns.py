"""From a log's columns to Gymnasium spaces, and back to the log's own names and values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from gymnasium import Space, spaces

_NARROW = 256  # a range of whole numbers that is discrete however few of them are logged
_FEW = 64  # other numbers that are discrete, if they recur
_RECURRING = 10  # rows for each distinct value


class Column(NamedTuple):
    """With `labels`, the agent knows a value by its position among them. With `levels`, each has a bin of its own."""

    name: str
    labels: Sequence[str] | Sequence[float] = ()
    levels: Sequence[float] = ()

    @property
    def numbers(self) -> list[float]:
        """The labels, if they are numbers."""
        return [label for label in self.labels if not isinstance(label, str)]


class Names(NamedTuple):
    obs: list[Column]
    actions: list[Column]

    def to_data(self) -> dict[str, Any]:
        return {part: [column._asdict() for column in columns] for part, columns in self._asdict().items()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Names":
        return cls._make([Column(**column) for column in data[part]] for part in cls._fields)


class Measured(NamedTuple):
    column: Column
    low: float
    high: float
    whole: bool  # whether it is a range of whole numbers

    @property
    def is_discrete(self) -> bool:
        return self.whole or bool(self.column.levels)

    def __str__(self) -> str:
        if self.column.labels or self.column.levels:
            values = [
                f"{value:.12g}" if isinstance(value, float) else value
                for value in self.column.labels or self.column.levels
            ]
            return ", ".join(values[:8]) + f" and {len(values) - 8:,} more" * (len(values) > 8)
        return f"{'whole ' * self.whole}numbers from {self.low:.6g} to {self.high:.6g}"


def measure(name: str, parts: list[np.ndarray], labels: list[str], is_action: bool = False) -> Measured:
    if labels:
        return Measured(Column(name, labels), 0, len(labels) - 1, True)
    levels = np.unique(np.concatenate([pl.Series(part).unique().to_numpy() for part in parts]))
    low, high, recur = float(levels[0]), float(levels[-1]), len(levels) * _RECURRING <= len(parts[0])
    is_whole = bool((levels == levels.round()).all()) and max(-low, high) < 2**53
    # Each action costs memory and time, so gaps between them are worth closing.
    is_filled = high - low < (max(2 * len(levels), _FEW / 2) if is_action else max(_RECURRING * len(levels), _NARROW))
    if is_whole and is_filled and (high - low < _NARROW or recur):
        return Measured(Column(name), low, high, True)
    if (recur and len(levels) <= _FEW) or (is_whole and len(levels) <= _NARROW and (recur or is_action)):
        listed = levels.tolist()
        return (
            Measured(Column(name, listed), 0, len(listed) - 1, True)
            if is_action
            else Measured(Column(name, (), listed), low, high, False)
        )
    return Measured(Column(name), low, high, False)


def as_quantities(columns: list[Measured]) -> list[Measured]:
    """A kernel takes a discrete axis for labels, so whole numbers go in a Box to keep their order."""
    return [found._replace(whole=bool(found.whole and found.column.labels)) for found in columns]


def space_for(columns: list[Measured]) -> Space:
    low, high = np.array([(found.low, found.high) for found in columns], float).T
    if not any(found.whole for found in columns):
        return spaces.Box(low, high, dtype=np.float64)
    if len(columns) == 1:
        return spaces.Discrete(int(high[0] - low[0]) + 1, start=int(low[0]))
    if all(found.whole for found in columns):
        return spaces.MultiDiscrete((high - low + 1).astype(np.int64), start=low.astype(np.int64))
    return spaces.Tuple(space_for([found]) for found in columns)


def bins_for(columns: list[Measured]) -> list[Any]:
    """A table's `bins`."""
    levels = [np.array(found.column.levels) for found in columns if not found.whole]
    return [(found[:-1] / 2 + found[1:] / 2).tolist() if len(found) else None for found in levels]
