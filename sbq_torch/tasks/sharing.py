"""Whether using one environment disturbs another, as when both drive a simulator that exists only once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from sbq_torch.spaces.actions import Actions

from .compiled import MASK
from .driver import Driver
from .generators import own_globals
from .journal import checked
from .layers import copy_env

_STEPS = 100


def _wander(env: Any, seed: int) -> Iterator[int]:
    """Take random allowed actions, and give a running check of what comes back."""
    driver, actions, rng = Driver(env), Actions(env.action_space), np.random.default_rng(seed)
    check, ended = 0, True
    with driver.attached():
        while True:
            if ended:
                (obs, info), reward, ended = driver.reset(seed=int(rng.integers(2**32))), 0.0, False
            else:
                mask = actions.mask(info.get(MASK))
                obs, reward, terminated, truncated, info = driver.step(actions.random(rng, mask))
                ended = terminated or truncated
            yield (check := checked(check, obs, reward))


def _trace(env: Any, other: Any = None) -> int | None:
    """The check of some steps on a copy of `env`, with `other` taking steps of its own in between."""
    ours, theirs, check = _wander(copy_env(env), 0), _wander(other, 1) if other is not None else iter(()), None
    with own_globals(0), contextlib.suppress(Exception):  # an environment may refuse a random action, which ends it
        for _ in range(_STEPS):
            check = next(ours)
            with own_globals(), contextlib.suppress(Exception):
                next(theirs)
    return check


def is_disturbed_by(env: Any, other: Any) -> bool | None:
    """None if it cannot be told, since the environment does not repeat itself even when left alone."""
    alone = _trace(env)
    if _trace(env, other) == alone:
        return False
    return True if _trace(env) == alone else None
