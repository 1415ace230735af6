"""The loop over several environments that step together: a vector's in training, or copies in evaluation."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from sbq_torch.agents.base import Agent
from sbq_torch.agents.transitions import finite_reward, truth
from sbq_torch.tasks.driver import OWN_REWARD, Driver

from .calls import Calls, Mask, MaskReader, calls_of
from .loop import SEEDS
from .slices import Sliced


@dataclasses.dataclass
class Lane:
    """One environment's episode. A lane that is not `live` takes no action."""

    obs: Any = None
    mask: Mask = None
    live: bool = False
    score: float = 0.0
    length: int = 0
    episode: int = 0  # in evaluation, its number


class Taken(NamedTuple):
    """A real transition that has yet to be counted and learned from."""

    lane: int
    obs: Any
    action: Any
    reward: float
    next_obs: Any
    terminated: bool
    next_mask: Mask
    result: tuple[float, int] | None  # the return and length, if this ended the episode
    episode: int


class Lanes(Sliced):
    """All lanes act, all step, and then their transitions are learned one by one, so a run can stop at any of them."""

    masks: MaskReader

    def __init__(self, agent: Agent, count: int, seed: int, episodes: int | None, cap: int) -> None:
        super().__init__(agent, seed, episodes, cap)
        self._lanes = [Lane() for _ in range(count)]
        self._queue: collections.deque[Taken] = collections.deque()

    def _attached(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def _advance(self, calls: Calls) -> None:
        """Act and step in all lanes, and `_note` each real transition."""
        raise NotImplementedError

    def _run(self) -> None:
        progress, calls = self.progress, calls_of(self.agent, self.progress.learning)
        with self._attached():
            while progress.steps < progress.until and progress.episodes < progress.episode_limit:
                if not self._queue:
                    self._advance(calls)
                    continue
                taken = self._queue.popleft()
                if progress.learning:
                    self.agent._env_index[0] = taken.lane
                    calls.update(
                        taken.obs, taken.action, taken.reward, taken.next_obs, taken.terminated, taken.next_mask
                    )
                    if taken.result:
                        calls.end_episode(taken.terminated)
                progress.steps += 1
                if taken.result:
                    self.history[progress.episodes % len(self.history) if progress.learning else taken.episode] = (
                        taken.result
                    )
                    progress.episodes += 1
        self.agent.env_index = 0

    def _begin(self, lane: Lane, obs: Any, info: dict[str, Any]) -> None:
        lane.obs, lane.mask, lane.live, lane.score, lane.length = obs, self.masks.read(info), True, 0.0, 0

    def _note(self, index: int, action: Any, outcome: tuple[Any, ...]) -> None:
        lane, (next_obs, reward, terminated, truncated, info) = self._lanes[index], outcome
        reward, terminated = finite_reward(reward), truth(terminated)
        lane.score += finite_reward(info[OWN_REWARD]) if OWN_REWARD in info else reward
        lane.length, lane.mask = lane.length + 1, self.masks.read(info, terminated)
        lane.live = not (terminated or truncated or lane.length >= self.progress.cap)
        result = None if lane.live else (lane.score, lane.length)
        self._queue.append(
            Taken(index, lane.obs, action, reward, next_obs, terminated, lane.mask, result, lane.episode)
        )
        lane.obs = next_obs


class SideBySide(Lanes):
    """Evaluation on copies of an environment, with one `predict` for them all. The episodes are those of one copy."""

    def __init__(
        self, agent: Agent, envs: Sequence[gymnasium.Env], seed: int, *, episodes: int, cap: int, masks: bool
    ) -> None:
        super().__init__(agent, len(envs), seed, episodes, cap)
        self.masks = MaskReader(agent, envs[0], masks, learning=False)
        self._drivers, self._begun = [Driver(env, self.masks.active) for env in envs], 0

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for driver in self._drivers:
                stack.enter_context(driver.attached())
            yield

    def _advance(self, calls: Calls) -> None:
        for lane, driver in zip(self._lanes, self._drivers, strict=True):
            if not lane.live and self._begun < self.progress.episode_limit:
                self._begin(lane, *driver.reset(seed=(self.progress.seed + self._begun) % SEEDS))
                lane.episode, self._begun = self._begun, self._begun + 1
        live = {index: lane for index, lane in enumerate(self._lanes) if lane.live}
        everything = np.ones(self.agent.actions.count, dtype=bool)
        masks = [everything if lane.mask is None else lane.mask for lane in live.values()]
        options = {"action_masks": np.array(masks)} if self.masks.seen else {}
        actions, _ = self.agent.predict([lane.obs for lane in live.values()], deterministic=True, **options)
        for index, action in zip(live, actions.tolist() if actions.ndim == 1 else actions, strict=True):
            action = self.agent.actions.action(self.agent.actions.code(action))
            self._note(index, action, self._drivers[index].step(action))
