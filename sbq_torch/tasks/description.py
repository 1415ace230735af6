"""What can be found out about an environment: its identity, its model and its range of returns."""

import hashlib
import inspect
from typing import Any

import gymnasium
import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.settings.plain import plain

from .compiled import CompiledEnv, is_bare_compiled
from .layers import ENVIRONMENTS, NEUTRAL_WRAPPERS, episode_cap, layers
from .model import FiniteModel, ScoreRange
from .protocols import HasHeuristic, HasModel, HasRecipe, HasScoreRange, IsContinuing


def spaces_of(env: Any) -> tuple[gymnasium.Space, gymnasium.Space]:
    """The observation and action spaces of an environment, or of one of a vector's."""
    if not isinstance(env, ENVIRONMENTS):
        raise InputError(f"{env!r:.60} is not a gymnasium.Env or VectorEnv; an old Gym one needs the shimmy package")
    prefix = "" if isinstance(env, gymnasium.Env) else "single_"
    try:
        return getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
    except AttributeError as error:
        raise InputError(f"{type(env).__name__} has no {error.name}; set one in its __init__") from None


def _is_altered(env: Any) -> bool:
    """An override could change the rewards. So could a wrapper, but those do not pass attributes through."""
    return isinstance(env, CompiledEnv) and not is_bare_compiled(env)


def model_of(env: Any) -> FiniteModel | None:
    return env.finite_model() if isinstance(env, HasModel) and not _is_altered(env) else None


def score_range_of(env: Any, max_steps: int) -> ScoreRange | None:
    """From the exact model if there is one, or else from the environment's own `score_range`."""
    source = model_of(env) or env
    return source.score_range(max_steps) if isinstance(source, HasScoreRange) and not _is_altered(env) else None


def is_continuing(env: Any) -> bool:
    model = model_of(env)
    return model.continuing if model else isinstance(env, IsContinuing) and env.continuing and not _is_altered(env)


def gap_percent(found: float, best: float) -> float:
    """How far a reward falls short of the best. For costs, that is their ratio less 1."""
    return round(100 * (best - found) / abs(best), 7) + 0.0  # so that an optimal policy's is 0, with no sign


def heuristic_gap(env: Any) -> float | None:
    """The long-run gap of the task's rule of thumb, if it has one and a model."""
    model = model_of(env) if isinstance(env, HasHeuristic) else None
    if not (model and model.continuing and model.optimal_average()):
        return None
    return gap_percent(model.policy_average(env.heuristic(model.observations)), model.optimal_average())


def describe_wrappers(stack: list[Any]) -> list[dict[str, Any]]:
    described = [layer for layer in stack if type(layer) not in NEUTRAL_WRAPPERS]
    return [{"name": type(layer).__qualname__, "settings": _arguments(layer)} for layer in described]


def describe_env(env: Any) -> dict[str, Any]:
    """Enough to tell two environments apart, and to make this one again if it has a name and no wrappers."""
    stack = layers(env)
    depth = next((at for at, layer in enumerate(stack) if isinstance(layer, HasRecipe)), len(stack) - 1)
    inner, added = stack[depth], {"wrappers": describe_wrappers(stack[:depth]), "max_steps": episode_cap(env)}
    if isinstance(inner, HasRecipe):  # from `sbq_envs.make`
        limited = any(isinstance(layer, gymnasium.wrappers.TimeLimit) for layer in stack[:depth])
        description = inner.recipe | (added if added["wrappers"] or limited else {})
        made_by_user = ":" in inner.recipe["name"]
    else:
        settings = inner.spec.kwargs if inner.spec else _arguments(inner)
        name, made_by_user = inner.spec.id if inner.spec else type(inner).__qualname__, True
        description = {
            "name": name,
            "settings": {key: settings[key] for key in settings if key != "render_mode"},
        } | added
    if made_by_user and isinstance(inner, CompiledEnv):
        with np.printoptions(threshold=2**62):
            description["params"] = hashlib.sha256(repr(inner.params).encode()).hexdigest()[:16]
    return plain(description)


def _arguments(env: Any) -> dict[str, Any]:
    """The constructor's arguments, where Gymnasium recorded them or attributes of the same names hold them."""
    names = inspect.signature(type(env).__init__).parameters
    return vars(env).get("_saved_kwargs") or {
        name: vars(env)[name] for name in names if name in vars(env) and name != "env"
    }
