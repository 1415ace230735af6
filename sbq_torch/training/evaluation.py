"""Greedy episodes that leave the agent, the wrappers' statistics and the global generators exactly as they were."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from sbq_torch.agents.base import Agent
from sbq_torch.agents.configured import evaluating
from sbq_torch.errors import InputError, flag, whole
from sbq_torch.streams import derive_seed
from sbq_torch.tasks.description import gap_percent, is_continuing, model_of, spaces_of
from sbq_torch.tasks.generators import own_globals
from sbq_torch.tasks.layers import copy_env, episode_cap, is_self_contained, layers
from sbq_torch.tasks.protocols import KeepsStatistics
from sbq_torch.tasks.scoring import Score

from .interrupts import honour_interrupt
from .lanes import SideBySide
from .rollout import Rollout

_MAX_BATCH = 100


class Evaluation(NamedTuple):
    returns: np.ndarray  # undiscounted and in the task's own units, one per episode
    lengths: np.ndarray

    def score(self) -> Score:
        return Score(float(self.returns.mean()), float(self.returns.std()), float(self.lengths.mean()))


def check_pair(agent: Any, env: Any) -> None:
    if not isinstance(agent, Agent):
        raise InputError(f"{agent!r:.60} is not an agent; build a subclass of sbq_torch.Agent")
    for name, theirs in zip(("observation_space", "action_space"), spaces_of(env), strict=True):
        if getattr(agent, name) != theirs:
            hint = "" if isinstance(env, gymnasium.Env) else f"; for a vector, build the agent on its single_{name}"
            raise InputError(f"the agent's {name} is {getattr(agent, name)}, but the environment's is {theirs}{hint}")


def copies_needed(agent: Agent, episodes: int) -> int:
    """How many environments to give `evaluate`."""
    return min(max(episodes, 1), _MAX_BATCH) if agent.evaluates_in_batches() else 1


def with_copies(agent: Agent, env: gymnasium.Env, episodes: int, independent: bool = False) -> list[gymnasium.Env]:
    """The environment, and as many copies as `evaluate` can use, if they are known to be independent."""
    count = copies_needed(agent, episodes) if independent or is_self_contained(env) else 1
    return [env, *filter(None, (copy_env(env) for _ in range(count - 1)))]


@contextlib.contextmanager
def _frozen(envs: list[Any]) -> Iterator[None]:
    updating = [layer for env in envs for layer in layers(env) if isinstance(layer, KeepsStatistics)]
    updating = [layer for layer in updating if layer.update_running_mean]
    for layer in updating:
        layer.update_running_mean = False
    try:
        yield
    finally:
        for layer in updating:
            layer.update_running_mean = True


def evaluate(
    agent: Agent,
    env: gymnasium.Env | Sequence[gymnasium.Env],
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    *,
    masks: bool = True,
) -> Evaluation:
    """Run greedy episodes. One seed gives every agent the same starts, every time.

    `max_steps` defaults to the environment's own cap, or 1,000. Given several copies of the environment, the agent
    steps them side by side through `predict`, which suits networks. `masks=False` ignores action masks.
    """
    envs: list[Any] = list(env) if isinstance(env, list | tuple) else [env]
    check_pair(agent, envs[0])
    if not isinstance(envs[0], gymnasium.Env):
        raise InputError("evaluation takes one environment or a list of them, not a vector environment")
    episodes, first_seed = whole("episodes", episodes, 1), derive_seed(whole("seed", seed), "evaluation")
    cap = episode_cap(envs[0]) if max_steps is None else whole("max_steps", max_steps, 1)
    options: dict[str, Any] = {"episodes": episodes, "cap": cap, "masks": flag("masks", masks)}
    with evaluating(agent, first_seed), own_globals(first_seed), _frozen(envs):
        rollout = (
            SideBySide(agent, envs, first_seed, **options)
            if len(envs) > 1
            else Rollout(agent, envs[0], first_seed, **options)
        )
        while rollout.progress.episodes < episodes:
            rollout.run_slice()
            honour_interrupt()
    return Evaluation(*rollout.history.T)


def can_score_exactly(agent: Agent, env: Any) -> bool:
    return agent._greedy_on() is not None and model_of(env) is not None


def exact_score(agent: Agent, env: Any, seed: int, max_steps: int) -> tuple[Score, float | None]:
    """What `evaluate` would give on endlessly many episodes, and a continuing task's long-run reward per step."""
    model = model_of(env)
    assert model is not None
    with evaluating(agent, seed), own_globals(seed):
        chain = model.greedy_chain(agent._greedy_on())
    return model.score(chain, max_steps), model.average(chain) if model.continuing else None


def per_step(env: Any, score: Score, average: float | None, max_steps: int) -> dict[str, float]:
    """A continuing task's reward per step, and its gap where the optimum is known and is not 0.

    Without the long-run `average`, both are those of the episodes that were played, start-up included.
    """
    if not is_continuing(env):
        return {}
    model, columns = model_of(env), {"reward_per_step": score.mean_return / score.mean_length}
    found, best = score.mean_return, model.score_range(max_steps).best if model else 0.0
    if model and average is not None:
        columns["reward_per_step"] = found = average
        best = model.optimal_average()
    return columns | ({"gap_percent": gap_percent(found, best)} if best else {})
