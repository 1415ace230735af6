"""Stepping a Gymnasium environment, with its masks and its own rewards brought into `info`."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from sbq_torch.errors import InputError

from .compiled import MASK, CompiledEnv
from .layers import layers
from .protocols import HasActionMasks

OWN_REWARD = "own_reward"  # in `info`: the reward before NormalizeReward, where there is one
_NORMALISERS = (gymnasium.wrappers.NormalizeReward, gymnasium.wrappers.vector.NormalizeReward)
Outcome = tuple[Any, Any, Any, Any, dict[str, Any]]


def own_copy(value: Any) -> Any:
    """Copy an observation, since an environment may hand out the same array every step."""
    if type(value) is int:
        return value
    return value.copy() if type(value) is np.ndarray else copy.deepcopy(value)


@contextlib.contextmanager
def replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give one object another method for a while."""
    earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(earlier)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """That of the outermost layer that has one. A compiled environment's own masks are in `info` already."""
    for layer in itertools.takewhile(lambda layer: isinstance(layer, gymnasium.Env), layers(env)):
        if isinstance(layer, HasActionMasks):
            method = layer.action_masks
            return None if getattr(method, "__func__", None) is CompiledEnv.action_masks else method
    return None


def with_mask(info: dict[str, Any], method: Callable[[], Any] | None) -> dict[str, Any]:
    return info | {MASK: method()} if method else info


class Driver:
    """Use it inside `with driver.attached():`. It also serves a vector environment, for the rewards."""

    def __init__(self, env: Any, masks: bool = True) -> None:
        self.env, self._mask_method = env, mask_method(env) if masks else None
        normalisers = [layer for layer in layers(env) if isinstance(layer, _NORMALISERS)]
        self._beneath: Any = normalisers[-1].env if normalisers else None
        self._own_reward: Any = 0.0

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        self._reset, self._step = self.env.reset, self.env.step
        if self._beneath is None:
            yield
            return
        step = self._beneath.step
        one_lane = isinstance(self.env, gymnasium.Env) and not isinstance(self._beneath, gymnasium.Env)

        def noting_reward(action: Any) -> Outcome:
            outcome = step(action)
            reward = outcome[1][0] if one_lane else outcome[1]
            self._own_reward = self._own_reward + reward  # a wrapper above may repeat an action
            return outcome

        with replaced(self._beneath, "step", noting_reward):
            yield

    def reset(self, *, seed: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self._reset(seed=seed, **options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError("reset must return (obs, info) as in Gymnasium; wrap an old Gym environment with shimmy")
        self._own_reward = 0.0  # a wrapper may have stepped while resetting
        return own_copy(result[0]), with_mask(result[1], self._mask_method)

    def step(self, action: Any) -> Outcome:
        result = self._step(action)
        if len(result) != 5:
            raise InputError("step must return five values as in Gymnasium; wrap an old Gym environment with shimmy")
        obs, reward, terminated, truncated, info = result
        if self._mask_method and not terminated:
            info = with_mask(info, self._mask_method)
        if self._beneath is not None:
            info, self._own_reward = {OWN_REWARD: self._own_reward} | info, 0.0
        return own_copy(obs), reward, terminated, truncated, info
