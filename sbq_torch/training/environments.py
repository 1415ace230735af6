"""What the trainer asks of an environment, and what it can find out about one."""

import copy
import hashlib
from typing import Any

import gymnasium
import numpy as np

from ..agents.base import Agent
from ..compiled_env import CompiledEnv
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
    """Enough to tell two environments apart, and to make this one again if it came from `sbq_envs.make`."""
    if hasattr(env, "recipe"):
        return plain(env.recipe)
    inner, spec = env.unwrapped, env.spec
    description = {
        "name": spec.id if spec else type(inner).__qualname__,
        "settings": {key: value for key, value in spec.kwargs.items() if key != "render_mode"} if spec else {},
        "wrappers": {wrapper.name: wrapper.kwargs for wrapper in spec.additional_wrappers} if spec else {},
        "max_steps": episode_cap(env),
    }
    if isinstance(inner, CompiledEnv):
        with np.printoptions(threshold=2**62):
            description["params"] = hashlib.sha256(repr(inner.params).encode()).hexdigest()[:16]
    return plain(description)
