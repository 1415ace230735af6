"""What the trainer asks of an environment, and what it can find out about one."""

import copy
import hashlib
import inspect
from typing import Any

import gymnasium
import numpy as np

from ..agents.base import Agent
from ..compiled_env import NEUTRAL_WRAPPERS, CompiledEnv
from ..errors import InputError
from ..settings import plain
from ..solver import DEFAULT_CAP, FiniteModel, ScoreRange
from .rollout import is_bare_compiled


def check_env(env: Any) -> None:
    if isinstance(env, gymnasium.vector.VectorEnv) or hasattr(env, "num_envs"):
        raise InputError("vector environments are not supported; pass one gymnasium.Env, and run seeds with --jobs")
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{env!r:.60} is not a gymnasium.Env; an old Gym environment needs the shimmy package")
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise InputError(f"{type(env).__name__} has no {name}; set one in its __init__")


def check_pair(agent: Any, env: Any) -> None:
    if not isinstance(agent, Agent):
        raise InputError(f"{agent!r:.60} is not an agent; build a subclass of sbq_torch.Agent")
    check_env(env)
    for name in ("observation_space", "action_space"):
        if getattr(agent, name) != getattr(env, name):
            raise InputError(
                f"the agent's {name} is {getattr(agent, name)}, but the environment's is {getattr(env, name)}"
            )


def copy_env(env: gymnasium.Env) -> gymnasium.Env:
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise InputError(
            f"evaluation needs its own environment, and this one cannot be copied ({error}); pass eval_env"
        ) from error


def episode_cap(env: gymnasium.Env) -> int:
    """The environment's own limit on an episode's length, or `DEFAULT_CAP`."""
    own = env.get_wrapper_attr("max_steps") if env.has_wrapper_attr("max_steps") else None
    return (env.spec and env.spec.max_episode_steps) or (own if isinstance(own, int) else None) or DEFAULT_CAP


def _is_altered(env: gymnasium.Env) -> bool:
    """An override could change the rewards. So could a wrapper, but those do not pass attributes through."""
    return isinstance(env, CompiledEnv) and not is_bare_compiled(env)


def model_of(env: gymnasium.Env) -> FiniteModel | None:
    return env.finite_model() if hasattr(env, "finite_model") and not _is_altered(env) else None


def score_range_of(env: gymnasium.Env, max_steps: int) -> ScoreRange | None:
    """From the exact model if there is one, or else from the environment's own `score_range`."""
    source = model_of(env) or env
    return source.score_range(max_steps) if hasattr(source, "score_range") and not _is_altered(env) else None


def describe_env(env: Any) -> dict[str, Any]:
    """Enough to tell two environments apart, and to make this one again if it has a name and no wrappers."""
    wrappers, cap = [], episode_cap(env)
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, "recipe"):
        if type(env) not in NEUTRAL_WRAPPERS:
            wrappers.append({"name": type(env).__qualname__, "settings": _arguments(env)})
        env = env.env
    if hasattr(env, "recipe"):  # from `sbq_envs.make`
        return plain(env.recipe | ({"wrappers": wrappers, "max_steps": cap} if wrappers else {}))
    settings = env.spec.kwargs if env.spec else _arguments(env)
    description = {
        "name": env.spec.id if env.spec else type(env).__qualname__,
        "settings": {key: value for key, value in settings.items() if key != "render_mode"},
        "wrappers": wrappers,
        "max_steps": cap,
    }
    if isinstance(env, CompiledEnv):
        with np.printoptions(threshold=2**62):
            description["params"] = hashlib.sha256(repr(env.params).encode()).hexdigest()[:16]
    return plain(description)


def _arguments(env: Any) -> dict[str, Any]:
    """The constructor's arguments, where Gymnasium recorded them or attributes of the same names hold them."""
    names = inspect.signature(type(env).__init__).parameters
    return getattr(env, "_saved_kwargs", None) or {
        name: vars(env)[name] for name in names if name in vars(env) and name != "env"
    }
