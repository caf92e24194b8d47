"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PLAIN_LINE_SECONDS = 10


@contextmanager
def byte_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the bytes done and the total."""
    live, printed_at = sys.stderr.isatty(), -float(PLAIN_LINE_SECONDS)

    def print_line(done: int, total: int) -> None:
        print(f"{label}: {done / 1e6:,.1f} of {total / 1e6:,.1f} MB", file=sys.stderr)

    def report(done: int, total: int) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at >= (0.1 if live else PLAIN_LINE_SECONDS) or (done == total and live):
            printed_at = time.monotonic()
            show(done, total)

    with ExitStack() as stack:
        show = stack.enter_context(_bar(label)) if live else print_line
        yield report


@contextmanager
def _bar(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    # No refresh thread: the caller forks.
    with progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task(label)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
