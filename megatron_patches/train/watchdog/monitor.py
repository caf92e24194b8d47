"""The process that watches one rank from outside, and outlives it by a moment."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from megatron_patches.train.failure_notes import Kind, leave_note, node_name
from megatron_patches.train.output import drain
from megatron_patches.train.watchdog.hub import Hub
from megatron_patches.train.watchdog.link import BEAT, Clock, Ending, Link, Message

#: Makes a rank write the stacks of its threads, even if it holds the GIL. Nothing else uses this signal.
DUMP_STACKS = signal.SIGRTMIN + 7
#: How long a rank has to begin its exit when it is told to, and then to finish it.
_ANSWER_SECONDS, _EXIT_SECONDS = 5 * BEAT, 30 * BEAT
_CONNECT_SECONDS = 60
_POLL_SECONDS = 0.05


class Setup(NamedTuple):
    """What a rank tells its monitor. The first four are file descriptors."""

    link: int
    start_up_log: int
    stacks: int
    #: Where the hub listens, on rank 0 of several.
    listener: int | None
    pid: int
    rank: int
    ranks: int
    token: str
    #: See `Stalls`. None for a lone rank that nothing waits for.
    patience: float | None


class Monitor:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._clock = setup, Clock()
        self._rank = Link(socket.socket(fileno=setup.link))
        self._hub: Link | None = None
        self._hub_node, self._hub_heard_at = "", 0.0
        self._report: list[object] | None = None
        #: How the rank has said that it ends.
        self._last_word: Ending | None = None
        self._has_left = self._was_told = False
        self._kill_at = float("inf")
        self._leads_session = False

    def run(self) -> None:
        setup, serving = self._setup, None
        with contextlib.suppress(ProcessLookupError):
            self._leads_session = os.getsid(setup.pid) == setup.pid
        if setup.rank == 0 and setup.patience is not None:
            ours, theirs = socket.socketpair()
            listener = None if setup.listener is None else socket.socket(fileno=setup.listener)
            hub = Hub(theirs, listener, setup.ranks, setup.token, setup.patience)
            serving = threading.Thread(target=hub.serve, daemon=True)
            serving.start()
            self._join(ours, setup.token, node_name())
        self._watch()
        if self._last_word is None:
            self._tell_death()
        elif self._hub is not None:
            self._hub.send(ending=self._last_word)
        if not self._has_left:
            _say(drain(setup.start_up_log))
            if self._leads_session:  # as under torchrun: its process group holds only its own workers
                with contextlib.suppress(OSError):
                    os.killpg(setup.pid, signal.SIGKILL)
        # Closing a socket with unread data resets it, and the reset can overtake the last message.
        deadline = time.monotonic() + 3 * BEAT
        while self._hub is not None and time.monotonic() < deadline:
            messages = self._hub.receive()
            if messages is None or any("ending" in message for message in messages):
                self._hang_up()
        if serving is not None:
            serving.join(3 * BEAT)

    def _watch(self) -> None:
        """Return when the rank has left or died. Its socket cannot tell: forked workers hold that open."""
        next_beat, is_open = 0.0, True
        while is_open and not self._has_left:
            is_alive = os.getppid() == self._setup.pid
            ready = select.select([self._rank, *filter(None, [self._hub])], [], [], _POLL_SECONDS * is_alive)[
                0
            ]
            if self._rank in ready:
                messages = self._rank.receive()
                is_open = messages is not None
                for message in messages or ():
                    self._hear_rank(message)
            elif not is_alive:
                return
            if is_open and self._hub in ready:
                self._hear_hub()
            if (now := self._clock.now()) >= self._kill_at:
                self._signal(signal.SIGKILL)
            if self._hub is not None and (now >= next_beat or self._report):
                self._hub.send(report=self._report, is_stopped=self._status()[:1] in (["T"], ["t"]))
                next_beat, self._report = now + 1.5 * BEAT, None
                if now - self._hub_heard_at > (self._setup.patience or 0):
                    self._lose_hub("node", "has stalled: it does not answer, nor does its node")

    def _hear_rank(self, message: Message) -> None:
        if "report" in message:
            self._report = message["report"]
        elif "hub" in message:
            host, port, token, self._hub_node = message["hub"]
            try:
                self._join(socket.create_connection((host, port), _CONNECT_SECONDS), token, self._hub_node)
            except OSError as error:
                self._lose_hub("network", f"has stopped, or its port {port} cannot be reached ({error})")
        elif "timed_out" in message and self._hub is not None:
            self._hub.send(**message)
        elif "ending" in message:
            self._last_word = Ending(*message["ending"])
            self._has_left = not self._last_word.cause
            self._kill_at = self._clock.now() + _EXIT_SECONDS

    def _join(self, connection: socket.socket, token: str, hub_node: str) -> None:
        self._hub, self._hub_node, self._hub_heard_at = Link(connection), hub_node, self._clock.now()
        self._hub.send(token=token, rank=self._setup.rank, node=node_name())

    def _hear_hub(self) -> None:
        messages = self._hub.receive() if self._hub else None
        self._hub_heard_at = self._clock.now()
        if messages is None:
            self._lose_hub("node", "has stopped: the connection to it is lost")
        elif endings := [message["ending"] for message in messages if "ending" in message]:
            self._end(Ending(*endings[0]))

    def _lose_hub(self, kind: Kind, what: str) -> None:
        cause = f"rank 0 on {self._hub_node} {what}."
        leave_note(kind, 0, self._hub_node, cause)
        self._end(Ending(cause))

    def _hang_up(self) -> None:
        if self._hub is not None:
            self._hub.socket.close()
        self._hub = None

    def _end(self, ending: Ending) -> None:
        self._hang_up()
        if not ending.cause:  # another rank has left, and this one is about to
            self._kill_at = self._clock.now() + (self._setup.patience or 0)
            return
        self._was_told = True
        if self._setup.rank in ending.stalled:
            self._show_stacks()
        elif ending.stalled:
            time.sleep(2 * BEAT)  # once one node has ended, Slurm kills the others, stacks and all
        self._rank.send(ending=ending)
        if self._last_word is None:
            self._kill_at = self._clock.now() + _ANSWER_SECONDS

    def _show_stacks(self) -> None:
        self._signal(DUMP_STACKS)
        self._signal(signal.SIGCONT)
        time.sleep(BEAT)
        stacks = drain(self._setup.stacks) or "None came: it is stuck in the kernel or a driver.\n"
        _say(f"Stack of rank {self._setup.rank} on {node_name()}:\n{stacks}")

    def _tell_death(self) -> None:
        if self._was_told:
            return
        rank, how = self._setup.rank, "was killed, or has crashed"
        with contextlib.suppress(IndexError, ValueError):  # unless its parent has collected it already
            how = f"was killed by {signal.Signals(int(self._status()[49]) & 0x7F).name}"
        cause = f"rank {rank} has stopped: its process on {node_name()} {how}."
        leave_note("node", rank, node_name(), cause)
        if self._hub is not None:
            self._hub.send(ending=Ending(cause))

    def _signal(self, number: int) -> None:
        if os.getppid() == self._setup.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._setup.pid, number)

    def _status(self) -> list[str]:
        """The fields of /proc/PID/stat from the third on: the state first, and the exit status at 49."""
        try:
            return (
                Path(f"/proc/{self._setup.pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
            )
        except OSError:
            return []


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def main(setup: list[object]) -> None:
    # Slurm and the terminal signal every process. What follows from that is the rank's business.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    Monitor(Setup(*setup)).run()  # type: ignore[arg-type]
