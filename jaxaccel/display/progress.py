"""A progress bar on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Outside a terminal only the finished bar is written.

    With `show=None`, the bar is shown only if standard error is a terminal.
    """
    console = Console(stderr=True)
    show = console.is_terminal if show is None else show
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not show) as progress:
        if show:
            progress.console.show_cursor()  # or a signal would end the process with the cursor hidden
        task = progress.add_task(label, total=total)
        yield lambda amount: progress.advance(task, amount)
