"""Keep Megatron's output in a log file, and the console for progress and errors."""

import faulthandler
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path


class Output:
    """Sends all that this process prints to the log. `console` is the real stdout.

    Native code keeps the real stderr, so NCCL's and CUDA's fatal messages are still seen.
    """

    def __init__(self) -> None:
        sys.stdout.flush()
        self.console = os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace")
        self.errors = sys.stderr
        self.path: Path | None = None
        # A refused config leaves no run folder, so the log starts out nameless.
        self._early = tempfile.TemporaryFile()  # noqa: SIM115
        os.dup2(self._early.fileno(), 1)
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
        with path.open("ab") as log:
            self._early.seek(0)
            shutil.copyfileobj(self._early, log)
            log.flush()
            os.dup2(log.fileno(), 1)
        self.path = path

    def last_lines(self, count: int) -> str:
        with self.path.open("rb") if self.path else self._early as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-count:])
