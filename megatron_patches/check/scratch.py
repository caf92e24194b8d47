"""The folder that the check's jobs write to: beside the run's, and gone afterwards."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from megatron_patches.errors import UserError
from megatron_patches.locks import lock

PREFIX, _LOGS = ".idbal-check-", "check-logs-"
#: A network file system may show a new folder this late.
VISIBLE_SECONDS = 65


def nearest_folder(path: Path) -> Path:
    """`path` itself, or else the folder in which it would be made."""
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())


def beside(run: Path) -> Path:
    """The nearest folder around `run`, which must be on the file system that the run will write to."""
    around = nearest_folder(run.resolve().parent)
    if around.stat().st_dev != nearest_folder(run).stat().st_dev:
        raise UserError(
            f"{run} is a file system of its own, and the check writes nothing into a run's folder. "
            "Name a folder that all nodes see with --scratch."
        )
    return around


class Scratch:
    """A new hidden folder in `place`, or else beside `run`. It is locked while this process lives."""

    def __init__(self, run: Path, place: Path | None) -> None:
        if place and (not place.is_dir() or place.resolve().is_relative_to(run.resolve())):
            raise UserError(f"--scratch must be a folder that exists, outside the run's; got {place}.")
        place = place.resolve() if place else beside(run)
        _remove_abandoned(place)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=place))
        try:
            self._lock: IO[str] = lock(self.path)
        except UserError:
            remove(self.path)
            raise

    def unlock(self) -> None:
        """NFS keeps a folder that holds an open file."""
        self._lock.close()


def try_writing(scratch: Path, rank: int, tell: Callable[[str], None]) -> None:
    tell("writing a file")
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not (scratch / "lock").exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"rank 0 has made {scratch}, and this node does not see it. Use a shared run.dir."
            )
        time.sleep(0.5)
    with (scratch / f"rank{rank}").open("wb") as file:
        file.write(os.urandom(4096))
        file.flush()
        os.fsync(file.fileno())


def log_folder(scratch: Path | None, run: Path) -> Path:
    """Where logs outlive the check: beside the scratch folder, or before there is one, beside the run."""
    if scratch is None:
        return nearest_folder(run.resolve().parent) / f"{_LOGS}{os.urandom(4).hex()}"
    return scratch.with_name(scratch.name.replace(PREFIX, _LOGS))


def keep_log(folder: Path, scratch: Path | None, stage: str, rank: int, output: str) -> None:
    """Write a rank's output in a stage into `folder`, after Megatron's log if the stage has one."""
    megatrons = scratch and scratch / stage / "logs" / f"rank{rank}.log"
    with contextlib.suppress(OSError):  # the stage may have failed because nothing can be written
        folder.mkdir(parents=True, exist_ok=True)
        before = megatrons.read_bytes() if megatrons and megatrons.exists() else b""
        with (folder / f"{stage}-rank{rank}.log").open("ab") as log:
            log.write(before + output.encode())


def remove(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(place: Path) -> None:
    """Remove what checks that were killed have left. A folder whose lock is still empty is being made."""
    for folder in place.glob(f"{PREFIX}*"):
        with contextlib.suppress(UserError, OSError):
            if (folder / "lock").stat().st_size:
                lock(folder, busy="in use").close()
                remove(folder)
