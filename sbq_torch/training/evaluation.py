"""Greedy episodes that leave the agent exactly as it was."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ..agents.base import Agent
from ..errors import whole
from ..streams import derive_seed
from .environments import check_pair, episode_cap
from .interrupts import honour_interrupt
from .rollout import SEEDS, Rollout, first_observation, next_outcome

_MAX_BATCH = 100


class Evaluation(NamedTuple):
    returns: np.ndarray  # undiscounted, one per episode
    lengths: np.ndarray


def copies_needed(agent: Agent, episodes: int) -> int:
    """How many environments to give `evaluate`."""
    return min(max(episodes, 1), _MAX_BATCH) if agent.evaluates_in_batches() else 1


def evaluate(
    agent: Agent,
    env: gymnasium.Env | Sequence[gymnasium.Env],
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
) -> Evaluation:
    """Run greedy episodes. One seed gives every agent the same starts, every time.

    `max_steps` defaults to the environment's own cap, or 1,000. Given several copies of the environment, the agent
    steps them side by side through `predict`, which suits networks.
    """
    envs: list[Any] = list(env) if isinstance(env, list | tuple) else [env]
    check_pair(agent, envs[0])
    episodes, first_seed = whole("episodes", episodes, 1), derive_seed(whole("seed", seed), "evaluation")
    cap = episode_cap(envs[0]) if max_steps is None else whole("max_steps", max_steps, 1)
    with agent.evaluating(first_seed):
        if len(envs) > 1:
            seeds = [(first_seed + episode) % SEEDS for episode in range(episodes)]
            groups = [seeds[start : start + len(envs)] for start in range(0, episodes, len(envs))]
            return Evaluation(*np.hstack([_side_by_side(agent, envs, group, cap) for group in groups]))
        rollout = Rollout(agent, envs[0], first_seed, episodes=episodes, cap=cap)
        while rollout.progress.episodes < episodes:
            rollout.run_slice()
            honour_interrupt()
        return Evaluation(*rollout.history.T)


def _side_by_side(agent: Agent, envs: list[Any], seeds: list[int], cap: int) -> np.ndarray:
    live = {slot: first_observation(envs[slot], seed) for slot, seed in enumerate(seeds)}
    totals = np.zeros((2, len(seeds)))
    for length in range(1, cap + 1):
        actions, _ = agent.predict(list(live.values()), deterministic=True)
        for slot, action in zip(list(live), actions.tolist() if actions.ndim == 1 else actions, strict=True):
            live[slot], reward, terminated, truncated = next_outcome(envs[slot], action)
            totals[0, slot] += reward
            if terminated or truncated or length == cap:
                totals[1, slot] = length
                del live[slot]
        honour_interrupt()
        if not live:
            break
    return totals
