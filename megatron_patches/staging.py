"""Write a folder all at once or not at all."""

import os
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
    draft = out.with_name(f".{out.name}.partial-{os.getpid()}")
    draft.mkdir(parents=True)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield draft
        draft.rename(out)
    finally:
        signal.signal(signal.SIGTERM, previous)
        shutil.rmtree(draft, ignore_errors=True)
