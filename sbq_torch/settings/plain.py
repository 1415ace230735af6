"""Settings as plain data for files, and as arrays."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.schedules import CONSTANT, Rate, Schedule

PYTHON_OBJECT = "python object"  # the key that marks, in a file, a value that files cannot hold


def plain(value: Any) -> Any:
    """Return a setting as JSON data. Infinities become text; a function or other object leaves only its name."""
    if isinstance(value, Rate):
        return plain(value.schedule)
    if isinstance(value, Schedule):
        return value.start if value.kind == CONSTANT else str(value)
    if isinstance(value, np.ndarray | np.generic) or type(value).__name__ == "Tensor":
        return plain(value.tolist())
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return {PYTHON_OBJECT: f"{named.__module__}:{named.__qualname__}"}


def is_python_object(value: Any) -> bool:
    """Whether `plain` left only a name here."""
    return isinstance(value, dict) and PYTHON_OBJECT in value


def float_array(name: str, value: Any) -> np.ndarray:
    """Return a setting as an array of floats. It may hold the text "inf", as `plain` writes it."""
    try:
        array = np.array(plain(value), dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if np.isnan(array).any():
        raise InputError(f"{name} must hold only numbers, in rows of equal length, not {value!r:.60}")
    return array


def per_axis(name: str, value: Any, axes: int) -> np.ndarray:
    """Return one number, or one per axis, as one per axis."""
    array = float_array(name, value)
    if array.shape not in ((), (1,), (axes,)):
        raise InputError(f"{name} needs one number, or {axes} (one per axis), not {value!r:.60}")
    return np.broadcast_to(array, axes).copy()


def first_difference(ours: Any, theirs: Any, path: str = "") -> str | None:
    """Name the first place where two pieces of plain data differ. 1 equals 1.0."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        found = (first_difference(ours.get(key), theirs.get(key), f"{path}.{key}") for key in {**ours, **theirs})
        return next(filter(None, found), None)
    return None if ours == theirs else f"{path[1:]} is {theirs!r:.80} there and {ours!r:.80} here"
