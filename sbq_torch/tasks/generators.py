"""The global random generators of NumPy, Python and torch, which some environments draw from."""

import contextlib
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from .attributes import to_bytes

# ruff: noqa: NPY002
_WATCHED_CALLS = 100


def global_states(names: Collection[str] = ("numpy", "python", "torch")) -> dict[str, Any]:
    readers: dict[str, Callable[[], Any]] = {"numpy": np.random.get_state, "python": random.getstate}
    if torch := sys.modules.get("torch"):
        readers["torch"] = lambda: torch.get_rng_state().numpy()
    return {name: read() for name, read in readers.items() if name in names}


def moved(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The generators that have been drawn from between two sets of states."""
    return [name for name in before if name in after and to_bytes(before[name]) != to_bytes(after[name])]


def set_global_states(states: Mapping[str, Any]) -> None:
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "python" in states:
        random.setstate(states["python"])
    if "torch" in states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.tensor(states["torch"]))


def seed_globals(seed: int) -> None:
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def own_globals(seed: int | None = None) -> Iterator[None]:
    """Put the generators back afterwards, having seeded them if a seed is given."""
    states = global_states()
    try:
        if seed is not None:
            seed_globals(seed)
        yield
    finally:
        set_global_states(states)


class OwnGenerators:
    """One environment's own versions of the global generators, so that its draws do not depend on another's.

    Swapping them in is slow, so those that it has not drawn from in its first calls are given up.
    """

    def __init__(self, seed: int) -> None:
        with own_globals(seed):
            self.states = global_states()
        self._seed, self.calls = seed, 0

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        outside = global_states(self.states)
        set_global_states(self.states)
        try:
            yield
        finally:
            self.states = global_states(self.states)
            set_global_states(outside)

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not self.states:
            return function(*args, **options)
        with self.swapped_in():
            result = function(*args, **options)
        self.calls += 1
        if self.calls == _WATCHED_CALLS:
            self.states = {name: self.states[name] for name in moved(OwnGenerators(self._seed).states, self.states)}
        return result

    def snapshot(self) -> tuple[Any, ...]:
        return self.states, self.calls
