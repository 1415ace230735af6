"""Training in slices, with evaluation, logging, saving and Ctrl-C handled between them."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import gymnasium
import numpy as np
import torch

from ..agents.base import Agent
from ..errors import InputError, number, whole
from ..streams import derive_seed
from .environments import check_pair, copy_env, describe_env, episode_cap, model_of, score_range_of
from .evaluation import Evaluation, copies_needed, evaluate
from .interrupts import Interrupted, deferring_interrupts, honour_interrupt
from .protocol import Protocol
from .rollout import Rollout

_MAX_SOLVED_GAMMA = 0.999
_TAGS = {"mean_return": "mean_reward", "std_return": "std_reward", "mean_length": "mean_ep_length"}


def _digest(state: dict[str, Any]) -> int:
    """Of what an agent has learned. Its random streams are left out, since acting moves them."""
    digest = 0
    for name, tensor in sorted(state.items()):
        if torch.is_tensor(tensor) and not name.endswith(("streams", "_extra_state")):
            digest = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, digest)
    return digest


class Trainer:
    """Trains one agent on one environment. The loop is compiled when both allow it, with the same results.

    run_dir: where to log and save. A folder that holds this same run is resumed. Without one, nothing is written.
    seed: of the training and evaluation episodes.
    eval_every, eval_growth: see `Protocol`. Left out, a run with a folder starts at 1,000 steps and grows by 10%,
        and a run without one is not evaluated.
    eval_max_steps: defaults to the environment's own cap, or 1,000.
    eval_env: an environment, or a function that makes one. The default is a copy of `env`.
    callbacks: functions of the trainer, called after each evaluation and several times a second. One that returns
        False ends the `train` call.
    checkpoint_seconds: the time between checkpoints. There is also one at the end, and on Ctrl-C.
    """

    def __init__(
        self,
        agent: Agent,
        env: gymnasium.Env,
        run_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        *,
        eval_every: int | None = None,
        eval_growth: float | None = None,
        eval_episodes: int = 20,
        eval_max_steps: int | None = None,
        eval_env: gymnasium.Env | Callable[[], gymnasium.Env] | None = None,
        callbacks: Sequence[Callable[["Trainer"], bool | None]] = (),
        checkpoint_seconds: float = 15.0,
    ) -> None:
        check_pair(agent, env)
        if eval_env is env:
            raise InputError("eval_env must not be the training environment; leave it out to evaluate on a copy")
        self.agent, self.env, self.seed, self.callbacks = agent, env, whole("seed", seed), list(callbacks)
        self.protocol = Protocol(
            every=1000 if eval_every is None else eval_every,
            growth=(0.1 if eval_every is None else 0.0) if eval_growth is None else eval_growth,
            episodes=eval_episodes,
            max_steps=episode_cap(env) if eval_max_steps is None else eval_max_steps,
        )
        self.history: list[dict[str, float]] = []  # the rows of eval.csv
        self.cpu_seconds = 0.0  # spent on training steps, apart from compiling, evaluating and logging
        self._checkpoint_seconds = number("checkpoint_seconds", checkpoint_seconds, 0)
        self._evaluates = eval_every is not None or run_dir is not None
        self._eval_env = copy_env(env) if eval_env is None and self._evaluates else eval_env
        self._copies_eval_env = eval_env is None
        self._rollout = Rollout(agent, env, derive_seed(self.seed, "training"))
        self._recorder = None
        if run_dir is not None:
            from .recorder import Recorder  # TensorBoard is slow to import

            self._recorder = Recorder(Path(run_dir), self.config())
            self._first_state = _digest(agent.state_dict()) if agent.steps else None
            if saved := self._recorder.saved():
                self._resume(saved, run_dir)

    @property
    def steps(self) -> int:
        return self._rollout.progress.steps

    @property
    def episodes(self) -> int:
        return self._rollout.progress.episodes

    @property
    def compiled(self) -> bool:
        """Whether training runs in the compiled loop."""
        return self._rollout.compiled

    def config(self) -> dict[str, Any]:
        """All that decides the results of this run, as plain data."""
        return {
            "env": describe_env(self.env),
            "agent": self.agent.identity(),
            "seed": self.seed,
            "evaluation": dataclasses.asdict(self.protocol),
        }

    def train(self, steps: int) -> Self:
        """Take this many more steps."""
        last, history = self.steps + whole("steps", steps), self.history
        if last > self.steps and history and self.protocol.next_point(self.steps) != self.steps == history[-1]["step"]:
            history.pop()  # it was there only to close a shorter run
        writing: Any = contextlib.nullcontext()
        if self._recorder:
            writing = self._recorder.writing(history, self.steps, self.cpu_seconds, last)
        with deferring_interrupts(self._rollout.progress), writing:
            try:
                self._train_until(last)
            except Interrupted:
                self._save(finished=False)
                raise
            self._save(finished=True)
        return self

    def evaluate(self) -> Evaluation:
        """Evaluate the agent as it is now, without recording anything."""
        return evaluate(self.agent, self._eval_envs, self.protocol.episodes, self.seed, self.protocol.max_steps)

    def _train_until(self, last: int) -> None:
        saved_at = time.monotonic()
        point = self.protocol.next_point(self.steps) if self._evaluates else last
        while True:
            if self.steps in (point, last):
                self._record(final=self.steps == last)
                point = self.protocol.next_point(self.steps + 1) if self._evaluates else last
            answers = [callback(self) for callback in self.callbacks]
            if any(answer is False or answer is np.False_ for answer in answers) or self.steps == last:
                return self._record(final=True)
            honour_interrupt()
            if time.monotonic() - saved_at > self._checkpoint_seconds:
                self._save(finished=False)
                saved_at = time.monotonic()
            self.cpu_seconds += self._rollout.run_slice(min(point, last) - self.steps)
            self.agent.check_values()

    @functools.cached_property
    def _eval_envs(self) -> list[gymnasium.Env]:
        count = copies_needed(self.agent, self.protocol.episodes)
        if self._copies_eval_env:
            return [copy_env(self._eval_env or self.env) for _ in range(count)]  # type: ignore[arg-type]
        return [self._eval_env() for _ in range(count)] if callable(self._eval_env) else [self._eval_env]  # type: ignore[list-item]

    def _record(self, final: bool) -> None:
        if not self._evaluates or (self.history and self.history[-1]["step"] == self.steps):
            return
        agent, env, (returns, lengths) = self.agent, self._eval_envs[0], self.evaluate()
        row = {"mean_return": returns.mean(), "std_return": returns.std(), "mean_length": lengths.mean()}
        if scores := score_range_of(env, self.protocol.max_steps):
            row["normalised_return"] = scores.normalise(row["mean_return"])
        model = model_of(env) if self._recorder and agent.overrides(Agent, "forward") else None
        if model and not model.reward_decay and agent.gamma <= _MAX_SOLVED_GAMMA:
            with agent.evaluating(self.seed):
                row["q_error"] = model.q_error(agent)
        self.history.append({"step": self.steps} | {name: float(value) for name, value in row.items()})
        if self._recorder:
            scalars = {f"eval/{_TAGS.get(name, name)}": value for name, value in row.items()} | agent.diagnostics()
            if self.episodes:
                mean_return, mean_length = self._rollout.finished_episodes.mean(axis=0)
                scalars |= {"rollout/ep_rew_mean": mean_return, "rollout/ep_len_mean": mean_length}
            if self.cpu_seconds:
                scalars["time/fps"] = self.steps / self.cpu_seconds
            with agent.evaluating(self.seed):
                self._recorder.draw(self.steps, agent, env, final)
            self._recorder.log(self.history, scalars)

    def _save(self, finished: bool) -> None:
        if self._recorder:
            state = {"rollout": self._rollout.snapshot(), "history": self.history, "cpu_seconds": self.cpu_seconds}
            self._recorder.save(self.agent, state | {"first_state": self._first_state}, finished)

    def _resume(self, saved: dict[str, Any], run_dir: Any) -> None:
        if "trainer" not in saved:
            raise InputError(f"{run_dir} holds an agent but no run; choose another folder")
        if self._first_state not in (None, saved["trainer"]["first_state"], _digest(saved["agent"]["state"])):
            raise InputError(f"resuming {run_dir} would discard what this agent has learned; choose another folder")
        own_changes = dict(self.agent.changed_settings) if self.agent.steps else {}
        self.agent.restore(saved["agent"])
        for name, value in own_changes.items():
            setattr(self.agent, name, value)
        self._first_state = saved["trainer"]["first_state"]
        self.history, self.cpu_seconds = saved["trainer"]["history"], saved["trainer"]["cpu_seconds"]
        if not self._rollout.restore(saved["trainer"]["rollout"]):
            warnings.warn(
                "the environment did not repeat its episode from the same seed and actions, so the run resumes with "
                "that episode begun afresh, and will differ from an unbroken one",
                stacklevel=3,
            )
