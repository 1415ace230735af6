"""Doing the runs of a study."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from sbq_torch.errors import InputError
from sbq_torch.storage.run_folder import RunFolder

from .progress import progress_bar
from .results import read_run
from .run import Run
from .tasks import Task
from .workers import run_tasks


def run_study(
    runs: Sequence[Run], jobs: int = 1, scheduler: str | None = None, *, progress: bool = True
) -> dict[str, str]:
    """Resume what is unfinished and skip the rest. Return the error of each run that failed, by the run's name.

    Results do not depend on `jobs`, on the order of the runs, or on using a Dask `scheduler`.
    """
    todo = [run for run in runs if not _is_finished(run)]
    pending, total = set(range(len(todo))), sum(run.steps for run in runs)
    failures: dict[str, str] = {}

    def poll() -> tuple[float, str]:
        left = sum(max(todo[position].steps - _steps_done(todo[position]), 0) for position in list(pending))
        return total - left, f"{len(runs) - len(pending)}/{len(runs)} runs"

    tasks = [Task(functools.partial(_train, run), (run.env, str(run.agent))) for run in todo]
    shared = _folder(runs[0]).path.parent if runs else Path()
    with run_tasks(tasks, jobs, scheduler, shared) as outcomes, progress_bar(total, poll, progress):
        for position, outcome in outcomes:
            pending.remove(position)
            if outcome.error:
                failures[str(todo[position])] = outcome.error
                print(f"{todo[position]} failed: {outcome.error}", file=sys.stderr)
    return failures


def _train(run: Run, checkpoint: Callable[..., None]) -> None:
    with run.training(callbacks=[checkpoint]) as trainer:
        trainer.train(max(run.steps - trainer.steps, 0))


def _folder(run: Run) -> RunFolder:
    return RunFolder(Path(run.folder or ""))


def _steps_done(run: Run) -> int:
    try:
        return int(_folder(run).columns().get("step", [0])[-1])
    except (InputError, OSError):
        return 0


def _is_finished(run: Run) -> bool:
    try:
        return run.steps <= read_run(_folder(run).path).status["steps"] and _folder(run).checkpoint.exists()
    except InputError:
        return False
