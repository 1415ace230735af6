"""Running tasks in this process, in local worker processes, or on a Dask cluster."""

import concurrent.futures
import contextlib
import math
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import DivergenceError, InputError, NoStructureWarning, whole
from ..training.interrupts import Interrupted

_GRACE_SECONDS = 1.0  # to save after a stop; checkpoints are atomic, so missing it loses only time
_CONNECT_SECONDS = 10
_stopping = threading.Event()


class Task(NamedTuple):
    """`work(checkpoint)` must call `checkpoint()` often; it raises Interrupted when the study has stopped."""

    work: Callable[[Callable[..., None]], Any]
    code: Hashable  # tasks that share this need the same compiled code


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


Ends = Generator[tuple[int, Outcome], None, None]


@contextlib.contextmanager
def run_tasks(tasks: list[Task], jobs: int = 1, scheduler: str | None = None) -> Iterator[Ends]:
    """Give each task's position and outcome as it ends. A failure ends only its own task; leaving stops them all."""
    jobs = min(whole("jobs", jobs, 1), len(tasks))
    if scheduler:
        with _connect(scheduler) as client:
            yield _on_cluster(tasks, client)
    elif jobs > 1:
        with contextlib.closing(_in_workers(tasks, jobs)) as ends:
            yield ends
    else:
        yield ((position, _attempt(task, lambda *_: None)) for position, task in enumerate(tasks))


def _attempt(task: Task, checkpoint: Callable[..., None]) -> Outcome:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the fastest for small networks, and sums then round alike whatever the number of jobs
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NoStructureWarning)  # planning has said it
            return Outcome(task.work(checkpoint))
    except (InputError, DivergenceError, OSError) as error:
        return Outcome(error=str(error))
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome(error=f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})")
    finally:
        torch.set_num_threads(threads)


def _attempt_remotely(task: Task, folder: str, stopped: Callable[[], bool]) -> Outcome:
    def checkpoint(*_: Any) -> None:
        if stopped():
            raise Interrupted

    if folder not in sys.path:
        sys.path.insert(0, folder)  # where the user's modules are
    try:
        return _attempt(task, checkpoint)
    except Interrupted:
        return Outcome(error="stopped")


def _start_worker(lifeline: Any) -> None:
    """The lifeline closes on Ctrl-C and also when the study's process dies, so no worker is ever left behind."""

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        _stopping.set()
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    from joblib.externals.loky import process_executor

    # loky would take compiled code for a memory leak, and restart the worker to compile it all again.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _worker_stopped() -> bool:
    return _stopping.is_set()


def _in_workers(tasks: list[Task], jobs: int) -> Ends:
    from joblib.externals import loky

    lifeline, held = loky.backend.get_context().Pipe(duplex=False)

    def new_worker() -> Any:
        # A pool each, so that a crash takes down one task and not all.
        return loky.ProcessPoolExecutor(
            1, initializer=_start_worker, initargs=(lifeline,), env={"OMP_NUM_THREADS": "1"}
        )

    waiting, workers = list(range(len(tasks))), [new_worker() for _ in range(jobs)]
    codes: list[Hashable] = [None] * jobs
    running: dict[concurrent.futures.Future, tuple[int, int]] = {}

    def feed(slot: int) -> None:
        """Prefer code that this worker has compiled, and then code that no other has."""
        position = min(waiting, key=lambda at: (tasks[at].code != codes[slot], tasks[at].code in codes))
        waiting.remove(position)
        codes[slot] = tasks[position].code
        running[workers[slot].submit(_attempt_remotely, tasks[position], str(Path.cwd()), _worker_stopped)] = (
            slot,
            position,
        )

    try:
        for slot in range(jobs):
            feed(slot)
        while running:
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                slot, position = running.pop(future)
                if error := future.exception():
                    workers[slot].shutdown(wait=False, kill_workers=True)
                    workers[slot] = new_worker()
                if waiting:
                    feed(slot)
                yield (
                    position,
                    Outcome(error=f"its worker failed ({type(error).__name__})") if error else future.result(),
                )
    finally:
        held.close()
        concurrent.futures.wait(running, _GRACE_SECONDS)
        for worker in workers:
            worker.shutdown(kill_workers=True)


def _cancelled_on_cluster() -> bool:
    """Dask cancels a task when its client stops or dies, but lets it run on."""
    import distributed.worker

    task = distributed.get_worker().state.tasks.get(distributed.worker.thread_state.key)
    return task is None or task.state == "cancelled"


def _connect(scheduler: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError('--scheduler needs Dask; install it with pip install ".[cluster]"') from None
    try:
        return distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler} ({error}); check the address") from None


def _on_cluster(tasks: list[Task], client: Any) -> Ends:
    import distributed

    arguments = (str(Path.cwd()), _cancelled_on_cluster)
    futures = {client.submit(_attempt_remotely, task, *arguments, pure=False): at for at, task in enumerate(tasks)}
    for future in distributed.as_completed(futures, loop=client.loop):
        try:
            outcome = future.result()
        except (Exception, concurrent.futures.CancelledError) as error:
            outcome = Outcome(error=f"the cluster failed ({type(error).__name__}: {error})")
        yield futures[future], outcome
