"""The one rollout loop. It serves training and evaluation, compiled and interpreted."""

import copy
import functools
import math
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from numba.core import event

from ..agents.base import Agent, finite_reward
from ..agents.compiled import CompiledAgent, Rules
from ..compiled_env import CompiledEnv, Dynamics, episodic
from ..errors import InputError
from ..intrinsics import assume
from ..jit import inline, native
from ..packing import Packed
from ..spaces import round_to, within, within_integers

NO_LIMIT = 2**62
_SLICE_SECONDS = 0.05  # Ctrl-C waits for a compiled slice to end
SEEDS = 2**32  # many environments pass their seed to generators that take no more
_PROGRESS = np.dtype(
    [(name, np.int64) for name in ("steps", "until", "episodes", "episode_limit", "length", "cap", "seed")]
    + [("score", float), ("running", bool), ("learning", bool)],
    align=True,
)


def make_loop(reset: Callable, step: Callable, act: Callable, update: Callable) -> Callable:
    """Build the loop. Episode i starts from seed + i, so any episode can be met again without its forerunners."""

    def loop(env: Any, agent: Any, progress: Any, history: np.ndarray, obs: Any, spare: Any) -> Any:
        learning, carry_on = progress.learning, True
        while carry_on and progress.steps < progress.until and progress.episodes < progress.episode_limit:
            if not progress.running:
                obs = reset(env, (progress.seed + progress.episodes) % SEEDS, obs)
                progress.running, progress.length, progress.score = True, 0, 0.0
            action = act(agent, obs, learning)
            next_obs, reward, terminated, truncated = step(env, action, spare)
            if learning:
                carry_on = update(agent, obs, action, reward, next_obs, terminated)
            obs, spare = next_obs, obs
            progress.steps += 1
            progress.length += 1
            progress.score += reward
            if terminated or truncated or progress.length >= progress.cap:
                slot = progress.episodes % len(history)
                history[slot, 0], history[slot, 1] = progress.score, progress.length
                progress.episodes += 1
                progress.running = False
        return obs

    return loop


class _Stage(NamedTuple):
    world: Any
    limits: np.ndarray
    action_limits: np.ndarray
    action_precision: np.ndarray
    progress: np.ndarray
    history: np.ndarray
    obs: np.ndarray
    spare: np.ndarray


class _Shape(NamedTuple):
    """What a compiled loop is specialised to."""

    actions: int  # 0 for a Box
    axes: int
    state_size: int
    whole: bool  # whether observations are passed as integers, which are quicker to check and index
    rounds: bool


@inline
def _accept_box_action(env: _Stage, action: np.ndarray) -> bool:
    round_to(env.action_precision, action)
    return within(env.action_limits, action)


class _Invalid(Exception):
    """Compiled code met a bad reward, observation or action."""


