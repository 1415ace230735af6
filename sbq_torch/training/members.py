"""Reaching the environments inside a Gymnasium vector, in this process or in its workers.

While the trainer steps a vector, each member's `reset` and `step` go through a journal of its own. So its episodes
have seeds of their own, its masks and rewards reach `info`, and it is resumed just as a single environment is.
"""

import contextlib
import gc
import signal
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from sbq_torch.streams import derive_seed
from sbq_torch.tasks.description import describe_env
from sbq_torch.tasks.driver import Outcome, replaced
from sbq_torch.tasks.generators import OwnGenerators
from sbq_torch.tasks.journal import Journal, Resumed

from .loop import SEEDS
from .stand_in import statistics_of

_NAME = "sbq_member"


class Member:
    """Lives beside one environment. Its episode j starts from the seed `first + j * stride`."""

    journal: Journal

    def __init__(self, index: int, first: int, stride: int, masks: bool) -> None:
        self._index, self._next_seed, self._stride, self._masks = index, first, stride, masks
        self._attachments: contextlib.ExitStack | None = None
        self._idling: bool | None = None
        self._generators = OwnGenerators(derive_seed(first, "global generators"))

    def __call__(self, method: str, arguments: list[tuple[Any, ...]]) -> Any:
        return getattr(self, method)(*arguments[self._index])

    def join(self, env: gymnasium.Env | None = None) -> None:
        if env is None:
            # A worker can be told to set and call an attribute, but not to hand its environment to a function.
            holders = gc.get_referrers(self)
            holders += gc.get_referrers(*(holder for holder in holders if type(holder) is dict))
            env = next(holder for holder in holders if isinstance(holder, gymnasium.Env))
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that it is still there for the checkpoint after Ctrl-C
        self.journal = Journal(env, self._masks)

    def attach(self) -> None:
        self._attachments = contextlib.ExitStack()
        self._attachments.enter_context(self.journal.attached())
        for name, method in (("reset", self._reset), ("step", self._step)):
            self._attachments.enter_context(replaced(self.journal.env, name, method))

    def detach(self) -> None:
        if self._attachments:
            self._attachments.close()

    def idle(self, ended: bool | None) -> None:
        """Have `reset` and `step` do nothing but report whether the episode has ended. None ends this."""
        self._idling = ended

    def _reset(self, **_ignored: Any) -> tuple[Any, dict[str, Any]]:
        if self._idling is not None:
            return self._any_obs(), {}
        seed, self._next_seed = self._next_seed % SEEDS, self._next_seed + self._stride
        return self._generators.call(self.journal.reset, seed=seed)

    def _step(self, action: Any) -> Outcome:
        if self._idling is not None:
            return self._any_obs(), 0.0, self._idling, False, {}
        return self._generators.call(self.journal.step, action)

    def _any_obs(self) -> Any:
        return self.journal.env.observation_space.sample() if self.journal.last_obs is None else self.journal.last_obs

    def description(self) -> dict[str, Any]:
        return describe_env(self.journal.env)

    def statistics(self) -> list[Any]:
        return statistics_of(self.journal.env)

    def snapshot(self) -> tuple[Any, ...]:
        with self._generators.swapped_in():
            return self._next_seed, self.journal.snapshot(), self._generators.snapshot()

    def restore(self, next_seed: int, journal: bytes, generators: tuple[Any, ...]) -> Resumed:
        self._next_seed, (self._generators.states, self._generators.calls) = next_seed, generators
        with self._generators.swapped_in():
            return self.journal.restore(journal)


class Members:
    """Those of a SyncVectorEnv or an AsyncVectorEnv."""

    def __init__(self, vector: SyncVectorEnv | AsyncVectorEnv, seed: int, masks: bool) -> None:
        self._vector, count = vector, vector.num_envs
        members = [Member(index, seed + index, count, masks) for index in range(count)]
        self.local = members if isinstance(vector, SyncVectorEnv) else []
        if isinstance(vector, SyncVectorEnv):
            self.each("join", [(env,) for env in vector.envs])
        else:
            vector.set_attr(_NAME, members)
            self.each("join")

    def each(self, method: str, arguments: list[tuple[Any, ...]] | None = None) -> list[Any]:
        """Call a method of every member, each with its own arguments."""
        arguments = arguments or [()] * self._vector.num_envs
        if self.local:
            return [member(method, arguments) for member in self.local]
        return list(self._vector.call(_NAME, method, arguments))
