"""One environment inside wrappers that were written for a vector, so that it can be evaluated as it was trained."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from .compiled import MASK
from .driver import OWN_REWARD, Outcome, mask_method, with_mask
from .layers import Adapter


def info_of_lane(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """The mask and own reward that a vector's `info` holds for one environment."""
    present = [key for key in (MASK, OWN_REWARD) if key in infos]
    return {key: infos[key][index] for key in present if f"_{key}" not in infos or infos[f"_{key}"][index]}


def batch_of(space: gymnasium.Space, values: list[Any]) -> Any:
    out: Any = create_empty_array(space, len(values))
    return concatenate(space, values, out)


class Mirror(Adapter, VectorEnv):
    """One environment, shown as a vector of the same shape as another, in which all lanes are alike."""

    def __init__(self, env: gymnasium.Env, like: VectorEnv) -> None:
        self.env, self.num_envs, self.metadata = env, like.num_envs, like.metadata
        self.observation_space, self.single_observation_space = like.observation_space, like.single_observation_space
        self.action_space, self.single_action_space = like.action_space, like.single_action_space
        self._mask_method = mask_method(env)

    def _spread(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        infos = {MASK: [info[MASK]] * self.num_envs} if MASK in info else {}
        return batch_of(self.single_observation_space, [obs] * self.num_envs), infos

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed)
        return self._spread(obs, with_mask(info, self._mask_method))

    def step(self, actions: Any) -> Outcome:
        obs, reward, terminated, truncated, info = self.env.step(next(iter(iterate(self.action_space, actions))))
        batch, infos = self._spread(obs, info if terminated else with_mask(info, self._mask_method))
        return batch, *(np.full(self.num_envs, value) for value in (reward, terminated, truncated)), infos  # type: ignore[return-value]


class FirstLane(Adapter, gymnasium.Env):
    """The first environment of a vector, all of whose lanes are given its action."""

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space

    def _first(self, obs: Any) -> Any:
        return next(iter(iterate(self.env.observation_space, obs)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self.env.reset(seed=seed)
        return self._first(obs), info_of_lane(infos, 0)

    def step(self, action: Any) -> Outcome:
        obs, rewards, terminated, truncated, infos = self.env.step(
            batch_of(self.action_space, [action] * self.env.num_envs)
        )
        return self._first(obs), rewards[0], terminated[0], truncated[0], info_of_lane(infos, 0)
