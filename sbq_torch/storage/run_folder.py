"""The files of one run: config.json, eval.csv, status.json, a checkpoint and a lock. Reading needs no torch."""

import contextlib
import csv
import functools
import importlib.metadata
import json
import math
import os
import platform
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from sbq_torch.errors import InputError

from .files import csv_text, write_text
from .migrations import FORMAT, checked_format, upgrade_config

CHECKPOINT = "checkpoint.pt"
Columns = dict[str, list[float]]
_PACKAGES = ("sbq-torch", "torch", "numba", "numpy", "gymnasium", "minigrid", "stable-baselines3")
_NUMBER = int | float
_SHAPES: dict[str, dict[str, Any]] = {
    "config.json": {
        "env": {"name": str, "settings": dict},
        "agent": {"class": str, "settings": dict},
        "seed": int,
        "evaluation": {"every": int, "growth": _NUMBER, "episodes": int, "max_steps": int},
    },
    "status.json": {"steps": int, "cpu_seconds": _NUMBER, "finished": bool},
}
_SINCE_FORMAT_2: dict[str, dict[str, Any]] = {
    "config.json": {"evaluation": {"exact": bool}, "masks": bool, "origin": {"open": list}},
    "status.json": {"totals": dict},
}
_REWRITE = "run the same training command again to rewrite it"


class RunInUseError(InputError):
    """Another process is writing this run."""


@functools.cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _PACKAGES}


def _flaw(contents: Any, shape: Mapping[str, Any]) -> str | None:
    """The first key that is missing or holds the wrong kind of value."""
    for key, kind in shape.items():
        value = contents.get(key)
        if not isinstance(value, dict if isinstance(kind, dict) else kind) or value != value:
            return key
        if isinstance(kind, dict) and (inner := _flaw(value, kind)):
            return f"{key}.{inner}"
    return None


def _total(column: list[float]) -> float:
    """A checksum that notices a changed or moved value, but not a spreadsheet's rounding."""
    return float(np.arange(1, len(column) + 1) @ np.abs(column) + np.sum(column) / 2)


@contextlib.contextmanager
def reading_checkpoint(path: Path) -> Iterator[None]:
    """Verify a checkpoint's checksums, which `torch.load` does not, and name it if it cannot be read."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        yield
    except PermissionError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or is not an sbq_torch checkpoint ({type(error).__name__}); "
            "restore it, or delete it to train afresh"
        ) from error


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint = path, path / CHECKPOINT

    def _read_json(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        if not path.is_file():
            return None
        advice = _REWRITE if name == "status.json" else "restore it or use another folder"
        try:
            contents = json.loads(path.read_bytes())
            version = contents["format"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InputError(f"{path} is damaged, or is not from sbq_torch; {advice}") from None
        newer = _SINCE_FORMAT_2[name] if checked_format(path, version) >= 2 else {}
        if flaw := _flaw(contents, _SHAPES[name]) or _flaw(contents, newer):
            raise InputError(f"{path} is damaged: it has no valid {flaw}; {advice}")
        return contents

    def _write_json(self, name: str, contents: dict[str, Any]) -> None:
        write_text(self.path / name, json.dumps({"format": FORMAT} | contents, indent=1) + "\n")

    def config(self) -> dict[str, Any] | None:
        """In the present format."""
        if config := self._read_json("config.json"):
            upgrade_config(config)
        return config

    def status(self) -> dict[str, Any]:
        """The steps, CPU seconds and `finished` flag of the last checkpoint, readable without loading it."""
        return self._read_json("status.json") or {"steps": 0, "cpu_seconds": 0.0, "finished": False}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The operating system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        path = self.path / ".lock"
        if path.is_symlink() or (path.exists() and path.stat().st_nlink > 1):
            path.unlink()  # taking a lock may empty its file
        lock = filelock.FileLock(path, timeout=0)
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

    def write_status(self, status: dict[str, Any], rows: list[dict[str, float]]) -> None:
        totals = {name: _total([row[name] for row in rows]) for name in (rows[0] if rows else ())}
        self._write_json("status.json", status | {"totals": totals})

    def write_rows(self, rows: list[dict[str, float]]) -> None:
        write_text(self.path / "eval.csv", csv_text(rows))

    def append_row(self, row: dict[str, float]) -> None:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)

        with open(self.path / "eval.csv", "a", newline="", opener=opener) as file:
            file.write(csv_text([row], header=False))

    def columns(self, finished: bool = False) -> Columns:
        """eval.csv by column. Unless the run has finished, a last row that is still being written is left out."""
        path = self.path / "eval.csv"
        if not path.is_file():
            return {}
        try:
            text = path.read_text(encoding="utf-8-sig")
            lines = (text if finished else text[: text.rfind("\n") + 1]).splitlines()
            header, *rows = filter(any, csv.reader(lines))
            cells = zip(*rows, strict=True)
            columns = {name.strip(): list(map(float, column)) for name, column in zip(header, cells, strict=True)}
            if not np.isfinite([columns["step"], columns["mean_return"]]).all():
                raise ValueError
        except (ValueError, KeyError, csv.Error):
            raise InputError(f"{path} is damaged; {_REWRITE}") from None
        return columns

    def results(self) -> tuple[dict[str, Any], Columns]:
        """The status and the curve of a finished run, or an error that says why they cannot be used."""
        status = self.status()
        columns, path = self.columns(status["finished"]), self.path / "eval.csv"
        if not status["finished"]:
            missing = "" if (self.path / "status.json").exists() else ", with no status.json"
            raise InputError(f"unfinished, at step {int(columns.get('step', [0])[-1]):,}{missing}")
        steps = columns.get("step")
        if not steps:
            raise InputError(f"{path} is missing; {_REWRITE}")
        if steps[0] != 0 or (np.diff(steps) <= 0).any():
            raise InputError(f"{path} does not run in order from step 0; {_REWRITE}")
        if steps[-1] != status["steps"]:
            raise InputError(
                f"{path} ends at step {steps[-1]:,.0f}, but status.json says {status['steps']:,}; {_REWRITE}"
            )
        for name, total in status.get("totals", {}).items():
            found = _total(columns.get(name, [math.nan]))
            if not (isinstance(total, _NUMBER) and np.isclose(found, total, 1e-7, 1e-9, equal_nan=True)):
                raise InputError(f"{path} differs in {name} from what status.json says was written; {_REWRITE}")
        if self.checkpoint.exists():
            with reading_checkpoint(self.checkpoint):
                pass
        return status, columns
