"""An environment as a stack of wrappers: what they add up to, and how to copy them."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import ModuleType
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
_MAX_DEPTH, _MAX_MEMBERS = 4, 256  # of the search for functions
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


def _functions_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if inspect.isfunction(value):
        yield value
    elif depth < _MAX_DEPTH and not isinstance(value, (*ENVIRONMENTS, ModuleType, type)):
        members = value if isinstance(value, dict | list | tuple | set) else getattr(value, "__dict__", ())
        members = [value.func] if isinstance(value, functools.partial) else members
        for member in itertools.islice(members.values() if isinstance(members, dict) else members, _MAX_MEMBERS):
            yield from _functions_in(member, depth + 1)


def _referred_to(function: Any) -> list[Any]:
    found = [*(function.__globals__.get(name) for name in function.__code__.co_names), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    return found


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
        if owns_resources and isinstance(layer, gymnasium.Env):
            return None
        memo[id(layer)] = object.__new__(type(layer))
        memo |= {id(table): table for table in _constant_tables(layer)}
    try:
        for layer in stack:
            vars(memo[id(layer)]).update(copy.deepcopy(vars(layer), memo))
    except Exception:  # a lock, a file, a socket or a foreign library's object
        return None
    # Functions are not copied, so one that refers to a part of the original would go on using that.
    held = [value for layer in stack for value in vars(layer).values() if memo.get(id(value)) is not value]
    referred = [value for function in _functions_in(held) for value in _referred_to(function)]
    return None if any(memo.get(id(value), value) is not value for value in referred) else memo[id(env)]


def _constant_tables(layer: Any) -> list[Any]:
    """What is large, slow to copy and never changed."""
    if isinstance(layer, CompiledEnv):
        return [layer.params]
    return [vars(layer).get("P")] if type(layer).__module__.startswith("gymnasium.envs.toy_text") else []
