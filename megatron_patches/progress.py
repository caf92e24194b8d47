"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

PLAIN_LINE_SECONDS = 10


@contextmanager
def byte_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the bytes done and the total."""
    columns = (label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    live, printed_at = sys.stderr.isatty(), -float(PLAIN_LINE_SECONDS)
    # No refresh thread: the caller forks.
    with progress.Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, disable=not live
    ) as bar:
        task = bar.add_task(label)

        def report(done: int, total: int) -> None:
            nonlocal printed_at
            if time.monotonic() - printed_at >= (0.1 if live else PLAIN_LINE_SECONDS) or (
                done == total and live
            ):
                printed_at = time.monotonic()
                bar.update(task, completed=done, total=total, refresh=True)
                if not live:
                    print(f"{label}: {done / 1e6:,.1f} of {total / 1e6:,.1f} MB", file=sys.stderr)

        yield report
