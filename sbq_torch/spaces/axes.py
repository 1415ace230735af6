"""One description of a Gymnasium space, which feeds tables, kernels and networks alike.

A value becomes a float64 vector with one entry per axis.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from sbq_torch.errors import InputError
from sbq_torch.jit import inline, native

MAX_AXES = 2**20
_EXACT_INTEGERS = 2**53
_LARGEST = float(np.finfo(np.float64).max)
_UNBOUNDED = 1e30  # some environments write the largest float32 where they mean infinity
_AS_IT_IS, _SINGLE, _WHOLE = range(3)  # how a Box's dtype rounds a float64

Path = tuple[int | str, ...]


def _leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        yield path, space
    else:
        kind = f"{type(space).__module__}.{type(space).__name__}"
        raise InputError(
            f"cannot use the space {kind}; use Gymnasium's Discrete, MultiDiscrete, MultiBinary, Box, Tuple or Dict"
        )


def _bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low.astype(float).ravel(), leaf.high.astype(float).ravel()
        return np.where(low <= -_UNBOUNDED, -np.inf, low), np.where(high >= _UNBOUNDED, np.inf, high)
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(leaf.shape).ravel(), np.ones(leaf.shape).ravel()
    low = np.ravel(leaf.start).astype(float)
    high = low + np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    if max(-low.min(), high.max()) >= _EXACT_INTEGERS:
        raise InputError(f"{leaf} has values past 2**53; split it into smaller factors with MultiDiscrete")
    return low, high


def _precision(leaf: Any) -> int:
    if not isinstance(leaf, spaces.Box) or leaf.dtype == np.float64:
        return _AS_IT_IS
    return _SINGLE if leaf.dtype.kind == "f" else _WHOLE


@inline
def round_to(precision: np.ndarray, vector: np.ndarray) -> None:
    for axis in range(len(vector)):
        if precision[axis] != _AS_IT_IS:
            vector[axis] = np.float32(vector[axis]) if precision[axis] == _SINGLE else np.trunc(vector[axis])


def numbers(name: str, values: Any) -> np.ndarray:
    """Return an array, tensor or nested list of numbers as an array, refusing text and ragged rows."""
    if callable(getattr(values, "detach", None)):  # a tensor; this module must load without torch
        values = values.detach().cpu()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {values!r:.60}")
    return array


@inline
def within(limits: np.ndarray, vector: np.ndarray) -> bool:
    """Whether a vector is finite, with each discrete axis a whole number in its range. See `Axes.limits`."""
    valid = True
    for axis in range(len(vector)):
        value = vector[axis]
        valid &= (value >= limits[axis, 0]) & (value <= limits[axis, 1])
        valid &= (value == np.floor(value)) | (limits[axis, 2] == 0.0)
    return valid


@inline
def within_integers(limits: np.ndarray, vector: np.ndarray) -> bool:
    """`within`, for arrays of integers."""
    signs = 0
    for axis in range(len(vector)):
        signs |= (vector[axis] - limits[axis, 0]) | (limits[axis, 1] - vector[axis])
    return signs >= 0


@native
def _first_outside(limits: np.ndarray, matrix: np.ndarray) -> int:
    for row in range(len(matrix)):
        if not within(limits, matrix[row]):
            return row
    return -1


class Axes:
    """A space as a flat list of axes: `low`, `high`, and whether each is `discrete`.

    A Box axis accepts any finite value, since real environments overshoot their declared bounds.
    """

    def __init__(self, space: Space, name: str = "observation") -> None:
        self.space, self.name = space, name
        self._leaves = list(_leaves(space))
        sizes = [math.prod(leaf.shape) for _, leaf in self._leaves]
        self.size = sum(sizes)
        if not 0 < self.size <= MAX_AXES:
            raise InputError(f"the {name} space has {self.size:,} axes; from 1 to {MAX_AXES:,} are supported")
        self.low, self.high = np.concatenate([_bounds(leaf) for _, leaf in self._leaves], axis=1)
        self.discrete = np.repeat([not isinstance(leaf, spaces.Box) for _, leaf in self._leaves], sizes)
        self.integer = np.repeat([leaf.dtype.kind != "f" for _, leaf in self._leaves], sizes)
        self.precision = np.repeat([_precision(leaf) for _, leaf in self._leaves], sizes)
        self.rounds = bool(self.precision.any())
        accepted = np.where(self.discrete, [self.low, self.high], [[-_LARGEST], [_LARGEST]])
        self.limits = np.ascontiguousarray(np.vstack([accepted, self.discrete]).T)
        self._cuts = np.cumsum([0, *sizes])
        self._plain = not self._leaves[0][0]
        self._scalar = isinstance(space, spaces.Discrete)
        self._integers = range(int(self.low[0]), int(self.high[0]) + 1) if self._scalar else ()
        self._row_shape = space.shape if space.shape == (self.size,) else None

    def where(self, test: Callable[[Any], bool]) -> np.ndarray:
        """Whether each axis belongs to a part of the space that passes a test."""
        return np.repeat([test(leaf) for _, leaf in self._leaves], np.diff(self._cuts))

    def write(self, value: Any, out: np.ndarray) -> None:
        """Write one value into `out`. This checks the shape; `within` or `check` does the range."""
        kind = type(value)
        if kind is np.ndarray and value.shape == self._row_shape and value.dtype.kind in "biuf":
            out[:] = value
        elif self._scalar and (kind is int or kind is np.int64):
            out[0] = value
        else:
            for (path, leaf), start, stop in zip(self._leaves, self._cuts, self._cuts[1:], strict=False):
                part = numbers(self.name, self._part(value, path))
                if part.shape != leaf.shape:
                    raise InputError(f"{self.name} has shape {part.shape}, but {leaf} needs {leaf.shape}")
                out[start:stop] = part.ravel()

    def vector(self, value: Any) -> np.ndarray:
        """Return one value as a checked vector."""
        out = np.empty(self.size)
        self.write(value, out)
        self.check(out[None])
        return out

    def require(self, value: Any) -> None:
        """Refuse a value outside the space."""
        if type(value) is not int or value not in self._integers:
            self.vector(value)

    def matrix(self, batch: Any) -> np.ndarray:
        """Return a batch as a [rows, axes] array, with shapes checked but not ranges.

        A batch is an array or tensor, a list of values, or a tuple or dict of batches shaped like the space.
        """
        if self._plain:
            return self._block(batch, self.space)
        if hasattr(batch, "shape") and batch.shape[1:] == (self.size,):
            return np.require(numbers(self.name, batch), float, ["C", "W"])
        if isinstance(batch, Mapping | tuple):
            blocks = [self._block(self._part(batch, path), leaf) for path, leaf in self._leaves]
        elif isinstance(batch, list | np.ndarray):
            blocks = [self._block([self._part(row, path) for row in batch], leaf) for path, leaf in self._leaves]
        else:
            raise InputError(f"{batch!r:.60} is not a batch of {self.name}s from {self.space}")
        if len({len(block) for block in blocks}) > 1:
            raise InputError(f"the parts of the {self.name} batch have different lengths")
        return np.hstack(blocks)

    def checked(self, batch: Any) -> np.ndarray:
        """Return a batch as a checked [rows, axes] array."""
        return self.check(self.matrix(batch))

    def parts(self, value: Any) -> list[Any]:
        """The parts of a tuple or dict that is shaped like the space, in the order of the axes."""
        return [self._part(value, path) for path, _ in self._leaves]

    def check(self, matrix: np.ndarray) -> np.ndarray:
        """Return a matrix of valid rows, or name its first bad entry."""
        row = _first_outside(self.limits, matrix)
        if row < 0:
            return matrix
        low, high, _ = self.limits.T
        axis = next(axis for axis in range(self.size) if not within(self.limits[axis:], matrix[row, axis : axis + 1]))
        kind = "a whole number " if self.discrete[axis] else ""
        needed = f"{kind}from {low[axis]:.16g} to {high[axis]:.16g}" if high[axis] < _LARGEST else "finite"
        where = f" in row {row}" if len(matrix) > 1 else ""
        raise InputError(
            f"{self.name}{where} is outside its space: axis {axis} is {matrix[row, axis]:g}, but must be {needed}"
        )

    def is_single(self, value: Any) -> bool:
        """Whether `value` is one member of the space, as opposed to a batch."""
        if not self._plain and (isinstance(value, list) or getattr(value, "ndim", 1) > 1):
            return False
        path, leaf = self._leaves[0]
        part = self._part(value, path)
        return (part if hasattr(part, "ndim") else numbers(self.name, part)).ndim <= len(leaf.shape)

    def value(self, vector: np.ndarray) -> Any:
        """Return a vector as the member of the space that it stands for."""
        if self._plain:
            return _leaf_value(self.space, vector)
        parts = iter(np.split(vector, self._cuts[1:-1]))
        return _assemble(self.space, lambda leaf: _leaf_value(leaf, next(parts)))

    def batch(self, matrix: np.ndarray) -> np.ndarray:
        """Return rows in the space's own shape and dtype. Those of a Tuple or Dict stay as they are."""
        return self.shaped(matrix.astype(self.space.dtype)) if self._plain else matrix

    def shaped(self, matrix: np.ndarray) -> np.ndarray:
        """Likewise, but in the matrix's own dtype, so that nothing is rounded."""
        return matrix.reshape(len(matrix), *self._leaves[0][1].shape) if self._plain else matrix

    def _block(self, batch: Any, leaf: Any) -> np.ndarray:
        block, width = numbers(self.name, batch), math.prod(leaf.shape)
        column = leaf.shape == () and block.shape[1:] == (1,)
        if block.ndim == 0 or (block.shape[1:] != leaf.shape and block.shape != (0,) and not column):
            needed = ", ".join(["rows", *map(str, leaf.shape)])
            raise InputError(f"a batch of {self.name}s from {leaf} needs shape ({needed}), not {block.shape}")
        return np.require(block.reshape(len(block), width), float, ["C", "W"])

    def _part(self, value: Any, path: Path) -> Any:
        part, space = value, self.space
        try:
            for key in path:
                if len(part) != len(space):  # type: ignore[arg-type]
                    raise LookupError
                part, space = part[key], space[key]  # type: ignore[index]
        except (LookupError, TypeError):
            raise InputError(f"{self.name} {value!r:.60} does not have the parts of {self.space}") from None
        return part


def _leaf_value(leaf: Any, entries: np.ndarray) -> Any:
    return entries.astype(leaf.dtype).reshape(leaf.shape) if type(leaf) is not spaces.Discrete else int(entries[0])


def _assemble(space: Space, next_leaf: Callable[[Space], Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, next_leaf) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, next_leaf) for part in space)
    return next_leaf(space)
