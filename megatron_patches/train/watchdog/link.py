"""What the watchdog's parts say to each other, as lines of JSON, and how they measure time."""

import contextlib
import json
import socket
import time
from typing import Any, NamedTuple

#: Each part reports this often, in seconds.
BEAT = 1.0
_MAX_LINE = 1 << 16

Message = dict[str, Any]


class Report(NamedTuple):
    """What a rank is doing."""

    #: Grows with each step and each other event of Megatron's loop.
    events: int = 0
    doing: str = "starting"
    #: The seconds that the next event may take. None in work of unknown length, such as a save.
    allowed: float | None = None
    #: The collective timeout, in seconds.
    timeout: float = 3600
    #: The line of Python that it is at.
    place: str = ""
    #: For how many seconds it has been waiting for other ranks at that line.
    waited: float = 0


class Ending(NamedTuple):
    """Why all ranks must stop. Without a cause, the job has ended well."""

    cause: str = ""
    #: The cause is bad input, about which start-up messages say nothing.
    is_refusal: bool = False
    #: The ranks whose stacks are to be shown.
    stalled: tuple[int, ...] = ()


class Link:
    """One end of a connection. A peer that is gone shows in `receive`, never as an error."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(BEAT)
        self.socket, self._rest = connection, b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message] | None:
        """The messages that arrive within a beat. None once the peer is gone, or speaks another protocol."""
        try:
            data = self.socket.recv(_MAX_LINE)
            *lines, self._rest = (self._rest + data).split(b"\n")
            messages = [dict(json.loads(line)) for line in lines]
        except TimeoutError as error:
            return None if error.errno else []  # with a number, it is TCP that has given up
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        return messages if data and len(self._rest) <= _MAX_LINE else None


class Clock:
    """Seconds in which this process ran. A job that Slurm suspends for a day has not stalled for a day."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, 3 * BEAT)
        return self._seconds


def just_before(timeout: float) -> float:
    """When to end a wait ourselves. At its own timeout NCCL aborts the ranks that wait, and names those."""
    return max(timeout - 5 * BEAT, timeout / 2)
