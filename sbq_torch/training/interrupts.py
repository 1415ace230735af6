"""Ctrl-C at a clean step boundary."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from sbq_torch._numba.internals import is_compiling

_interrupt = SimpleNamespace(pending=False)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, delivered between two steps, where everything can be saved."""


@contextlib.contextmanager
def deferring_interrupts(progress: Any) -> Iterator[None]:
    """Turn Ctrl-C into an early end of the slice, to be raised by `honour_interrupt`.

    A second Ctrl-C, or one during the seconds that compiling takes, is raised at once.
    """

    def defer(*_: Any) -> None:
        impatient, _interrupt.pending, progress.until = _interrupt.pending, True, 0
        if impatient or is_compiling():
            raise KeyboardInterrupt

    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, defer)
    try:
        yield
        honour_interrupt()
    finally:
        _interrupt.pending = False
        signal.signal(signal.SIGINT, signal.default_int_handler)


def honour_interrupt() -> None:
    if _interrupt.pending:
        raise Interrupted
