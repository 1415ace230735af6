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
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np
import torch

from sbq_torch.agents import snapshots
from sbq_torch.agents.base import Agent
from sbq_torch.agents.configured import evaluating
from sbq_torch.errors import InputError, flag, number, whole
from sbq_torch.settings.plain import first_difference
from sbq_torch.storage.checkpoints import understanding
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.streams import derive_seed
from sbq_torch.tasks.description import heuristic_gap, score_range_of
from sbq_torch.tasks.generators import own_globals
from sbq_torch.tasks.journal import Resumed
from sbq_torch.tasks.layers import episode_cap, layers
from sbq_torch.tasks.protocols import KeepsStatistics

from .evaluation import Evaluation, can_score_exactly, check_pair
from .examiner import EvalEnv, Examiner
from .identity import SETTINGS, Preset, in_format_1, reconciled
from .interrupts import Interrupted, deferring_interrupts, honour_interrupt
from .policy_table import Chosen, factor_names, find_factors
from .protocol import Protocol
from .rollout import Rollout
from .vector import VectorRollout

if TYPE_CHECKING:
    from .recorder import Recorder

_TAGS = {"mean_return": "mean_reward", "std_return": "std_reward", "mean_length": "mean_ep_length"}


class Trainer:
    """Trains one agent on an environment or a vector of them. The loop is compiled where it can be.

    run_dir: where to log and save. A folder that holds this same run is resumed. Without one, nothing is written.
    seed: of the training and evaluation episodes.
    eval_every, eval_growth: see `Protocol`. Left out, a run with a folder starts at 1,000 steps and grows by 10%,
        and a run without one is not evaluated.
    eval_max_steps: defaults to the evaluation environment's own cap, or 1,000.
    eval_exact: whether to score the greedy policy from the task's model. By default, wherever that is possible.
    eval_env: an environment, or a function that makes one. The default is `env` as it is at each evaluation.
    masks: False ignores the environment's action masks.
    callbacks: functions of the trainer, called after each evaluation and several times a second. One that returns
        False ends the `train` call.
    checkpoint_seconds: the time between checkpoints. There is also one at the end, and on Ctrl-C.
    picture_factors: the two factors, by name or number, over which the learned and optimal policies are drawn.
    preset: which preset the agent's settings came from, for the record. Studies give this.
    """

    def __init__(
        self,
        agent: Agent,
        env: gymnasium.Env | gymnasium.vector.VectorEnv,
        run_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        *,
        eval_every: int | None = None,
        eval_growth: float | None = None,
        eval_episodes: int = 20,
        eval_max_steps: int | None = None,
        eval_exact: bool | None = None,
        eval_env: EvalEnv = None,
        masks: bool | None = None,
        callbacks: Sequence[Callable[["Trainer"], bool | None]] = (),
        checkpoint_seconds: float = 15.0,
        picture_factors: Chosen = None,
        preset: Preset = Preset(),  # noqa: B008
    ) -> None:
        check_pair(agent, env)
        self.agent, self.env, self.seed, self.callbacks = agent, env, whole("seed", seed), list(callbacks)
        self.history: list[dict[str, float]] = []  # the rows of eval.csv
        self.cpu_seconds = 0.0  # spent on training steps, apart from compiling, evaluating and logging
        self._checkpoint_seconds = number("checkpoint_seconds", checkpoint_seconds, 0)
        self._evaluates, self._preset = eval_every is not None or run_dir is not None, preset
        self._masks = True if masks is None else flag("masks", masks)
        self._rollout: Rollout | VectorRollout = (
            Rollout(agent, env, derive_seed(self.seed, "training"), masks=self._masks, recorded=True)
            if isinstance(env, gymnasium.Env)
            else VectorRollout(agent, env, derive_seed(self.seed, "training"), masks=self._masks)
        )
        self._examiner = Examiner(self._rollout, eval_env, self.seed)
        self._wants_exact = None if eval_exact is None else flag("eval_exact", eval_exact)
        self._timing = Protocol(
            every=1000 if eval_every is None else eval_every,
            growth=(0.1 if eval_every is None else 0.0) if eval_growth is None else eval_growth,
            episodes=eval_episodes,
            max_steps=episode_cap(self._examiner.task) if eval_max_steps is None else eval_max_steps,
        )
        self._open = [key for key, given in (("evaluation.exact", eval_exact), ("masks", masks)) if given is None]
        self._formerly = in_format_1(self._rollout.task, eval_max_steps is not None)
        self._picture_factors = picture_factors and find_factors(factor_names(self._examiner.task), picture_factors)
        self._recorder: Recorder | None = None
        if run_dir is not None:
            self._open_folder(RunFolder(Path(run_dir)))

    @property
    def steps(self) -> int:
        """Real transitions so far, over all environments."""
        return self._rollout.progress.steps

    @property
    def episodes(self) -> int:
        return self._rollout.progress.episodes

    @property
    def compiled(self) -> bool:
        """Whether training runs in the compiled loop."""
        return self._rollout.compiled

    @functools.cached_property
    def protocol(self) -> Protocol:
        """Found on first use, since a task's model can take seconds to build."""
        possible = self._wants_exact is not False and can_score_exactly(self.agent, self._examiner.task)
        if self._wants_exact and not possible:
            raise InputError("eval_exact needs a task with a finite model, and an agent that acts on its forward")
        return dataclasses.replace(self._timing, exact=possible)

    def config(self) -> dict[str, Any]:
        """All that decides the results of this run, as plain data."""
        open_keys = [*self._open, *(SETTINGS + name for name in snapshots.left_to_default(self.agent))]
        return {
            "env": self._rollout.description(),
            "agent": snapshots.identity(self.agent),
            "seed": self.seed,
            "evaluation": dataclasses.asdict(self.protocol),
            "masks": self._masks,
            "origin": {
                "asked": self._preset.asked,
                "preset": self._preset.applied,
                "open": open_keys,
                "in_format_1": self._formerly,
            },
        }

    def train(self, steps: int) -> Self:
        """Take this many more steps."""
        last, history = self.steps + whole("steps", steps), self.history
        if last > self.steps and history and self._timing.next_point(self.steps) != self.steps == history[-1]["step"]:
            history.pop()  # it was there only to close a shorter run
        writing: Any = contextlib.nullcontext()
        if self._recorder:
            task = self._examiner.task
            scores = score_range_of(task, self.protocol.max_steps)
            notes = {"steps": last, "scores": scores, "heuristic_gap": heuristic_gap(task)}
            writing = self._recorder.writing(history, self._status(finished=False), notes)
        with deferring_interrupts(self._rollout.progress), writing:
            try:
                self._train_until(last)
            except Interrupted:
                self._save(finished=False)
                raise
            self._save(finished=True)
        return self

    def evaluate(self) -> Evaluation:
        """Play the evaluation episodes with the agent as it is now, without recording anything."""
        return self._examiner.episodes(self._timing)

    def _train_until(self, last: int) -> None:
        saved_at = time.monotonic()
        point = self._timing.next_point(self.steps) if self._evaluates else last
        while True:
            if self.steps in (point, last):
                self._record(final=self.steps == last)
                point = self._timing.next_point(self.steps + 1) if self._evaluates else last
            answers = [callback(self) for callback in self.callbacks]
            if any(answer is False or answer is np.False_ for answer in answers) or self.steps == last:
                return self._record(final=True)
            honour_interrupt()
            if time.monotonic() - saved_at > self._checkpoint_seconds:
                self._save(finished=False)
                saved_at = time.monotonic()
            self.cpu_seconds += self._rollout.run_slice(min(point, last) - self.steps)
            self.agent.check_values()

    def _record(self, final: bool) -> None:
        if not self._evaluates or (self.history and self.history[-1]["step"] == self.steps):
            return
        row = self._examiner.row(self.protocol, with_q_error=self._recorder is not None)
        if self.history:  # a run keeps the columns with which it began
            row = {name: value for name, value in row.items() if name in self.history[0]}
        self.history.append({"step": self.steps} | row)
        if self._recorder:
            scalars = {f"eval/{_TAGS.get(name, name)}": value for name, value in row.items()} | self.agent.diagnostics()
            if self.episodes:
                mean_return, mean_length = self._rollout.finished_episodes.mean(axis=0)
                scalars |= {"rollout/ep_rew_mean": mean_return, "rollout/ep_len_mean": mean_length}
            if self.cpu_seconds:
                scalars["time/fps"] = self.steps / self.cpu_seconds
            with evaluating(self.agent, self.seed), own_globals():
                self._recorder.draw(self.steps, self.agent, self._examiner.task, final)
            self._recorder.log(self.history, scalars)

    # Saving and resuming

    def _status(self, finished: bool) -> dict[str, Any]:
        masked = self._rollout.masks.seen
        return {"steps": self.steps, "cpu_seconds": self.cpu_seconds, "finished": finished, "masked": masked}

    def _save(self, finished: bool) -> None:
        if self._recorder:
            state = {"rollout": self._rollout.snapshot(), "history": self.history, "cpu_seconds": self.cpu_seconds}
            state |= {"first_state": self._first_state, "masked": self._rollout.masks.seen}
            self._recorder.save(self.agent, state, self._status(finished))

    def _open_folder(self, folder: RunFolder) -> None:
        from .recorder import Recorder  # TensorBoard is slow to import

        config = reconciled(self.config(), folder, self._preset)
        self._recorder = Recorder(folder, config, self._picture_factors)
        self._timing = self.protocol = Protocol(**config["evaluation"])
        self._rollout.masks.active &= config["masks"] or not self._masks
        self._masks = config["masks"]
        self._first_state = _digest(self.agent.state_dict()) if self.agent.steps else None
        if saved := self._recorder.saved():
            with understanding(folder.checkpoint):
                self._resume(saved, config["agent"]["settings"], folder.path)
            warn_unless_exact(self._rollout.restore(saved["trainer"]["rollout"]))

    def _resume(self, saved: dict[str, Any], settings: dict[str, Any], path: Path) -> None:
        if "trainer" not in saved:
            raise InputError(f"{path} holds an agent but no run; choose another folder")
        if difference := first_difference(settings, saved["agent"]["settings"], ".settings"):
            raise InputError(f"the checkpoint in {path} is from another run ({difference}); restore or delete it")
        state = saved["trainer"]
        if self._first_state not in (None, state["first_state"], _digest(saved["agent"]["state"])):
            raise InputError(f"resuming {path} would discard what this agent has learned; choose another folder")
        ours, own_changes = snapshots.identity(self.agent)["settings"], snapshots.changes(self.agent)
        if kept := {name: settings[name] for name in ours if name in settings and settings[name] != ours[name]}:
            snapshots.adopt(self.agent, kept)
            warnings.warn(f"{path} goes on with the settings that it began with: {kept}", stacklevel=4)
        snapshots.restore(self.agent, saved["agent"])
        for name, value in own_changes.items():
            setattr(self.agent, name, value)
        self._first_state, self.history, self.cpu_seconds = state["first_state"], state["history"], state["cpu_seconds"]
        if saved["format"] == 1 and any(isinstance(layer, KeepsStatistics) for layer in layers(self.env)):
            warnings.warn(
                f"{path} was begun by a release that evaluated normalised environments wrongly, so its earlier "
                "evaluations cannot be compared with those to come",
                stacklevel=4,
            )
        self._rollout.masks.seen = state.get("masked", False)


def warn_unless_exact(resumed: Resumed) -> None:
    if resumed.changed:
        differences = "; ".join(resumed.changed[:3])
        warnings.warn(f"the environment did not repeat that of the saved run: {differences}", stacklevel=4)
    if not resumed.repeated:
        warnings.warn(
            "the environment did not repeat its latest steps from the same seeds and actions, so it goes on with a "
            "new episode, and the run will differ from an unbroken one",
            stacklevel=4,
        )


def _digest(state: dict[str, Any]) -> int:
    """Of what an agent has learned. Its random streams are left out, since acting moves them."""
    digest = 0
    for name, tensor in sorted(state.items()):
        if torch.is_tensor(tensor) and tensor.numel() and not name.endswith(("streams", "_extra_state")):
            digest = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, digest)
    return digest