@functools.cache
def _compiled_loop(dynamics: Dynamics, rules: Rules, shape: _Shape) -> Callable:
    actions, axes, state_size, whole, rounds = shape
    begin, advance = episodic(dynamics, rounds)
    learn, valid = rules.update, within_integers if whole else within
    allowed = inline(lambda _, action: 0 <= action < actions) if actions else _accept_box_action

    # Either side may be a user's code, and compiled code has no bounds checks, so nothing is taken on trust.
    @inline
    def reset(env: Any, seed: int, obs: np.ndarray) -> np.ndarray:
        begin(env.world, seed, obs)
        if not valid(env.limits, obs):
            raise _Invalid("observation")
        return obs

    @inline
    def step(env: Any, action: Any, obs: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        if not allowed(env, action):
            raise _Invalid("action")
        reward, terminated, truncated = advance(env.world, action, obs)
        if not valid(env.limits, obs):
            raise _Invalid("observation")
        if not math.isfinite(reward):
            raise _Invalid("reward")
        return obs, reward, terminated, truncated

    @inline
    def update(agent: Any, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, ended: bool) -> bool:
        carry_on = learn(agent, obs, action, reward, next_obs, ended)
        agent.policy.steps[0] += 1
        return carry_on

    loop = inline(make_loop(reset, step, rules.act, update))

    @native
    def run(env: _Stage, agent: Any) -> None:
        assume(len(agent.policy.values) == actions)
        assume(len(env.obs) == axes)
        assume(len(env.spare) == axes)
        assume(len(env.world.state) == state_size)
        last = loop(env, agent, env.progress[0], env.history, env.obs, env.spare)
        for axis in range(len(last)):
            env.obs[axis] = last[axis]

    return run


def own_copy(obs: Any) -> Any:
    """Copy an observation, since an environment may hand out the same array every step."""
    if type(obs) is int:
        return obs
    return obs.copy() if type(obs) is np.ndarray else copy.deepcopy(obs)


def is_bare_compiled(env: Any) -> bool:
    """Whether the dynamics alone say what this environment does: it has no wrapper and no override."""
    return isinstance(env, CompiledEnv) and all(
        getattr(getattr(env, name), "__func__", None) is vars(CompiledEnv)[name] for name in ("reset", "step")
    )


class Rollout:
    """An agent on an environment, advanced a slice at a time.

    `history` holds the (return, length) of the latest episodes. Slices do not affect results.
    """

    def __init__(
        self, agent: Agent, env: gymnasium.Env, seed: int, *, episodes: int | None = None, cap: int = NO_LIMIT
    ) -> None:
        """Train without end, or evaluate for a number of `episodes`."""
        self.agent, self.env = agent, env
        self.progress = SimpleNamespace(**dict(zip(_PROGRESS.names or (), np.zeros((), _PROGRESS).item(), strict=True)))
        self.progress.seed, self.progress.cap = seed % SEEDS, cap
        self.progress.learning, self.progress.episode_limit = episodes is None, episodes or NO_LIMIT
        self.history = np.zeros((episodes or 100, 2))
        self._slice = 4096 if self.compiled else 4
        self._obs: Any = None
        self._actions: list[Any] = []  # of the present episode, to replay it on resuming
        self._world: list[np.ndarray] = []  # or a compiled environment's own arrays

    @property
    def compiled(self) -> bool:
        agent = self.agent
        return (
            isinstance(agent, CompiledAgent)
            and agent.runs_compiled(explore=self.progress.learning)
            and is_bare_compiled(self.env)
        )

    @property
    def finished_episodes(self) -> np.ndarray:
        return self.history[: self.progress.episodes]

    def run_slice(self, steps: int = NO_LIMIT) -> float:
        """Take up to this many steps, or as many as fit in a moment. Return the CPU seconds, compiling apart."""
        before, cpu, clock = self.progress.steps, time.process_time(), time.perf_counter()
        with event.install_timer("numba:compiler_lock", (compiling := [0.0]).append):
            self.run(min(steps, self._slice))
        rate = (self.progress.steps - before) / (time.perf_counter() - clock)
        self._slice = max(1, min(int(rate * _SLICE_SECONDS), 16 * self._slice))
        return max(time.process_time() - cpu - compiling[-1], 0.0)

    def run(self, steps: int) -> None:
        """Take up to this many steps."""
        progress, bare = self.progress, is_bare_compiled(self.env)
        progress.until = progress.steps + steps
        for live, kept in zip(self._live_world() if bare else (), self._world, strict=False):
            live[...] = kept  # the environment may have been used in between
        try:
            if self.compiled:
                self._run_compiled(self.agent, self.env)
            else:
                self._run_interpreted(record=progress.learning and not bare)
        except BaseException:
            # The environment may be a step ahead of the agent, so this episode cannot go on.
            progress.running = False
            raise
        self._world = [array.copy() for array in self._live_world()] if bare else []

    def _live_world(self) -> tuple[np.ndarray, ...]:
        return self.env.world.value[1:4]  # type: ignore[attr-defined]

    def _run_compiled(self, agent: Any, env: Any) -> None:
        record = np.array([tuple(vars(self.progress).values())], dtype=_PROGRESS)
        whole = bool(env.axes.discrete.all() and env.state.dtype.kind != "f")
        limits = env.axes.limits.astype(np.int64) if whole else env.axes.limits
        pair = np.empty((2, env.axes.size), dtype=limits.dtype)
        pair[:] = np.where(env.axes.discrete, env.axes.low, 0.0)
        if self.progress.running:
            env.axes.write(self._obs, pair[0])
        shape = _Shape(env.actions.count, env.axes.size, len(env.state), whole, env.axes.rounds)
        actions = env.actions.axes
        stage = Packed(_Stage(env.world.value, limits, actions.limits, actions.precision, record, self.history, *pair))
        try:
            _compiled_loop(env.dynamics, agent.rules, shape)(stage, agent.bound.state)
        except _Invalid as error:
            env.axes.check(pair[:1].astype(float)), env.axes.check(pair[1:].astype(float))
            if error.args == ("action",):
                raise InputError(f"{type(agent).__name__} chose an action outside {env.action_space}") from None
            raise InputError(f"{type(env).__name__} returned a reward that is not finite") from None
        finally:
            vars(self.progress).update(zip(vars(self.progress), record[0].item(), strict=True))
        self._obs = env.axes.value(pair[0])
        agent.attend()

    def _run_interpreted(self, record: bool) -> None:
        actions, agent = self._actions, self.agent
        # The built-in `act` returns only valid actions.
        trusted = isinstance(agent, CompiledAgent) and not agent.overrides(CompiledAgent, "act")

        def reset(env: gymnasium.Env, seed: int, _obs: Any) -> Any:
            actions.clear()
            return first_observation(env, seed)

        def step(env: gymnasium.Env, action: Any, _spare: Any) -> tuple[Any, float, bool, bool]:
            if not trusted:
                action = agent.actions.action(agent.actions.code(action))
            if record:
                actions.append(action if type(action) is int else own_copy(action))
            return next_outcome(env, action)

        def act(agent: Agent, obs: Any, explore: bool) -> Any:
            return agent.act(obs, explore=explore)

        def update(agent: Agent, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> bool:
            agent.update(obs, action, reward, next_obs, terminated)
            return True

        loop = make_loop(reset, step, act, update)
        self._obs = loop(self.env, agent, self.progress, self.history, self._obs, None)

    def snapshot(self) -> dict[str, Any]:
        running = self.progress.running
        codes = [self.agent.actions.code(action) for action in self._actions if running]
        return {
            "progress": dict(vars(self.progress)),
            "history": torch.tensor(self.history),
            "obs": torch.tensor(self.agent.axes.vector(self._obs) if running else []),
            "actions": torch.tensor(np.array(codes)),
            "world": [torch.tensor(array) for array in self._world],
        }

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Return to a snapshot, and say whether the episode in progress could be continued exactly."""
        progress = self.progress
        vars(progress).update(snapshot["progress"])
        self.history[:] = snapshot["history"].numpy()
        self._world = [tensor.numpy() for tensor in snapshot["world"]]
        if not progress.running:
            return True
        if self._world:
            self._obs = self.agent.axes.value(snapshot["obs"].numpy())
            return True
        # Replaying the episode restores any seeded environment, with its wrappers, and unpickles nothing.
        self._actions = [self.agent.actions.action(code) for code in snapshot["actions"].numpy()]
        self._obs, score = first_observation(self.env, (progress.seed + progress.episodes) % SEEDS), 0.0
        for action in self._actions:
            self._obs, reward, terminated, truncated = next_outcome(self.env, action)
            score += reward
            if terminated or truncated:
                progress.running = False
                break
        same = score == progress.score and np.array_equal(self.agent.axes.vector(self._obs), snapshot["obs"].numpy())
        progress.running = progress.running and same
        return progress.running


def first_observation(env: gymnasium.Env, seed: int) -> Any:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError("reset must return (obs, info) as in Gymnasium; wrap an old Gym environment with shimmy")
    return own_copy(result[0])


def next_outcome(env: gymnasium.Env, action: Any) -> tuple[Any, float, bool, bool]:
    result = env.step(action)
    if len(result) != 5:
        raise InputError("step must return five values as in Gymnasium; wrap an old Gym environment with shimmy")
    return own_copy(result[0]), finite_reward(result[1]), bool(result[2]), result[3]
