"""A distance between factored states, as data. Environments suggest one, and SBQ uses it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sbq_torch.errors import one_of

KINDS = ("auto", "hamming", "manhattan", "euclidean")
ANY = -1  # in an excluded pattern


@dataclass(frozen=True)
class Metric:
    """A distance that adds up over factors: d = sum of w_i d_i, or the root of the sum of their squares.

    kind: "hamming" (d_i is 0 or 1), "manhattan" (d_i is the gap between values or bin centres), "euclidean"
        (the same gaps, squared and rooted), or "auto" (Hamming on discrete factors, bins apart on Box axes).
    weights: one w_i per factor. `math.inf` means "must be equal", and 0 ignores the factor.
    tables: per factor, None or a symmetric square table that replaces d_i. `math.inf` means "never neighbours".
    excluded: disjoint patterns of states that do not exist, such as walls: one level per factor, counted from 0,
        or -1 for any level. They are left out when weights are normalised.
    """

    kind: str = "auto"
    weights: Sequence[float] | None = None
    tables: Sequence[Any] | None = None
    excluded: Sequence[Sequence[int]] = ()


MetricLike = str | Metric | Mapping[str, Any] | Callable[[Any, Any], float]


def as_metric(name: str, value: Any) -> Metric | Callable[[Any, Any], float]:
    if isinstance(value, Mapping):
        keys = [field.name for field in fields(Metric)]
        value = Metric(**{one_of(f"{name} key", key, keys): item for key, item in value.items()})
    if callable(value):
        return value
    metric = value if isinstance(value, Metric) else Metric(value)
    one_of(name, metric.kind, KINDS)
    return metric
