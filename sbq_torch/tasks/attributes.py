"""The numbers in an environment's attributes: counters, layouts, generators and its wrappers' statistics.

They are saved in checkpoints, which may come from anyone. So reading them back builds only numbers, arrays and
containers of those, and never replaces text or any other object.
"""

import collections
import copy
import enum
import io
import itertools
import logging
import pickle
import random
import sys
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.jit import Packed
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes
from sbq_torch.spaces.metric import Metric

from .compiled import CompiledEnv
from .layers import ENVIRONMENTS, layers
from .model import FiniteModel

Attributes = dict[str, bytes]  # by path, which begins with the layer's number, counted from the innermost
_MAX_BYTES = 2**20  # of one attribute; anything larger is taken for a data set
_MAX_DEPTH, _MAX_MEMBERS = 3, 256  # of the search through an attribute's own attributes
_NOT_STATE = (ModuleType, logging.Logger, gymnasium.envs.registration.EnvSpec, *ENVIRONMENTS)
_OURS = (Axes, Actions, Packed, FiniteModel, Metric)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class _NotData(Exception):
    pass


def _array(dtype: str, shape: tuple[int, ...] | None, contents: bytes) -> Any:
    flat = np.frombuffer(contents, dtype).copy()  # this refuses arrays of objects
    return flat[0] if shape is None else flat.reshape(shape)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, limit: float) -> None:
        super().__init__(file, protocol=4)
        self.fast, self._limit = True, limit  # without a memo, equal values give equal bytes

    def reducer_override(self, value: Any) -> Any:
        if value is _array or value is collections.deque or type(value) is collections.deque:
            return NotImplemented
        is_array = type(value) is np.ndarray or isinstance(value, np.generic)
        if is_array and value.dtype.kind in "biufS" and value.nbytes <= self._limit:
            return _array, (value.dtype.str, value.shape if type(value) is np.ndarray else None, value.tobytes())
        raise _NotData


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return {"_array": _array, "deque": collections.deque}[name]


def to_bytes(value: Any, limit: float = np.inf) -> bytes:
    """Numbers, text, arrays and built-in containers of those, as bytes."""
    file = io.BytesIO()
    _Writer(file, limit).dump(value)
    if file.tell() > limit:
        raise _NotData
    return file.getvalue()


def from_bytes(contents: bytes) -> Any:
    try:
        return _Reader(io.BytesIO(contents)).load()
    except Exception as error:
        raise InputError(f"the environment's saved state is damaged ({type(error).__name__})") from None


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _state(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name  # like any text, it is compared but never put back
    if isinstance(value, dict):
        return dict(value)
    if _is_tensor(value):
        return value.detach().cpu().numpy()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.getstate() if type(value) is random.Random else value


def _search(path: str, holder: Any, depth: int) -> Iterator[tuple[str, Any, Any, bytes]]:
    """(path, the dict or list that holds it, its key, its bytes) for each piece of data in a dict or list."""
    members = holder.items() if isinstance(holder, dict) else enumerate(holder)
    for key, value in list(itertools.islice(members, _MAX_MEMBERS)):
        if isinstance(value, _NOT_STATE + _OURS) or callable(value):
            continue
        if isinstance(value, gymnasium.Space):  # whose only state is its generator, once it has been sampled
            if vars(value).get("_np_random"):
                yield f"{path}.{key}.generator", vars(value), "_np_random", to_bytes(_state(value.np_random))
            continue
        try:
            yield f"{path}.{key}", holder, key, to_bytes(_state(value), _MAX_BYTES)
        except (_NotData, ValueError, TypeError, RecursionError):
            inner = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
            if inner and depth < _MAX_DEPTH:
                yield from _search(f"{path}.{key}", inner, depth + 1)


def _stack(env: Any) -> list[tuple[str, Any]]:
    """The layers by number, apart from a vector of environments, which holds only those and its pipes."""
    holds_envs = gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv
    return [(str(at), layer) for at, layer in enumerate(reversed(layers(env))) if not isinstance(layer, holds_envs)]


def capture(env: Any) -> Attributes:
    return {path: data for at, layer in _stack(env) for path, _, _, data in _search(at, vars(layer), 0)}


def restore(env: Any, saved: Mapping[str, bytes], leave: Collection[str] = (), remove: Collection[str] = ()) -> None:
    """Set the attributes that differ from the saved ones, apart from the paths in `leave`.

    Those in `remove` did not yet exist when the others were saved.
    """
    for at, layer in _stack(env):
        for name, space in vars(layer).items():
            if isinstance(space, gymnasium.Space) and f"{at}.{name}.generator" in saved:
                _ = space.np_random  # which makes it
        for path, holder, key, data in list(_search(at, vars(layer), 0)):
            if path in remove and holder is vars(layer) and _is_numeric(holder[key]):
                del holder[key]
            elif saved.get(path, data) != data and path not in leave:
                _set(holder, key, from_bytes(saved[path]), in_place=isinstance(layer, CompiledEnv))
        for path, data in saved.items():  # those that the environment has yet to make
            name = path.removeprefix(f"{at}.")
            is_new = name.isidentifier() and name not in vars(layer) and _is_numeric(getattr(type(layer), name, None))
            if is_new and not name.startswith("__") and _is_numeric(value := from_bytes(data)):
                vars(layer)[name] = value


def put_back(env: Any, saved: Mapping[str, bytes]) -> None:
    """`restore`, for attributes that were captured from this very environment."""
    restore(env, saved, remove=capture(env).keys() - saved.keys())


def _set(holder: Any, key: Any, value: Any, in_place: bool = False) -> None:
    live = holder[key]
    if isinstance(live, _GENERATORS):
        if isinstance(live, np.random.Generator) and value is not None:
            live.bit_generator.state = value
        elif value is not None:
            (live.setstate if isinstance(live, random.Random) else live.set_state)(value)  # type: ignore[union-attr]
    elif in_place and isinstance(live, np.ndarray) and live.shape == np.shape(value):
        live[...] = value  # compiled code holds its address
    elif _is_tensor(live) and isinstance(value, np.ndarray):
        holder[key] = live.new_tensor(value) if type(live).__name__ == "Tensor" else live
    elif isinstance(live, dict) and type(value) is dict and _is_numeric(dict(live)) and _is_numeric(value):
        holder[key] = copy.copy(live)  # which keeps a Counter or a defaultdict what it is
        holder[key].clear()
        holder[key].update(value)
    elif _is_numeric(live) and _is_numeric(value) and not isinstance(live, enum.Enum):
        holder[key] = value
    elif isinstance(live, dict) and type(value) is dict:
        for name in live.keys() & value.keys():
            _set(live, name, value[name])


def _is_numeric(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_numeric, value.values()))
    if type(value) in _CONTAINERS:
        return all(map(_is_numeric, value))
    return value is None or isinstance(value, int | float | np.ndarray | np.number | np.bool_)


def is_restorable(data: bytes) -> bool:
    return _is_numeric(from_bytes(data))


def is_number(data: bytes) -> bool:
    return isinstance(from_bytes(data), int | float | np.number)
