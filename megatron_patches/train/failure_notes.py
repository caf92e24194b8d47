"""Tell scripts/slurm/train.sbatch why a job has failed. torchrun gives every failure the same status.

The script makes a folder for each start of a job, with a file `may-requeue`. A failure that would come again
removes that file, which works on a full disk too, and no other rank's failure can bring it back.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

#: "permanent" would come again. "node" is the fault of one machine, and "network" of no known one.
Kind = Literal["permanent", "node", "network"]


def notes_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get("IDBAL_NOTES_DIR")) else None


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def leave_note(kind: Kind, rank: int, node: str, cause: str) -> None:
    """Write KIND.RANK, with the node's name and then the cause. The first note about a rank stands."""
    if (folder := notes_folder()) is None:
        return
    with contextlib.suppress(OSError):
        if kind == "permanent":
            (folder / "may-requeue").unlink(missing_ok=True)
        with (folder / f"{kind}.{rank}").open("x", errors="backslashreplace") as note:
            note.write(f"{node}\n{cause}\n")


@contextlib.contextmanager
def noting_errors() -> Iterator[None]:
    """For all that a command does before it trains, such as reading its config."""
    try:
        yield
    except BaseException as error:
        if notes_folder() and not (isinstance(error, SystemExit) and not error.code):
            from megatron_patches.train.error_messages import kind_of

            leave_note(kind_of(error), int(os.environ.get("RANK", "0")), node_name(), str(error))
        raise
