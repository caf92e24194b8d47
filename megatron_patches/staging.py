"""Write a folder all at once or not at all."""

import fcntl
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_patches.errors import UserError


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """A hidden folder that becomes `out` on success and is removed otherwise. Nothing is overwritten."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Remove it or choose another --out.")
    out = out.resolve()
    if out.is_mount() or out == Path.cwd():
        raise UserError(f"{out} cannot be replaced by the finished folder. Name a new folder inside it.")
    stage = out.with_name(f".{out.name}.partial")
    stage.mkdir(parents=True, exist_ok=True)
    with (stage / "lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another process is writing {out}.") from None
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            draft = stage / "draft"
            shutil.rmtree(draft, ignore_errors=True)  # what a killed process left
            draft.mkdir()
            yield draft
            draft.rename(out)
        finally:
            signal.signal(signal.SIGTERM, previous)
            shutil.rmtree(stage, ignore_errors=True)
