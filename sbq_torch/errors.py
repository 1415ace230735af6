"""The library's errors, and the checks on settings that raise them."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """A setting, name, space, file or transition that cannot be used. The message is one line."""


class DivergenceError(ArithmeticError):
    """An agent's values grew past anything its rewards can explain."""


class NoStructureWarning(UserWarning):
    """The observation space gives SBQ nothing to generalise over."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> float:
    """Return `value` as a finite float in [low, high], or in (low, high] with `above`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    if not low <= float(value) <= high or (above and value == low):
        upper = f" and at most {high:g}" if high < math.inf else ""
        raise InputError(f"{name} must be {'above' if above else 'at least'} {low:g}{upper}, not {value!r}")
    return float(value)


def whole(name: str, value: Any, low: int = 0, high: float = math.inf) -> int:
    """Return `value` as an int in [low, high]. Whole floats such as 1e4 count."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        upper = f" and at most {high:,}" if high < math.inf else ""
        raise InputError(f"{name} must be at least {low}{upper}, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return value


def one_of(kind: str, name: Any, known: Collection[str]) -> str:
    """Return `name` if it is known; otherwise name the nearest match, or list them all."""
    if isinstance(name, str) and name in known:
        return name
    nearest = difflib.get_close_matches(str(name), known, n=1)
    fix = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known) or 'nothing'}"
    raise InputError(f"unknown {kind} {name!r}; {fix}")
