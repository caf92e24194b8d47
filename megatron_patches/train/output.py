"""Keep Megatron's output in a log file, and the console for progress and errors."""

import contextlib
import ctypes
import faulthandler
import fcntl
import logging
import os
import sys
import tempfile
from pathlib import Path

from megatron_patches.train.failure_notes import notes_folder

_UNBUFFERED = 2


class Output:
    """Sends all that this process prints to the log. `console` is the real stdout.

    Native code keeps the real stderr, so NCCL's and CUDA's fatal messages are still seen. A refused config
    leaves no run folder, so output first goes to `start_up_log`. The monitor prints that if the rank dies.
    """

    def __init__(self) -> None:
        sys.stdout.flush()
        self.console = os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace")
        self.errors = sys.stderr
        self.path: Path | None = None
        # Under Slurm it has a name: there it can be read during a hang, and outlives the node.
        self.start_up_log = tempfile.NamedTemporaryFile(  # noqa: SIM115
            "a+b", prefix=f"start-up.{os.environ.get('RANK', '0')}.", dir=notes_folder(), delete=False
        )
        if notes_folder() is None:
            Path(self.start_up_log.name).unlink()
        fcntl.fcntl(self.start_up_log, fcntl.F_SETFL, os.O_APPEND)  # so that it can be emptied while in use
        os.dup2(self.start_up_log.fileno(), 1)
        libc = ctypes.CDLL(None)  # NCCL prints through C's stdout, whose buffer an abort would lose
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, 0)
        sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
        handler = logging.StreamHandler(self.errors)
        handler.setLevel(logging.ERROR)
        logging.basicConfig(handlers=[logging.StreamHandler(), handler], level=logging.INFO, force=True)
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"
        faulthandler.enable(self.errors)

    def log_to(self, path: Path) -> None:
        if self.path is not None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        sys.stdout.flush()
        early = self.start_up_log.fileno()
        with path.open("ab") as log:
            copied = log.write(_read(early))
            log.flush()
            os.dup2(log.fileno(), 1)
            log.write(_read(early)[copied:])  # what other threads have printed meanwhile
        self.path = path
        self.take_start_up_log()

    def take_start_up_log(self) -> str:
        """What has been printed and is in no log. It is given only once."""
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            Path(self.start_up_log.name).unlink()
        return drain(self.start_up_log.fileno())

    def last_lines(self, count: int) -> str:
        with self.path.open("rb") if self.path else contextlib.nullcontext(self.start_up_log) as log:
            tail = _read(log.fileno(), 4096)
        return "\n".join(tail.decode(errors="replace").splitlines()[-count:])


def drain(file: int) -> str:
    """Empty an open file, and give its text."""
    text = _read(file).decode(errors="replace")
    os.ftruncate(file, 0)
    return text


def _read(file: int, most: int = sys.maxsize) -> bytes:
    """The end of an open file. Its position, which writers share, stays."""
    size = os.fstat(file).st_size
    return os.pread(file, min(size, most), max(0, size - most))
