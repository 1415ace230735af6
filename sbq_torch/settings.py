"""An agent's settings: which it has, how they are checked, and their form in files."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from .errors import InputError
from .schedules import CONSTANT, Schedule

Value = TypeVar("Value")
PYTHON_OBJECT = "python object"  # the key that marks, in a file, a value that files cannot hold


class Setting(Generic[Value]):
    """An agent attribute that is checked on assignment and takes effect at once.

    `check(name, value, *args, **options)` returns the value to keep. A `fixed` setting shapes what has been
    learned, so it cannot change after construction.
    """

    def __init__(self, check: Callable[..., Value], *args: Any, fixed: bool = False, **options: Any) -> None:
        self._check, self._args, self._options, self._fixed = check, args, options, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, agent: Any, value: Any) -> None:
        changing = self._name in vars(agent)
        if changing and self._fixed:
            raise InputError(f"{self._name} is fixed once an agent is built; pass it to {type(agent).__name__}(...)")
        vars(agent)[self._name] = checked = self._check(self._name, value, *self._args, **self._options)
        recorded = checked if isinstance(checked, Schedule) else value  # so that two spellings are one schedule
        if changing:
            agent.changed_settings[self._name] = recorded
        if not (changing and agent.steps):
            agent.initial_settings[self._name] = recorded
        agent.forget_views(buffers_changed=False)

    if TYPE_CHECKING:  # with no __get__, Python reads the instance's own dict

        def __get__(self, agent: Any, owner: type) -> Value: ...


def unchecked(_name: str, value: Any) -> Any:
    """The check of a setting that is checked where it is used."""
    return value


def defaults_of(cls: Callable[..., Any]) -> dict[str, Any]:
    """Every setting that an agent or environment takes, with its default, following `**settings` upwards."""
    defaults: dict[str, Any] = {}
    builders = [vars(base).get("__init__") for base in cls.__mro__] if isinstance(cls, type) else [cls]
    for builder in filter(inspect.isfunction, builders):
        parameters = list(inspect.signature(builder).parameters.values())
        for parameter in parameters:
            if parameter.default is not parameter.empty:
                defaults.setdefault(parameter.name, parameter.default)
            elif parameter in parameters[3:] and not str(parameter).startswith("*"):
                defaults.setdefault(parameter.name, None)
        if parameters[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            break
    return defaults


def plain(value: Any) -> Any:
    """Return a setting as JSON data. Infinities become text; a function or other object leaves only its name."""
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
