"""Keep two jobs from writing one folder."""

import fcntl
import os
import socket
from pathlib import Path
from typing import IO

from megatron_patches.errors import UserError


def lock(folder: Path, busy: str | None = None, shared: bool = False) -> IO[str]:
    """Lock `folder` until the returned file is closed. If it is taken, wait, or with `busy` refuse so.

    A POSIX lock dies with its process, is not inherited by data loader workers, and works on NFS.
    """
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / "lock").open("a+")
    try:
        fcntl.lockf(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (fcntl.LOCK_NB if busy else 0))
    except OSError as error:
        with file:
            file.seek(0)
            holder = file.read(200)
        if isinstance(error, BlockingIOError | PermissionError):
            raise UserError(f"{busy} ({holder})." if holder else f"{busy}.") from None
        raise UserError(
            f"{folder} cannot be locked against a second job ({error.strerror}). "
            "Choose a file system with POSIX locks; Lustre needs the mount option flock."
        ) from None
    file.truncate(0)
    if not shared:
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
    return file
