"""One progress bar for a whole study. It reads the files that workers write, so it serves a cluster too."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich import progress
from rich.console import Console


class _Polled(progress.Progress):
    poll: Callable[[], tuple[float, str]] | None = None

    def get_renderables(self) -> Iterable[Any]:
        if self.poll:
            done, description = self.poll()
            self.update(self.task_ids[0], completed=done, description=description)
        return super().get_renderables()


@contextlib.contextmanager
def progress_bar(total: float, poll: Callable[[], tuple[float, str]], show: bool) -> Iterator[None]:
    """`poll()` gives the work done and a description."""
    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn())
    bar = _Polled(*columns, console=Console(stderr=True), refresh_per_second=4, disable=not show)
    bar.add_task("", total=total)
    bar.poll = poll
    with bar:
        yield
