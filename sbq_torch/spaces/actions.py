"""Actions as compiled code sees them: an index if they are finite, and otherwise a float64 vector."""

import functools
import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from sbq_torch.errors import InputError

from .axes import Axes, numbers

MAX_ACTIONS = 65_536


class Actions:
    """An action space. Finite actions are coded 0 to `count` - 1, last axis fastest.

    A Box, or a Tuple or Dict that holds one, is `continuous` and has `count` 0.
    """

    def __init__(self, space: Space) -> None:
        self.space, self.axes = space, Axes(space, "action")
        self.continuous = not self.axes.discrete.all()
        self._first = int(space.start) if isinstance(space, spaces.Discrete) else None
        if self.continuous:
            if (self.axes.integer & ~self.axes.discrete).any() or not np.isfinite(
                [self.axes.low, self.axes.high]
            ).all():
                raise InputError(f"the action space {space} must be a bounded Box of floats, or a discrete space")
            self.sizes: tuple[int, ...] = ()
            self.count = 0
            # Unlike observations, actions must keep to their bounds.
            self.axes.limits[:, 0], self.axes.limits[:, 1] = self.axes.low, self.axes.high
            return
        self.sizes = tuple(int(size) for size in self.axes.high - self.axes.low + 1)
        self.count = math.prod(self.sizes)
        if self.count > MAX_ACTIONS:
            raise InputError(f"the action space has {self.count:,} actions; at most {MAX_ACTIONS:,} are supported")

    def code(self, action: Any) -> Any:
        """Return the checked code of an action that `env.step` accepts."""
        if self._first is not None and type(action) is int and 0 <= action - self._first < self.count:
            return action - self._first
        is_row = self.count and type(action) is np.ndarray and self.space.shape == action.shape == (action.size,)
        if is_row and (known := self._codes.get(tuple(action.tolist()))) is not None:
            return known
        code = self._encode(self.axes.vector(action)[None])[0]
        return code if self.continuous else int(code)

    def codes(self, batch: Any) -> np.ndarray:
        return self._encode(self.axes.checked(batch))

    def empty_codes(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self.axes.size)) if self.continuous else np.zeros(rows, dtype=np.int64)

    def action(self, code: Any) -> Any:
        """Return the action that a code stands for."""
        if self._first is not None:
            return int(code) + self._first
        return self.axes.value(code if self.continuous else self._listed[code])

    @functools.cached_property
    def _listed(self) -> np.ndarray:
        return self.vectors(np.arange(self.count))

    @functools.cached_property
    def _codes(self) -> dict[tuple[float, ...], int]:
        return {tuple(vector): code for code, vector in enumerate(self._listed.tolist())}

    def vectors(self, codes: Any) -> np.ndarray:
        """Return codes as vectors, with one more dimension for the action's axes."""
        return codes if self.continuous else np.stack(np.unravel_index(codes, self.sizes), axis=-1) + self.axes.low

    def batch(self, codes: np.ndarray) -> np.ndarray:
        """Return codes as an array of actions, one per row."""
        vectors = self.vectors(codes)
        if self.space.shape is not None:
            return self.axes.batch(vectors)
        if isinstance(self.space, spaces.Tuple) and all(isinstance(part, spaces.Discrete) for part in self.space):
            return vectors.astype(np.int64)
        return np.fromiter(map(self.axes.value, vectors), dtype=object, count=len(vectors))

    def random(self, rng: np.random.Generator, mask: np.ndarray | None = None) -> Any:
        """Return a uniformly random action, among those that a checked mask allows."""
        if self.continuous:
            vector = rng.uniform(self.axes.low, self.axes.high + self.axes.discrete)
            return self.action(np.where(self.axes.discrete, np.floor(vector), vector))
        allowed = range(self.count) if mask is None else np.flatnonzero(mask)
        return self.action(allowed[int(rng.random() * len(allowed))])

    def mask(self, given: Any, terminal: bool = False) -> np.ndarray | None:
        """Return a mask as a checked truth value per code. That of a terminal state is not read, and allows all."""
        if given is None:
            return None
        if terminal and not self.continuous:
            return np.ones(self.count, dtype=bool)
        if type(given) is np.ndarray and given.shape == (self.count,) and given.dtype.char in "?bB":
            flags = given.tobytes()  # this is done at every step, and bytes are quicker to search than arrays
            if 1 in flags and not flags.strip(b"\0\1"):
                return given.astype(bool)
        if isinstance(given, tuple) and len(given) == len(self.sizes) and np.ndim(given[0]):
            parts = [numbers("an action mask", part) for part in given]  # one per axis, as Gymnasium has them
            given = functools.reduce(np.multiply.outer, parts)
        return self.masks(numbers("an action mask", given)[None])[0]

    def masks(self, batch: Any, terminal: np.ndarray | None = None) -> np.ndarray:
        """Return masks as a checked [rows, count] array. A row that is marked `terminal` allows everything."""
        if self.continuous:
            raise InputError(f"an action mask needs discrete actions, not {self.space}")
        rows = numbers("an action mask", batch)
        width = math.prod(rows.shape[1:]) if len(np.atleast_1d(rows)) else self.count
        if rows.ndim == 0 or width not in (self.count, sum(self.sizes)):
            raise InputError(f"an action mask needs a truth value for each of the {self.count} actions, not {width}")
        if ((rows != 0) & (rows != 1)).any():
            raise InputError("an action mask holds True or 1 for each action allowed and False or 0 for the others")
        masks = rows.reshape(len(rows), width) != 0
        if width != self.count:  # each axis's values in turn, as sb3-contrib has them
            columns = (self._listed - self.axes.low).astype(int) + np.cumsum([0, *self.sizes[:-1]])
            masks = masks[:, columns].all(axis=2)
        if terminal is not None and len(terminal) == len(masks):
            masks[terminal] = True
        for row in np.flatnonzero(~masks.any(axis=1))[:1]:
            where = f" in row {row}" if len(masks) > 1 else ""
            raise InputError(f"the action mask{where} allows no action, in a state that is not terminal")
        return np.ascontiguousarray(masks)

    def _encode(self, matrix: np.ndarray) -> np.ndarray:
        if self.continuous:
            return matrix
        return np.asarray(np.ravel_multi_index(tuple((matrix - self.axes.low).astype(np.int64).T), self.sizes))
