"""The files of one run: config.json, eval.csv, status.json, a checkpoint and a lock. Reading needs no torch."""

import contextlib
import csv
import functools
import importlib.metadata
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from .errors import InputError
from .files import csv_text, write_text
from .settings import first_difference

FORMAT = 1
CHECKPOINT = "checkpoint.pt"
_PACKAGES = ("sbq-torch", "torch", "numba", "numpy", "gymnasium", "minigrid", "stable-baselines3")


class RunInUseError(InputError):
    """Another process is writing this run."""


@functools.cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _PACKAGES}


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    """What decides the results. A run may be resumed with other steps or versions."""
    return {key: config.get(key) for key in ("env", "agent", "seed", "evaluation")}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, path / CHECKPOINT

    def _read_json(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        if not path.is_file():
            return None
        try:
            contents = json.loads(path.read_bytes())
            version = contents["format"]
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{path} is damaged, or is not from sbq_torch; restore it or use another folder") from None
        if version != FORMAT:
            raise InputError(f"{path} has format {version!r}, but this release reads {FORMAT}; upgrade sbq_torch")
        return contents

    def _write_json(self, name: str, contents: dict[str, Any]) -> None:
        write_text(self.path / name, json.dumps({"format": FORMAT} | contents, indent=1) + "\n")

    def config(self) -> dict[str, Any] | None:
        return self._read_json("config.json")

    def status(self) -> dict[str, Any]:
        """The steps, CPU seconds and `finished` flag of the last checkpoint, readable without loading it."""
        return self._read_json("status.json") or {"steps": 0, "cpu_seconds": 0.0, "finished": False}

    def check(self, config: dict[str, Any]) -> None:
        """Refuse a folder that holds another run."""
        if any(path.exists() and not path.is_dir() for path in (self.path, *self.path.parents)):
            raise InputError(f"{self.path} cannot be a folder, since a file is in the way; choose another")
        stored = self.config()
        if stored is None:
            if self.checkpoint.exists() or (self.path / "eval.csv").exists():
                raise InputError(f"{self.path} holds results but no config.json; choose another folder")
        elif difference := first_difference(_essentials(config), _essentials(stored)):
            raise InputError(f"{self.path} holds a run with other settings ({difference}); choose another folder")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The operating system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RunInUseError(
                f"another process is writing {self.path}; wait for it or choose another folder"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def write_config(self, config: dict[str, Any]) -> None:
        self._write_json("config.json", config | {"versions": versions()})

    def write_status(self, steps: int, cpu_seconds: float, finished: bool) -> None:
        self._write_json("status.json", {"steps": steps, "cpu_seconds": cpu_seconds, "finished": finished})

    def write_rows(self, rows: list[dict[str, float]]) -> None:
        write_text(self.path / "eval.csv", csv_text(rows))

    def append_row(self, row: dict[str, float]) -> None:
        with (self.path / "eval.csv").open("a", newline="") as file:
            file.write(csv_text([row], header=False))

    def columns(self) -> dict[str, list[float]]:
        """eval.csv by column. A last row that is still being written is left out."""
        path = self.path / "eval.csv"
        if not path.is_file():
            return {}
        try:
            header, *rows = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
            if rows and not self.status()["finished"]:
                rows = rows[: path.read_bytes().count(b"\n") - 1]
            cells = zip(*filter(any, rows), strict=True)
            columns = {name: list(map(float, column)) for name, column in zip(header, cells, strict=True)}
            columns["step"], columns["mean_return"]
        except (ValueError, KeyError):
            raise InputError(f"{path} is damaged; run the same training command again to rewrite it") from None
        return columns
