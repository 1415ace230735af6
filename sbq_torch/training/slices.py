"""What every rollout shares: its counts, its latest episodes, and running for a moment at a time."""

import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sbq_torch._numba.internals import compile_timer
from sbq_torch.agents.base import Agent

from .loop import NO_LIMIT, PROGRESS, SEEDS

_SLICE_SECONDS = 0.05  # Ctrl-C waits for a compiled slice to end
_RECENT = 100


class Sliced:
    """`history` holds the (return, length) of the latest episodes. Slices do not affect results."""

    compiled = False

    def __init__(self, agent: Agent, seed: int, episodes: int | None, cap: int) -> None:
        """Train without end, or evaluate for a number of `episodes`."""
        self.agent = agent
        self.progress = SimpleNamespace(**dict(zip(PROGRESS.names or (), np.zeros((), PROGRESS).item(), strict=True)))
        self.progress.seed, self.progress.cap = seed % SEEDS, cap
        self.progress.learning, self.progress.episode_limit = episodes is None, episodes or NO_LIMIT
        self.history = np.zeros((episodes or _RECENT, 2))
        self._slice = 4
        self._stale = episodes is None  # whether the agent may be in episodes that will not go on

    @property
    def finished_episodes(self) -> np.ndarray:
        return self.history[: self.progress.episodes]

    def run_slice(self, steps: int = NO_LIMIT) -> float:
        """Take up to this many steps, or as many as fit in a moment. Return the CPU seconds, compiling apart."""
        before, cpu, clock = self.progress.steps, time.process_time(), time.perf_counter()
        self._slice = max(self._slice, 4096 * (self.compiled and not before))
        self.progress.until = before + min(steps, self._slice)
        with compile_timer() as compiling:
            self._end_stale_episodes()
            try:
                self._run()
            except BaseException:
                self._abandon_episodes()  # an environment may be a step ahead of the agent
                raise
        rate = (self.progress.steps - before) / (time.perf_counter() - clock)
        self._slice = max(1, min(int(rate * _SLICE_SECONDS), 16 * self._slice))
        return max(time.process_time() - cpu - compiling[-1], 0.0)

    def _run(self) -> None:
        """Go on until `progress.until`, or stop earlier."""
        raise NotImplementedError

    def _abandon_episodes(self) -> None:
        self.progress.running, self._stale = False, self.progress.learning

    def _end_stale_episodes(self) -> None:
        if self._stale and self.agent.steps:
            for index in reversed(range(self.agent._envs_known())):
                self.agent.env_index = index
                self.agent.end_episode(False)
        self._stale = False

    def _snapshot(self) -> dict[str, Any]:
        return {"progress": dict(vars(self.progress)), "history": torch.tensor(self.history), "stale": self._stale}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        vars(self.progress).update({name: snapshot["progress"][name] for name in vars(self.progress)})
        self._stale = snapshot.get("stale", False)
        self.history[:] = snapshot["history"].numpy()


def as_tensor(contents: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(contents, np.uint8).copy())


def as_bytes(stored: Any) -> bytes:
    return np.asarray(stored).tobytes()
