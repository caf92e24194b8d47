"""Check that a job's checkpoint folder is shared, writable and large enough."""

import os
import resource
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_patches.checkpoint import collective, find, retention
from megatron_patches.errors import UserError

_SCRATCH = ".save-check-"


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """The name of a new folder in `root`, the same on all ranks. It is removed afterwards."""
    folder = root / collective.on_last_rank(lambda: _SCRATCH + os.urandom(6).hex())
    yield folder
    collective.gather(None)
    collective.on_last_rank(lambda: _remove_scratch(root))


def require_shared(root: Path) -> None:
    """Refuse a folder unless every rank can write to it, and reads what the others wrote there."""
    rank, ranks = collective.place()

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / str(rank)).open("w") as file:
            file.write(folder.name)
            file.flush()
            os.fsync(file.fileno())

    def read() -> None:
        for other in range(ranks) if rank == ranks - 1 else [ranks - 1]:
            if not (folder / str(other)).exists() or (folder / str(other)).read_text() != folder.name:
                raise OSError(f"it does not see the file that rank {other} wrote there")

    with scratch_folder(root) as folder:
        if failed := _failures(write) or _failures(read):
            shutil.rmtree(folder, ignore_errors=True)  # a rank may have had a folder of its own
    if failed:
        more = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise UserError(
            f"Checkpoints cannot be written to {root} by {failed[0]}{more}. Choose a folder (run.dir, or a "
            "script's --save) that every node mounts at the same path and may write to."
        )


def require_room(
    root: Path,
    size: int,
    steps: range,
    interval: int | None,
    retain_interval: int | None,
    say: Callable[[str], None],
) -> None:
    """Refuse a disk that cannot hold the checkpoints of `steps`. `size` is a lower bound on one.

    A resumed run stops only if its next save cannot fit, as others may free the rest in time.
    """
    disk, start = shutil.disk_usage(root), steps.start
    if not disk.total or not steps:  # some network file systems report no size
        return
    count, existing = (
        retention.most_on_disk(start, steps.stop, interval, retain_interval),
        find.newest_first(root),
    )
    temporary = [path for path in existing if retention.is_temporary(path, retain_interval)]
    freed = sum(file.stat().st_size for path in temporary for file in path.iterdir())
    if size > disk.free:
        raise UserError(
            f"Checkpoints cannot be written to {root}: one takes at least {_gib(size)}, and "
            f"{_gib(disk.free)} is free. Free some space, or choose a folder on another disk."
        )
    if count <= (room := (disk.free + freed) // size):
        return
    problem = (
        f"The run keeps {count:,} further checkpoints of at least {_gib(size)}, and {root} has "
        f"{_gib(disk.free)} free. Free some space, or set {_fewer(steps, interval, room)}"
    )
    if not existing:
        raise UserError(problem)
    say(problem)


def require_free_space(folder: Path, size: int, what: str) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and size > disk.free:
        raise UserError(f"{what} needs {in_units(size)}, and its disk has {in_units(disk.free)} free.")


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 10**9 else f"{size / 1e6:,.1f} MB"


def require_file_size(size: int) -> None:
    """Refuse a limit on the size of files (`ulimit -f`) that is below `size`."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and limit < size:
        raise UserError(
            f"Checkpoints cannot be written: a file takes {_gib(size)}, and `ulimit -f` allows {_gib(limit)}."
        )


def _fewer(steps: range, interval: int | None, room: int) -> str:
    """The smallest `save_retain_interval` of 2, 4, 8... saves that fits; or else one save at the end."""
    retained = interval or steps.stop
    while interval and retained <= steps.stop:
        retained *= 2
        if retention.most_on_disk(steps.start, steps.stop, interval, retained) <= room:
            return f"megatron.save_retain_interval={retained}"
    return f"megatron.save_interval={steps.stop} megatron.save_retain_interval=null"


def _failures(attempt: Callable[[], None]) -> list[str]:
    own = None
    try:
        attempt()
    except OSError as error:
        own = f"rank {collective.place()[0]} on {socket.gethostname()}: {error.strerror or error}"
    return list(filter(None, collective.gather(own)))


def _remove_scratch(root: Path) -> None:
    for folder in root.glob(f"{_SCRATCH}*"):  # also that of a killed job
        shutil.rmtree(folder, ignore_errors=True)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.2f} MiB"
