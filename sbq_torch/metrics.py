"""Distances between factored states, as plain data that a settings file or a checkpoint can hold."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A distance that adds up over factors: d = sum of w_i d_i, or the root of the sum of their squares.

    kind: "hamming" (d_i is 0 or 1), "manhattan" (d_i is the gap between values or bin centres), "euclidean"
        (the same gaps, squared and rooted), or "auto" (Hamming on discrete factors, bins apart on Box axes).
    weights: one w_i per factor. `math.inf` means "must be equal", and 0 ignores the factor.
    tables: per factor, None or a symmetric square table that replaces d_i. `math.inf` means "never neighbours".
    excluded: disjoint patterns of states that do not exist, such as walls, with None for "any value". They are
        left out when weights are normalised.
    """

    kind: str = "auto"
    weights: Sequence[float] | None = None
    tables: Sequence[Sequence[Sequence[float]] | None] | None = None
    excluded: Sequence[Sequence[int | None]] = ()
