"""The global random generators of NumPy, Python and torch, which some environments draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# ruff: noqa: NPY002


def global_states() -> dict[str, Any]:
    states = {"numpy": np.random.get_state(), "python": random.getstate()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
    return states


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
