"""One rank's part of a stage, in a process of its own that may crash or hang."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from megatron_patches.errors import UserError
from megatron_patches.processes import die_with_parent

#: Takes a function through which it tells what it does next, as in "saving". Its result is pickled.
type Work[T] = Callable[[Callable[[str], None]], T]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DUMP_STACK = signal.SIGRTMIN + 1
_STACK_SECONDS = 3
#: How `idbal train` ends.
_ERROR = re.compile(r"^Error(?: on rank \d+)?: (.*?)(?=^Megatron's log|^Error|\Z)", re.MULTILINE | re.DOTALL)
_FRAME = re.compile(r'File "(?:.*-packages/)?(.*)", line (\d+) in (.*)')


class Ending(NamedTuple):
    """How a child failed, or where it was when it was stopped."""

    #: What it was doing, and how many things it had begun.
    doing: str
    progress: int
    #: Why it died; None if it was still running.
    cause: str | None = None
    #: Its innermost Python frame, if it was running and answered.
    frame: str | None = None
    timed_out: bool = False


class Child:
    """A fork of this process. It reports through files in memory, so reading from it never blocks.

    It can use CUDA only if this process never has. Importing Megatron counts, as does asking for a GPU.
    """

    def __init__(self, work: Work[Any], environment: dict[str, str]) -> None:
        self._log, self._notes, self._stack, self._result = (
            os.fdopen(os.memfd_create("idbal-check"), "ab+", buffering=0) for _ in range(4)
        )
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(work, environment)
        )
        self._process.start()
        self._noted, self._noted_at = 0, time.monotonic()

    def exit_code(self, wait: float) -> int | None:
        self._process.join(wait)
        return self._process.exitcode

    def silence(self) -> float:
        """The seconds since it began what it is doing."""
        if (noted := os.fstat(self._notes.fileno()).st_size) != self._noted:
            self._noted, self._noted_at = noted, time.monotonic()
        return time.monotonic() - self._noted_at

    def result(self) -> Any:
        with self._result, os.fdopen(os.dup(self._result.fileno()), "rb") as file:
            file.seek(0)
            return pickle.load(file)

    def has_succeeded(self) -> bool:
        return self._process.exitcode == 0 and os.fstat(self._result.fileno()).st_size > 0

    def log(self) -> str:
        return _text(self._log) + _text(self._stack)

    def ending(self, timed_out: bool) -> Ending:
        notes, code = ["starting", *_text(self._notes).splitlines()], self._process.exitcode
        if code is None:
            return Ending(notes[-1], len(notes), frame=self._frame(), timed_out=timed_out)
        log = _text(self._log).strip()
        if errors := _ERROR.findall(log):
            cause = errors[-1].strip()[:2000]
        elif code < 0:
            hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
            cause = f"killed by {signal.Signals(-code).name}{hint}"
        else:
            cause = f"ended with status {code}: {log.rpartition('\n')[2]}"
        return Ending(notes[-1], len(notes), cause)

    def kill(self) -> None:
        """End it, with its loader and compile workers."""
        self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid or 0, signal.SIGKILL)
        self._process.join(10)  # one that hangs in a driver does not even die

    def _frame(self) -> str | None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid or 0, _DUMP_STACK)
        deadline = time.monotonic() + _STACK_SECONDS
        while "in _run\n" not in _text(self._stack) and time.monotonic() < deadline:
            time.sleep(0.05)
        frame = _FRAME.search(_text(self._stack).strip().rpartition("\n\n")[2])  # the main thread is last
        return f"in {frame[3]} ({frame[1]}:{frame[2]})" if frame else None

    def _run(self, work: Work[Any], environment: dict[str, str]) -> None:
        os.setsid()  # Ctrl-C reaches only the parent, which cleans up
        die_with_parent()
        faulthandler.register(_DUMP_STACK, self._stack)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for stream in (1, 2):
            os.dup2(self._log.fileno(), stream)
        os.environ.update(environment)
        try:
            result = work(lambda doing: _write_line(self._notes, doing))
            with os.fdopen(self._result.fileno(), "ab", closefd=False) as file:
                pickle.dump(result, file)
        except BaseException as error:
            sys.stdout.flush()
            _write_line(self._log, "".join(traceback.format_exception(error)))
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            _write_line(self._log, f"Error: {cause}")
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)  # Python's clean-up could wait for other ranks


def _write_line(file: IO[bytes], line: str) -> None:
    file.write(f"{line}\n".encode(errors="backslashreplace"))


def _text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
