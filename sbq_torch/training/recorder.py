"""Keeping a run's folder up to date as it trains."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sbq_torch.agents import snapshots
from sbq_torch.agents.base import Agent
from sbq_torch.storage.checkpoints import read_checkpoint, write_checkpoint
from sbq_torch.storage.run_folder import RunFolder, RunInUseError
from sbq_torch.tasks.protocols import HasGridView

from .events import EventLog
from .pictures import heat_map, value_maps
from .policy_picture import policy_picture
from .policy_table import Chosen, factor_names, policy_table


class Recorder:
    """Writes one run. The checkpoint is the truth: eval.csv and the curves are cut back to it on resuming."""

    def __init__(self, folder: RunFolder, config: dict[str, Any], factors: Chosen) -> None:
        self.folder, self._config, self._factors = folder, config, factors
        self._stamp = self._stamps()
        self._pictured = -1

    def _stamps(self) -> list[tuple[int, int] | None]:
        paths = self.folder.checkpoint, self.folder.path / "config.json"
        return [(path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None for path in paths]

    def saved(self) -> dict[str, Any] | None:
        return read_checkpoint(self.folder.checkpoint) if self._stamp[0] else None

    @contextlib.contextmanager
    def writing(self, rows: list[dict[str, float]], status: dict[str, Any], notes: dict[str, Any]) -> Iterator[None]:
        """`notes` go into config.json, but are no part of the run's identity."""
        first_step = int(rows[-1]["step"]) + 1 if rows else 0
        with self.folder.locked():
            if self._stamps() != self._stamp:
                raise RunInUseError(f"another trainer has since written {self.folder.path}; build a new Trainer")
            self.folder.write_config(self._config | notes)
            self._stamp = self._stamps()
            self.folder.write_status(status, rows)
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
            view = env.grid_view() if isinstance(env, HasGridView) else None
            parts = agent.value_parts(view.observations) if view else {}
            if view and parts:
                self._events.picture(step, "maps/values", value_maps(view, parts))
            for tag, matrix in agent.heat_maps().items():
                self._events.picture(step, tag, heat_map(matrix))
            for tag, labelled in agent.labelled_maps(factor_names(env)).items():
                self._events.picture(step, tag, heat_map(*labelled))
            if table := policy_table(agent, env):
                self._events.picture(step, "maps/policy", policy_picture(table, self._factors))
                if final:
                    table.save(self.folder.path)

    def save(self, agent: Agent, trainer: dict[str, Any], status: dict[str, Any]) -> None:
        self._events.flush()
        write_checkpoint(self.folder.checkpoint, {"agent": snapshots.snapshot(agent), "trainer": trainer})
        self._stamp = self._stamps()
        self.folder.write_status(status, trainer["history"])
