"""Keeping a run's folder up to date as it trains."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..agents.base import Agent
from ..checkpoints import read_checkpoint, write_checkpoint
from ..pictures import heat_map, value_maps
from ..run_folder import RunFolder, RunInUseError
from .events import EventLog


class Recorder:
    """Writes one run. The checkpoint is the truth: eval.csv and the curves are cut back to it on resuming."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.folder, self._config = RunFolder(path), config
        self.folder.check(config)
        self._stamp = self._checkpoint_stamp()
        self._pictured = -1

    def _checkpoint_stamp(self) -> tuple[int, int] | None:
        stat = self.folder.checkpoint.stat() if self.folder.checkpoint.exists() else None
        return stat and (stat.st_mtime_ns, stat.st_size)

    def saved(self) -> dict[str, Any] | None:
        return read_checkpoint(self.folder.checkpoint) if self._stamp else None

    @contextlib.contextmanager
    def writing(self, rows: list[dict[str, float]], steps: int, cpu_seconds: float, last_step: int) -> Iterator[None]:
        first_step = int(rows[-1]["step"]) + 1 if rows else 0
        with self.folder.locked():
            self.folder.check(self._config)
            if self._checkpoint_stamp() != self._stamp:
                raise RunInUseError(f"another trainer has since written {self.folder.path}; build a new Trainer")
            self.folder.write_config(self._config | {"steps": last_step})
            self.folder.write_status(steps, cpu_seconds, finished=False)
            if rows:
                self.folder.write_rows(rows)
            with contextlib.closing(EventLog(self.folder.path, first_step)) as self._events:
                if first_step == 0:
                    agent = self._config["agent"]
                    names = {"agent": agent["class"].partition(":")[2], "env": self._config["env"]["name"]}
                    self._events.hyperparameters(agent["settings"] | names | {"seed": self._config["seed"]})
                yield

    def log(self, rows: list[dict[str, float]], scalars: dict[str, float]) -> None:
        """Record the last of the rows."""
        if len(rows) == 1:
            self.folder.write_rows(rows)
        else:
            self.folder.append_row(rows[-1])
        self._events.scalars(int(rows[-1]["step"]), scalars)
        self._events.flush()

    def draw(self, step: int, agent: Agent, env: Any, final: bool) -> None:
        """Log pictures each time the steps double, and at the end."""
        if step < 2 * self._pictured and not final:
            return
        self._pictured = step
        with torch.no_grad():
            view = env.grid_view() if hasattr(env, "grid_view") else None
            parts = agent.value_parts(view.observations) if view else {}
            if view and parts:
                self._events.picture(step, "maps/values", value_maps(view, parts))
            for tag, matrix in agent.heat_maps().items():
                self._events.picture(step, tag, heat_map(matrix))

    def save(self, agent: Agent, trainer: dict[str, Any], finished: bool) -> None:
        self._events.flush()
        write_checkpoint(self.folder.checkpoint, {"agent": agent.snapshot(), "trainer": trainer})
        self._stamp = self._checkpoint_stamp()
        self.folder.write_status(trainer["rollout"]["progress"]["steps"], trainer["cpu_seconds"], finished)
