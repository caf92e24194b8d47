"""Write a folder all at once or not at all."""

import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from megatron_patches.errors import UserError
from megatron_patches.locks import lock


def require_free(out: Path) -> None:
    """Refuse a path that a finished folder cannot be renamed to. Nothing is overwritten."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Remove it or choose another --out.")
    if (out := out.resolve()).is_mount() or out == Path.cwd():
        raise UserError(f"{out} cannot be replaced by the finished folder. Name a new folder inside it.")


@contextmanager
def work_folder(out: Path, shared: bool = False) -> Iterator[Path]:
    """A hidden folder beside `out`, locked for this process or for all that ask to share it. It stays."""
    out = out.resolve()
    work = out.with_name(f".{out.name}.partial")
    with lock(work, f"Another process is writing {out}", shared), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield work


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """A hidden folder that becomes `out` on success and is removed otherwise."""
    require_free(out)
    with work_folder(out) as work:
        try:
            draft = work / "draft"
            shutil.rmtree(draft, ignore_errors=True)  # what a killed process left
            draft.mkdir()
            yield draft
            draft.rename(out.resolve())
        finally:
            shutil.rmtree(work, ignore_errors=True)
