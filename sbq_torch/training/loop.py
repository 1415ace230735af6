"""The loop over one environment. It serves training, evaluation and playback, compiled and interpreted."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.rules import Rules
from sbq_torch.jit import assume, inline, native
from sbq_torch.spaces.axes import round_to, within, within_integers
from sbq_torch.tasks.compiled import Dynamics, episodic

NO_LIMIT = 2**62
SEEDS = 2**32  # many environments pass their seed to generators that take no more
_COUNTS = ("steps", "until", "episodes", "episode_limit", "length", "cap", "seed")
_FIELDS = [*((name, np.int64) for name in _COUNTS), ("score", float), ("running", bool), ("learning", bool)]
PROGRESS = np.dtype((np.record, np.dtype(_FIELDS, align=True)))


def make_loop(reset: Callable, step: Callable, act: Callable, update: Callable, end_episode: Callable) -> Callable:
    """Build the loop. Episode i starts from seed + i, so any episode can be met again without its forerunners.

    `step` gives two rewards: the one to learn from, and the task's own, which is scored.
    """

    def loop(env: Any, agent: Any, progress: Any, history: np.ndarray, obs: Any, spare: Any) -> Any:
        learning, carry_on = progress.learning, True
        while carry_on and progress.steps < progress.until and progress.episodes < progress.episode_limit:
            if not progress.running:
                obs = reset(env, (progress.seed + progress.episodes) % SEEDS, obs)
                progress.running, progress.length, progress.score = True, 0, 0.0
            action = act(agent, obs, learning)
            next_obs, reward, own_reward, terminated, truncated = step(env, action, spare)
            if learning:
                carry_on = update(agent, obs, action, reward, next_obs, terminated)
            obs, spare = next_obs, obs
            progress.steps += 1
            progress.length += 1
            progress.score += own_reward
            if terminated or truncated or progress.length >= progress.cap:
                if learning:
                    end_episode(agent, terminated)
                slot = progress.episodes % len(history)
                history[slot, 0], history[slot, 1] = progress.score, progress.length
                progress.episodes += 1
                progress.running = False
        return obs

    return loop


class Stage(NamedTuple):
    """A compiled environment, with all that the loop needs around it."""

    world: Any
    limits: np.ndarray
    action_limits: np.ndarray
    action_precision: np.ndarray
    mask: np.ndarray  # that of the agent's policy
    progress: np.ndarray
    history: np.ndarray
    obs: np.ndarray
    spare: np.ndarray


class Shape(NamedTuple):
    """What a compiled loop is specialised to."""

    actions: int  # 0 for a Box
    axes: int
    state_size: int
    whole: bool  # whether observations are passed as integers, which are quicker to check and index
    rounds: bool


class Invalid(Exception):
    """Compiled code met a bad "observation", "action", "reward" or "mask"."""


@inline
def _accept_box_action(env: Stage, action: np.ndarray) -> bool:
    round_to(env.action_precision, action)
    return within(env.action_limits, action)


def _masking(write_mask: Callable[..., None] | None, actions: int) -> Callable[[Stage, bool], None]:
    if write_mask is None:
        return inline(lambda _env, _terminated: None)

    @inline
    def refresh_mask(env: Stage, terminated: bool) -> None:
        allowed = False
        for action in range(actions):
            env.mask[action] = True
        if not terminated:
            write_mask(env.world.params, env.world.state, env.mask)
        for action in range(actions):
            allowed |= env.mask[action]
        if not allowed:
            raise Invalid("mask")

    return refresh_mask


@functools.cache
def compiled_loop(dynamics: Dynamics, rules: Rules, shape: Shape) -> Callable:
    actions, axes, state_size, whole, rounds = shape
    begin, advance = episodic(dynamics, rounds)
    learn, valid, masked = rules.update, within_integers if whole else within, dynamics.mask is not None
    refresh_mask = _masking(dynamics.mask, actions)

    # Either side may be a user's code, and compiled code has no bounds checks, so nothing is taken on trust.
    @inline
    def accept_index(env: Stage, action: int) -> bool:
        return 0 <= action < actions and (not masked or env.mask[action])

    accept = accept_index if actions else _accept_box_action

    @inline
    def reset(env: Stage, seed: int, obs: np.ndarray) -> np.ndarray:
        begin(env.world, seed, obs)
        if not valid(env.limits, obs):
            raise Invalid("observation")
        refresh_mask(env, False)
        return obs

    @inline
    def step(env: Stage, action: Any, obs: np.ndarray) -> tuple[np.ndarray, float, float, bool, bool]:
        if not accept(env, action):
            raise Invalid("action")
        reward, terminated, truncated = advance(env.world, action, obs)
        if not valid(env.limits, obs):
            raise Invalid("observation")
        if not math.isfinite(reward):
            raise Invalid("reward")
        refresh_mask(env, terminated)
        return obs, reward, reward, terminated, truncated

    @inline
    def update(agent: Any, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, ended: bool) -> bool:
        carry_on = learn(agent, obs, action, reward, next_obs, ended)
        agent.policy.steps[0] += 1
        return carry_on

    loop = inline(make_loop(reset, step, rules.act, update, rules.end_episode))

    @native
    def run(env: Stage, agent: Any) -> None:
        assume(agent.policy.masked == masked)
        assume(len(agent.policy.values) == actions)
        assume(len(env.mask) == actions)
        assume(len(env.obs) == axes)
        assume(len(env.spare) == axes)
        assume(len(env.world.state) == state_size)
        if env.progress[0].running:
            refresh_mask(env, False)
        last = loop(env, agent, env.progress[0], env.history, env.obs, env.spare)
        for axis in range(len(last)):
            env.obs[axis] = last[axis]

    return run
