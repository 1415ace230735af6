"""An agent on one environment."""

import contextlib
from typing import Any

import gymnasium
import numpy as np
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.compiled import CompiledAgent
from sbq_torch.agents.transitions import finite_reward, truth
from sbq_torch.errors import InputError
from sbq_torch.jit import Packed
from sbq_torch.tasks.compiled import MASK, CompiledEnv, is_bare_compiled
from sbq_torch.tasks.description import describe_env
from sbq_torch.tasks.driver import OWN_REWARD, Driver
from sbq_torch.tasks.journal import Journal, Resumed

from .calls import Mask, MaskReader, calls_of
from .loop import NO_LIMIT, PROGRESS, Invalid, Shape, Stage, compiled_loop, make_loop
from .slices import Sliced, as_bytes, as_tensor
from .stand_in import StandIns, statistics_of


class Rollout(Sliced):
    """With `recorded`, it keeps what a checkpoint or an evaluation needs to put the environment back."""

    def __init__(
        self,
        agent: Agent,
        env: gymnasium.Env,
        seed: int,
        *,
        episodes: int | None = None,
        cap: int = NO_LIMIT,
        masks: bool = True,
        recorded: bool = False,
    ) -> None:
        super().__init__(agent, seed, episodes, cap)
        self.env, self.masks = env, MaskReader(agent, env, masks, self.progress.learning)
        self._driver = (Journal if recorded and not is_bare_compiled(env) else Driver)(env, self.masks.active)
        self.stand_ins = StandIns(self._driver, self._abandon_episodes) if isinstance(self._driver, Journal) else None
        self._obs: Any = None
        self._mask: Mask = None
        self._world: list[np.ndarray] = []  # a compiled environment's own arrays

    @property
    def compiled(self) -> bool:  # type: ignore[override]
        agent, learning = self.agent, self.progress.learning
        return isinstance(agent, CompiledAgent) and agent._runs_compiled(learning) and is_bare_compiled(self.env)

    def _run(self) -> None:
        bare = self.stand_ins is None and isinstance(self.env, CompiledEnv)  # so nothing else keeps its state
        for live, kept in zip(self._live_world() if bare else (), self._world, strict=False):
            live[...] = kept  # the environment may have been used in between
        self.agent.env_index = 0
        if self.compiled:
            self._run_compiled(self.agent, self.env)
        else:
            self._run_interpreted()
        self._world = [array.copy() for array in self._live_world()] if bare else []

    def _live_world(self) -> tuple[np.ndarray, ...]:
        return self.env.world.value[1:4]  # type: ignore[attr-defined]

    def _run_compiled(self, agent: Any, env: Any) -> None:
        record = np.array([tuple(vars(self.progress).values())], dtype=PROGRESS)
        whole, masked = bool(env.axes.discrete.all() and env.state.dtype.kind != "f"), env.dynamics.mask is not None
        limits = env.axes.limits.astype(np.int64) if whole else env.axes.limits
        pair = np.empty((2, env.axes.size), dtype=limits.dtype)
        pair[:] = np.where(env.axes.discrete, env.axes.low, 0.0)
        if self.progress.running:
            env.axes.write(self._obs, pair[0])
        if masked:
            self.masks.note()
        shape = Shape(env.actions.count, env.axes.size, len(env.state), whole, env.axes.rounds)
        state, actions = agent._bound().state(masked), env.actions.axes
        checks = limits, actions.limits, actions.precision, state.value.policy.mask
        stage = Packed(Stage(env.world.value, *checks, record, self.history, *pair))
        try:
            compiled_loop(env.dynamics, agent.rules, shape)(stage, state)
        except Invalid as error:
            env.axes.check(pair[:1].astype(float)), env.axes.check(pair[1:].astype(float))
            faults = {
                "action": f"{type(agent).__name__} chose an action that is forbidden or outside {env.action_space}",
                "mask": f"{type(env).__name__} allows no action in the state {env.state}, which is not terminal",
            }
            raise InputError(
                faults.get(error.args[0], f"{type(env).__name__} gave a reward that is not finite")
            ) from None
        finally:
            vars(self.progress).update(zip(vars(self.progress), record[0].item(), strict=True))
        self._obs, self._mask = env.axes.value(pair[0]), stage.value.mask.copy() if masked else None
        if self.progress.learning:
            agent.attend()

    def _run_interpreted(self) -> None:
        (choose, learn, end_episode), read_mask = calls_of(self.agent, self.progress.learning), self.masks.read
        reads_masks = self.masks.active

        def reset(driver: Driver, seed: int, _obs: Any) -> Any:
            obs, info = driver.reset(seed=seed)
            self._mask = read_mask(info)
            return obs

        def step(driver: Driver, action: Any, _spare: Any) -> tuple[Any, float, float, bool, bool]:
            obs, reward, terminated, truncated, info = driver.step(action)
            reward, terminated = finite_reward(reward), terminated if type(terminated) is bool else truth(terminated)
            self._mask = read_mask(info, terminated) if reads_masks and MASK in info else None
            return obs, reward, finite_reward(info[OWN_REWARD]) if OWN_REWARD in info else reward, terminated, truncated

        def update(_agent: Agent, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> bool:
            learn(obs, action, reward, next_obs, terminated, self._mask)
            return True

        def act(_agent: Agent, obs: Any, explore: bool) -> Any:
            return choose(obs, explore, self._mask)

        loop = make_loop(reset, step, act, update, lambda _agent, terminated: end_episode(terminated))
        with self._driver.attached():
            self._obs = loop(self._driver, self.agent, self.progress, self.history, self._obs, None)

    # For the trainer

    @property
    def task(self) -> Any:
        """The environment to ask for a model, a step cap or pictures."""
        return self.env

    def description(self) -> dict[str, Any]:
        return describe_env(self.env)

    def statistics(self) -> list[Any]:
        return statistics_of(self.env)

    def stand_in(self) -> contextlib.AbstractContextManager[gymnasium.Env]:
        """Lend an environment like this one as it is now. A compiled one's arrays are put back at the next slice."""
        return self.stand_ins.lend() if self.stand_ins else contextlib.nullcontext(self.env)

    def snapshot(self) -> dict[str, Any]:
        running = self.progress.running
        return self._snapshot() | {
            "obs": torch.tensor(self.agent.axes.vector(self._obs) if running else []),
            "mask": torch.tensor(self._mask) if running and self._mask is not None else None,
            "world": [torch.tensor(array) for array in self._world],
            "journal": as_tensor(self._driver.snapshot() if isinstance(self._driver, Journal) else b""),
        }

    def restore(self, snapshot: dict[str, Any]) -> Resumed:
        self._restore(snapshot)
        self._world, obs = [tensor.numpy() for tensor in snapshot["world"]], snapshot["obs"].numpy()
        self._mask = None if snapshot["mask"] is None else snapshot["mask"].numpy()
        if not isinstance(self._driver, Journal):
            self._obs = self.agent.axes.value(obs) if self.progress.running else None
            return Resumed(True, [])
        resumed, self._obs = self._driver.restore(as_bytes(snapshot["journal"])), self._driver.last_obs
        if self.progress.running and not (resumed.repeated and np.array_equal(self.agent.axes.vector(self._obs), obs)):
            self._abandon_episodes()
            return resumed._replace(repeated=False)
        return resumed
