"""A piece of a study's work, and what another process needs in order to do it as this one would."""

import contextlib
import importlib
import os
import pkgutil
import secrets
import site
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import torch

from sbq_torch.errors import DivergenceError, InputError, NoStructureWarning
from sbq_torch.training.interrupts import Interrupted

_entered: list[str] = []  # the study that this process last worked for


class Task(NamedTuple):
    """`work(checkpoint)` must call `checkpoint()` often; it raises Interrupted when the study has stopped."""

    work: Callable[[Callable[..., None]], Any]
    code: tuple[str, ...]  # the names of its environment and agent; tasks that share them share compiled code


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


def attempt(task: Task, checkpoint: Callable[..., None]) -> Outcome:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the fastest for small networks, and sums then round alike whatever the number of jobs
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NoStructureWarning)  # planning has said it
            warnings.filterwarnings("ignore", ".*Overriding environment")  # a module registers what was sent
            return Outcome(task.work(checkpoint))
    except (InputError, DivergenceError, OSError) as error:
        return Outcome(error=str(error))
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(error=f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})")
    finally:
        torch.set_num_threads(threads)


class Surroundings:
    """Where a study's modules are, which environments it has registered, and what its script has defined."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._study, self._paths = secrets.token_hex(), [str(Path.cwd()), *map(os.path.abspath, sys.path)]
        names = [
            *(name for task in tasks for name in task.code),
            *(spec.entry_point for spec in gymnasium.registry.values()),
        ]
        in_script = {name.partition(":")[2].split(".")[0] for name in names if str(name).startswith("__main__:")}  # type: ignore[union-attr]
        self._script = cloudpickle.dumps({name: pkgutil.resolve_name(f"__main__:{name}") for name in in_script})
        self._specs = []
        for spec in gymnasium.registry.values():
            with contextlib.suppress(Exception):  # if the study needs this one, its run will say so
                self._specs.append(cloudpickle.dumps(spec))

    def enter(self) -> None:
        """A cluster's worker outlives a study, so the user's modules that it has imported may be out of date."""
        if _entered == [self._study]:
            return
        if _entered:
            _forget_users_modules()
        _entered[:] = [self._study]
        sys.path[:] = dict.fromkeys([self._paths[0], *sys.path, *self._paths])
        importlib.invalidate_caches()
        vars(sys.modules["__main__"]).update(cloudpickle.loads(self._script))
        for pickled in self._specs:
            with contextlib.suppress(Exception):
                spec = cloudpickle.loads(pickled)
                gymnasium.registry[spec.id] = spec


def _forget_users_modules() -> None:
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__") or ""
        is_ours = name.partition(".")[0] in ("__main__", "__mp_main__", "sbq_torch", "sbq_envs")
        if Path(path).is_absolute() and path.endswith(".py") and not path.startswith(libraries) and not is_ours:
            del sys.modules[name]


def attempt_remotely(surroundings: Surroundings, pickled: bytes, stopped: Callable[[], bool]) -> Outcome:
    """The task travels as bytes, since reading it may import the user's modules."""

    def work(checkpoint: Callable[..., None]) -> Any:
        surroundings.enter()
        return cloudpickle.loads(pickled).work(checkpoint)

    def checkpoint(*_: Any) -> None:
        if stopped():
            raise Interrupted

    try:
        return attempt(Task(work, ()), checkpoint)
    except Interrupted:
        return Outcome(error="stopped")
