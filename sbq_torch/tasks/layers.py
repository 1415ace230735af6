"""An environment as a stack of wrappers: what they add up to, and how to copy them."""

import copy
import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from .compiled import CompiledEnv
from .model import DEFAULT_CAP
from .protocols import HasStepCap

# Those that `gymnasium.make` adds. They change nothing but an episode's length.
NEUTRAL_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
ENVIRONMENTS = (gymnasium.Env, gymnasium.vector.VectorEnv)
_KNOWN_PACKAGES = ("gymnasium", "minigrid", "sbq_envs", "sbq_torch")


def layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the environment itself."""
    inner = vars(env).get("env")
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper | Adapter)
    return [env, *layers(inner)] if is_wrapper else [env]


class Adapter:
    """Marks a layer that stands between a vector environment and a single one."""

    env: Any


def time_limit(env: Any) -> int | None:
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]
    return int(min(limits)) if limits else None


def episode_cap(env: Any) -> int:
    """The environment's own limit on an episode's length, or `DEFAULT_CAP`."""
    innermost = layers(env)[-1]
    caps = [time_limit(env), innermost.spec and innermost.spec.max_episode_steps]
    caps += [layer.max_steps for layer in layers(env) if isinstance(layer, HasStepCap)]
    return int(next((cap for cap in caps if isinstance(cap, int | np.integer) and cap > 0), DEFAULT_CAP))


def is_self_contained(env: Any) -> bool:
    """Whether its copies are known to share nothing. A user's class might drive a simulator that exists once."""
    classes = [cls for layer in layers(env) for cls in (type(layer), *map(type, _callables(layer)))]
    functions = [function for layer in layers(env) for function in _callables(layer) if inspect.isfunction(function)]
    modules = [thing.__module__ for thing in (*classes, *functions)]
    return all(module.partition(".")[0] in (*_KNOWN_PACKAGES, "builtins") for module in modules)


def _callables(layer: Any) -> list[Any]:
    return [value for value in vars(layer).values() if callable(value)]


def _reaches_an_environment(function: Any) -> bool:
    """Functions are not copied, so one that refers to an environment would go on using the original."""
    if not inspect.isfunction(function):
        return False
    found = inspect.getclosurevars(function)
    referred = [*found.nonlocals.values(), *found.globals.values(), *(function.__defaults__ or ())]
    return any(isinstance(value, ENVIRONMENTS) for value in referred)


def copy_env(env: Any, substitute: tuple[Any, Any] | None = None) -> Any:
    """A copy of the environment as it is now, or None if there can be no faithful one.

    Attributes are copied directly, since `deepcopy` builds some environments afresh from their constructor's
    arguments. With `substitute`, the copy has its second member in place of the first and all beneath it.
    """
    stack = layers(env)
    memo: dict[int, Any] = {id(substitute[0]): substitute[1]} if substitute else {}
    stack = stack[: stack.index(substitute[0])] if substitute else stack
    for layer in stack:
        owns_resources = any(vars(cls).get(name) for cls in type(layer).__mro__ for name in ("__del__", "__slots__"))
        if (owns_resources and isinstance(layer, gymnasium.Env)) or any(
            map(_reaches_an_environment, _callables(layer))
        ):
            return None
        memo[id(layer)] = object.__new__(type(layer))
        memo |= {id(table): table for table in _constant_tables(layer)}
    try:
        for layer in stack:
            vars(memo[id(layer)]).update(copy.deepcopy(vars(layer), memo))
    except Exception:  # a lock, a file, a socket or a foreign library's object
        return None
    return memo[id(env)]


def _constant_tables(layer: Any) -> list[Any]:
    """What is large, slow to copy and never changed."""
    if isinstance(layer, CompiledEnv):
        return [layer.params]
    return [vars(layer).get("P")] if type(layer).__module__.startswith("gymnasium.envs.toy_text") else []
