"""Running tasks in this process, in local worker processes, or on a Dask cluster."""

import concurrent.futures
import contextlib
import functools
import os
import secrets
import signal
import threading
import time
from collections.abc import Generator, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle
import filelock

from sbq_torch.errors import InputError, whole

from .tasks import Outcome, Surroundings, Task, attempt, attempt_remotely

_GRACE_SECONDS = 1.0  # to save after a stop; checkpoints are atomic, so missing it loses only time
_CONNECT_SECONDS = 10
Ends = Generator[tuple[int, Outcome], None, None]


@contextlib.contextmanager
def run_tasks(tasks: list[Task], jobs: int = 1, scheduler: str | None = None, shared: Path = Path()) -> Iterator[Ends]:
    """Give each task's position and outcome as it ends. A failure ends only its own task; leaving stops them all.

    `shared` is a folder that a cluster's workers can reach.
    """
    jobs = min(whole("jobs", jobs, 1), len(tasks))
    if scheduler:
        with _connect(scheduler) as client, _lifeline(shared) as lifeline:
            yield _on_cluster(tasks, client, lifeline)
    elif jobs > 1:
        with contextlib.closing(_in_workers(tasks, jobs)) as ends:
            yield ends
    else:
        yield ((position, attempt(task, lambda *_: None)) for position, task in enumerate(tasks))


def _serve(orders: Any, lifeline: Any, surroundings: Surroundings) -> None:
    """The lifeline closes on Ctrl-C and also when the study's process dies, so no worker is ever left behind."""
    stopping = threading.Event()

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        stopping.set()
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            orders.send(attempt_remotely(surroundings, orders.recv_bytes(), stopping.is_set))


class _Worker:
    """A process that does one task at a time, so that a crash takes down one task and not all."""

    def __init__(self, context: Any, lifeline: Any, surroundings: Surroundings) -> None:
        self.orders, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, lifeline, surroundings), env={"OMP_NUM_THREADS": "1"}
        )
        self.process.start()
        theirs.close()
        self.position: int | None = None
        self.code: tuple[str, ...] = ()

    def stop(self) -> None:
        self.process.terminate()
        self.process.join()
        self.orders.close()


def _in_workers(tasks: list[Task], jobs: int) -> Ends:
    from joblib.externals.loky.backend import get_context  # its processes do not run the user's script again

    lifeline, held = get_context().Pipe(duplex=False)
    new_worker = functools.partial(_Worker, get_context(), lifeline, Surroundings(tasks))
    waiting = list(range(len(tasks)))
    workers: list[_Worker] = []

    def feed(worker: _Worker) -> None:
        """Prefer code that this worker has compiled, and then code that no other has."""
        codes = [other.code for other in workers]
        worker.position = min(waiting, key=lambda at: (tasks[at].code != worker.code, tasks[at].code in codes))
        waiting.remove(worker.position)
        worker.code = tasks[worker.position].code
        with contextlib.suppress(OSError):  # if it has died, waiting for its answer will show that
            worker.orders.send_bytes(cloudpickle.dumps(tasks[worker.position]))

    def busy() -> dict[Any, _Worker]:
        return {worker.orders: worker for worker in workers if worker.position is not None}

    try:
        workers += [new_worker() for _ in range(jobs)]
        for worker in workers:
            feed(worker)
        while running := busy():
            worker = running[wait(list(running))[0]]
            position, worker.position = worker.position or 0, None
            try:
                outcome = worker.orders.recv()
            except (EOFError, OSError):
                worker.stop()
                outcome = Outcome(error=f"its worker failed (exit status {worker.process.exitcode})")
                workers.remove(worker)
                workers += [worker := new_worker()] if waiting else []
            if waiting:
                feed(worker)
            yield position, outcome
    finally:
        held.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        for orders in busy():
            wait([orders], max(deadline - time.monotonic(), 0))
        for worker in workers:
            worker.stop()


@contextlib.contextmanager
def _lifeline(folder: Path) -> Iterator[Path]:
    """Hold a lock for as long as the study lasts. Dask cancels a task when its client stops, but lets it run on."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.absolute() / f".study-{secrets.token_hex(8)}"
    try:
        with filelock.FileLock(path):
            yield path
    finally:
        path.unlink(missing_ok=True)


def _has_ended(lifeline: Path) -> bool:
    if not lifeline.exists():
        return True
    try:
        with filelock.FileLock(lifeline, timeout=0):
            return True
    except filelock.Timeout:
        return False


def _connect(scheduler: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError('--scheduler needs Dask; install it with pip install ".[cluster]"') from None
    try:
        return distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler} ({error}); check the address") from None


def _on_cluster(tasks: list[Task], client: Any, lifeline: Path) -> Ends:
    import distributed

    work = functools.partial(attempt_remotely, Surroundings(tasks), stopped=functools.partial(_has_ended, lifeline))
    futures = {client.submit(work, cloudpickle.dumps(task), pure=False): at for at, task in enumerate(tasks)}
    for future in distributed.as_completed(futures, loop=client.loop):
        try:
            outcome = future.result()
        except (Exception, concurrent.futures.CancelledError) as error:
            outcome = Outcome(error=f"the cluster failed ({type(error).__name__}: {error})")
        yield futures[future], outcome
