"""A tabular agent's values in torch. The compiled rules fill the tables, so they are the agent's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sbq_torch.agents.frozen import Digits, Frozen, SortedIndex
from sbq_torch.spaces.factors import Factors

MAX_LISTED_PAIRS = 2**25
_FEW_PAIRS = 2**20
_LISTED_AT_ONCE = 2**16
Values = Callable[[np.ndarray, bool], np.ndarray]  # (digits, greedy) -> [rows, actions]


class Rows(Frozen):
    """The values of a list of states. Its `values` takes their positions."""

    def __init__(self, values: Values, digits: np.ndarray) -> None:
        plain, greedy = values(digits, False), values(digits, True)
        self._alike = np.array_equal(plain, greedy)
        super().__init__(plain=plain, **({} if self._alike else {"greedy": greedy}))

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        return (self.greedy if greedy and not self._alike else self.plain).index_select(0, vectors)


class WholeTable(Frozen):
    """A row for every state. A factor whose size is given as 1 is passed over."""

    def __init__(self, factors: Factors, sizes: list[int], values: Values) -> None:
        strides = np.cumprod([1, *sizes[:0:-1]])[::-1]
        super().__init__(strides=strides * (np.array(sizes) > 1))

        def by_code(codes: np.ndarray, greedy: bool) -> np.ndarray:
            chunks = np.array_split(codes, math.ceil(len(codes) / _LISTED_AT_ONCE))
            return np.concatenate([values(chunk[:, None] // strides % sizes, greedy) for chunk in chunks])

        self.digits, self.rows = Digits(factors), Rows(by_code, np.arange(math.prod(sizes)))

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        return self.rows.values((self.digits(vectors) * self.strides).sum(dim=1), greedy)


class SeenTable(Frozen):
    """A row for each state seen. `unseen` gives the values of the rest from their digits; None has them all alike."""

    def __init__(self, factors: Factors, sizes: list[int], values: Values, seen: np.ndarray, unseen: Any) -> None:
        super().__init__(heeded=np.array(sizes) > 1)
        self.digits, self.index, self.unseen = Digits(factors), SortedIndex(seen), unseen
        self.rows, self._last = Rows(values, np.vstack([seen, _one_unseen(sizes, seen)])), len(seen)

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        digits = self.digits(vectors) * self.heeded
        rows, found = self.index(digits)
        listed = self.rows.values(torch.where(found, rows, self._last), greedy)
        return (
            listed if self.unseen is None else torch.where(found[:, None], listed, self.unseen.values(digits, greedy))
        )


def is_worth_listing(states: int, actions: int, seen: int, unseen_are_alike: bool) -> bool:
    """Whether to give every state a row. It makes reading a plain gather, but takes time and memory."""
    most = _FEW_PAIRS if unseen_are_alike else MAX_LISTED_PAIRS
    return states <= 4 * seen or states * actions <= most


def _one_unseen(sizes: list[int], seen: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    while (seen == (digits := rng.integers(sizes))).all(axis=1).any():
        pass
    return digits
