"""An agent on a Gymnasium vector environment, in any autoreset mode."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import create_empty_array, iterate

from sbq_torch.agents.base import Agent
from sbq_torch.errors import InputError
from sbq_torch.tasks import attributes
from sbq_torch.tasks.compiled import MASK
from sbq_torch.tasks.description import describe_env, describe_wrappers
from sbq_torch.tasks.driver import OWN_REWARD, Driver, own_copy
from sbq_torch.tasks.generators import own_globals
from sbq_torch.tasks.journal import Journal, Resumed
from sbq_torch.tasks.layers import copy_env, is_self_contained, layers
from sbq_torch.tasks.one_lane import FirstLane, Mirror, batch_of, info_of_lane

from .calls import Calls, MaskReader
from .lanes import Lane, Lanes, Taken
from .loop import NO_LIMIT
from .members import Members
from .slices import as_bytes, as_tensor
from .stand_in import StandIns, statistics_of


class VectorRollout(Lanes):
    def __init__(self, agent: Agent, env: VectorEnv, seed: int, *, masks: bool = True) -> None:
        super().__init__(agent, env.num_envs, seed, None, NO_LIMIT)
        self.env, self._base, self._driver = env, layers(env)[-1], Driver(env)
        if any(isinstance(layer, gymnasium.wrappers.vector.DictInfoToList) for layer in layers(env)):
            raise InputError("the trainer reads a vector's info as a dict; leave out DictInfoToList")
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._has_members = isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)
        self.masks = MaskReader(agent, self._first_member, masks, learning=True)
        self._members = Members(self._base, self.progress.seed, self.masks.active) if self._has_members else None
        local = self._members.local if self._members else []
        self.stand_ins = StandIns(local[0].journal, self._abandon_episodes) if local else None
        self._filler = agent.actions.random(np.random.default_rng(0))  # for a lane that will only be reset

    @functools.cached_property
    def _first_member(self) -> Any:
        """For a vector in other processes, its twin in this one; for a vector of its own kind, the vector."""
        if isinstance(self._base, SyncVectorEnv):
            return self._base.envs[0]
        with own_globals():
            return self._base.env_fns[0]() if self._has_members else self._base

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        self.agent.env_index = len(self._lanes) - 1  # which gives each lane its buffers
        self._each("attach")
        try:
            with self._driver.attached():
                yield
        except BaseException:
            with contextlib.suppress(Exception):  # a worker may have gone
                self._each("detach")
            raise
        self._each("detach")

    def _each(self, method: str, arguments: list[tuple[Any, ...]] | None = None) -> list[Any]:
        return self._members.each(method, arguments) if self._members else []

    def _batch(self, actions: list[Any]) -> Any:
        space = self.env.single_action_space
        if isinstance(space, gymnasium.spaces.Discrete):
            return np.array(actions, dtype=space.dtype)
        return batch_of(space, actions)

    def _rows(self, obs: Any) -> list[Any]:
        if isinstance(self.env.single_observation_space, gymnasium.spaces.Discrete):
            return obs.tolist()
        return list(obs if type(obs) is np.ndarray else iterate(self.env.observation_space, obs))

    def _align(self, ended: list[bool]) -> None:
        """Tell the vector which episodes have ended, which it learns only by stepping, while its members do nothing."""
        awaits_reset = self._mode is AutoresetMode.NEXT_STEP
        for flags in ([False] * len(ended), ended) if self._members and awaits_reset else ():
            self._each("idle", [(flag,) for flag in flags])
            self._base.step(_filler_batch(self._base))
        self._each("idle", [(None,)] * len(ended))

    def _reset(self, lanes: np.ndarray | None = None) -> None:
        if lanes is None:
            obs, infos = self._driver.reset(seed=self.progress.seed + self.progress.episodes)
            self._align([False] * len(self._lanes))
        else:
            obs, infos = self._driver.reset(options={"reset_mask": lanes})
        for index, (lane, row) in enumerate(zip(self._lanes, self._rows(obs), strict=True)):
            if lanes is None or lanes[index]:
                self._begin(lane, row, info_of_lane(infos, index))
        self.progress.running = True

    def _advance(self, calls: Calls) -> None:
        if not self.progress.running:
            self._reset()
        actions = []
        self.agent._foresee([lane.obs for lane in self._lanes])
        for index, lane in enumerate(self._lanes):
            self.agent._env_index[0] = index
            actions.append(calls.act(lane.obs, True, lane.mask) if lane.live else self._filler)
        obs, rewards, terminated, truncated, infos = self._driver.step(self._batch(actions))
        outcomes = zip(self._rows(obs), rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        informative = MASK in infos or OWN_REWARD in infos
        for index, (lane, (row, *outcome)) in enumerate(zip(self._lanes, outcomes, strict=True)):
            info = info_of_lane(infos, index) if informative else {}
            if not lane.live:  # this step only reset the environment
                self._begin(lane, row, info)
            elif self._mode is AutoresetMode.SAME_STEP and (outcome[1] or outcome[2]):
                last_info = {key: info[key] for key in info if key != MASK} | info_of_lane(infos["final_info"], index)
                self._note(index, actions[index], (own_copy(infos["final_obs"][index]), *outcome, last_info))
                self._begin(lane, row, info)
            else:
                self._note(index, actions[index], (row, *outcome, info))
        if self._mode is AutoresetMode.DISABLED and not all(lane.live for lane in self._lanes):
            self._reset(np.array([not lane.live for lane in self._lanes]))

    # For the trainer

    @property
    def task(self) -> Any:
        """The environment to ask for a model, a step cap or pictures. A wrapper round the vector hides its model."""
        first = self._first_member
        return gymnasium.Wrapper(first) if self._has_members and self.env is not self._base else first

    def description(self) -> dict[str, Any]:
        member = self._each("description")[0] if self._members else describe_env(self._base)
        wrappers = describe_wrappers(layers(self.env)[:-1])
        return member | {"vector": {"envs": len(self._lanes), "autoreset": self._mode.value, "wrappers": wrappers}}

    def statistics(self) -> list[Any]:
        return statistics_of(self.env) + next(iter(self._each("statistics")), [])

    @contextlib.contextmanager
    def stand_in(self) -> Iterator[gymnasium.Env]:
        """Lend one environment like the first, inside copies of the vector's wrappers."""
        with self._member_stand_in() as member:
            if self._has_members and self.env is self._base:
                yield member
                return
            twin = copy_env(self.env, (self._base, Mirror(member, self._base)) if self._has_members else None)
            if twin is None:
                raise InputError("this vector environment cannot be copied for evaluation; pass eval_env")
            yield FirstLane(twin)

    @contextlib.contextmanager
    def _member_stand_in(self) -> Iterator[Any]:
        if self.stand_ins:
            with self.stand_ins.lend() as member:
                yield member
            return
        if self._members and not self._follow_first_member():
            warnings.warn(
                "the first environment's twin does not repeat its episodes, so evaluation may measure "
                "another task; pass eval_env",
                stacklevel=1,
            )
        yield self._first_member

    def _follow_first_member(self) -> bool:
        with own_globals():
            return Journal(self._first_member).restore(self._each("snapshot")[0][1]).repeated

    def _abandon_episodes(self) -> None:
        super()._abandon_episodes()
        self._queue.clear()

    def snapshot(self) -> dict[str, Any]:
        vector, code = self.agent.axes.vector, self.agent.actions.code
        lanes = [vars(lane) | {"obs": vector(lane.obs)} for lane in self._lanes if self.progress.running]
        queue = [
            taken._replace(obs=vector(taken.obs), action=code(taken.action), next_obs=vector(taken.next_obs))
            for taken in self._queue
        ]
        state = {
            "lanes": lanes,
            "queue": [tuple(taken) for taken in queue],
            "members": self._each("snapshot"),
            "attributes": attributes.capture(self.env),
        }
        return self._snapshot() | {"vector": as_tensor(attributes.to_bytes(state))}

    def restore(self, snapshot: dict[str, Any]) -> Resumed:
        self._restore(snapshot)
        state, value = attributes.from_bytes(as_bytes(snapshot["vector"])), self.agent.axes.value
        self._lanes = [Lane(**lane | {"obs": value(lane["obs"])}) for lane in state["lanes"]] or self._lanes
        for taken in map(Taken._make, state["queue"]):
            action = self.agent.actions.action(taken.action)
            self._queue.append(taken._replace(obs=value(taken.obs), action=action, next_obs=value(taken.next_obs)))
        results = self._each("restore", state["members"])
        with self._attached():
            self._each("idle", [(False,)] * len(self._lanes))
            self._driver.reset(seed=0)  # so that the wrappers have begun
            self._align([not lane.live for lane in self._lanes])
        attributes.restore(self.env, state["attributes"])
        # A vector of its own kind has only its attributes to be restored from, and no way to check them.
        repeated = all(result.repeated for result in results) if self._members else is_self_contained(self._base)
        if not repeated:
            self._abandon_episodes()
        self.agent.env_index = 0
        return Resumed(repeated, sorted({name for result in results for name in result.changed}))


def _filler_batch(vector: VectorEnv) -> Any:
    return create_empty_array(vector.single_action_space, vector.num_envs)
