"""One planned run, and how its environment, agent and trainer are made."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import sbq_envs
from sbq_torch.agents import snapshots
from sbq_torch.agents.base import Agent
from sbq_torch.agents.registry import agent_class
from sbq_torch.errors import InputError
from sbq_torch.settings.imports import import_object, is_import_path
from sbq_torch.settings.plain import is_python_object
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.streams import derive_seed
from sbq_torch.tasks.compiled import CompiledEnv
from sbq_torch.tasks.description import spaces_of
from sbq_torch.tasks.generators import own_globals
from sbq_torch.tasks.protocols import HasMetric
from sbq_torch.training.identity import Preset, open_settings
from sbq_torch.training.trainer import Trainer

LAYOUT_SEED = 0  # of the global generators while an environment is made, so that all runs meet the same task


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a worker needs to do one run."""

    env: str
    agent: str | type[Agent]
    label: str
    env_settings: dict[str, Any]
    agent_settings: dict[str, Any]
    protocol: dict[str, Any]  # Trainer's eval_ arguments
    steps: int
    seed: int = 0
    folder: Path | None = None
    envs: int = 1
    preset: Preset = Preset()  # noqa: RUF009
    tuned: tuple[str, ...] = ()  # those of the agent's settings that a tuned preset gave, and not the user

    def __str__(self) -> str:
        return f"{self.env}/{self.label}/seed-{self.seed}"

    @property
    def agent_class(self) -> type[Agent]:
        return agent_class(self.agent) if isinstance(self.agent, str) else self.agent

    def make_env(self) -> gymnasium.Env:
        with own_globals(LAYOUT_SEED):
            return sbq_envs.make(self.env, **self.env_settings)

    def _make_vector(self, in_process: bool) -> gymnasium.vector.VectorEnv:
        makers = [self.make_env] * self.envs
        with own_globals():
            if in_process:
                return SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
            context = "fork" if sys.platform == "linux" else "spawn"
            return AsyncVectorEnv(makers, shared_memory=False, context=context, autoreset_mode=AutoresetMode.SAME_STEP)

    def trainer(self, **options: Any) -> Trainer:
        env: Any = self.make_env()
        settings = {key: _resolve(key, value, env) for key, value in self.agent_settings.items()}
        # Tuned values count as defaults, so that a stored run keeps its own when they change.
        defaults = {key: settings.pop(key) for key in self.tuned if key in settings}
        stored = open_settings(RunFolder(self.folder), self.preset) if self.folder else {}
        defaults |= {key: value for key, value in stored.items() if not is_python_object(value)}
        try:
            agent = snapshots.build(self.agent_class, spaces_of(env), settings | {"seed": self.seed}, defaults)
        except (InputError, TypeError) as error:
            raise InputError(f"{self.label} on {self.env}: {error}") from error
        if self.envs > 1:
            env.close()
            env = self._make_vector(in_process=isinstance(env, CompiledEnv))  # a compiled step is quicker than a pipe
        return Trainer(agent, env, self.folder, self.seed, preset=self.preset, **self.protocol, **options)

    @contextlib.contextmanager
    def training(self, **options: Any) -> Iterator[Trainer]:
        """A trainer, with the global generators seeded for this run, and its environment closed afterwards."""
        with own_globals(derive_seed(self.seed, "global generators")):
            trainer = self.trainer(**options)
            with contextlib.closing(trainer.env):
                yield trainer


def _resolve(key: str, value: Any, env: Any) -> Any:
    if key == "metric" and isinstance(value, str) and value == "benchmark":
        if not isinstance(env, HasMetric):
            raise InputError("this environment carries no metric; use metric=auto")
        return env.metric
    value = import_object(value) if isinstance(value, str) and is_import_path(value) else value
    return copy.deepcopy(value) if isinstance(value, torch.nn.Module) else value  # or one run would train the next
