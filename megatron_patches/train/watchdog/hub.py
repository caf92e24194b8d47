"""The hub that every rank's monitor connects to. It passes the first bad news on to all, in one hop."""

import contextlib
import resource
import selectors
import socket

from megatron_patches.train.failure_notes import Kind, leave_note
from megatron_patches.train.watchdog.link import BEAT, Clock, Ending, Link, Message, Report
from megatron_patches.train.watchdog.stalls import Stall, Stalls


class Hub:
    """`own` leads to rank 0's monitor. A connection counts only once it has shown `token`."""

    def __init__(
        self, own: socket.socket, listener: socket.socket | None, ranks: int, token: str, patience: float
    ) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 are too few
        self._listener, self._token = listener, token
        self._stalls, self._clock = Stalls(ranks, patience), Clock()
        self._ranks: dict[Link, int] = {}
        self._ending: Ending | None = None
        self._selector = selectors.DefaultSelector()
        self._selector.register(Link(own), selectors.EVENT_READ)
        if listener is not None:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)

    def serve(self) -> None:
        """Return when the job has ended, and every monitor has shown by hanging up that it knows."""
        next_beat = 0.0
        while self._ending is None or self._ranks:
            for key, _ in self._selector.select(BEAT / 4):
                if isinstance(key.fileobj, Link):
                    self._read(key.fileobj)
                elif self._listener is not None:
                    with contextlib.suppress(OSError):
                        self._selector.register(Link(self._listener.accept()[0]), selectors.EVENT_READ)
            if self._ending is None and (now := self._clock.now()) >= next_beat:
                next_beat = now + BEAT
                for link in self._ranks:
                    link.send()
                if stall := self._stalls.find(now):
                    self._end_stall(stall)

    def _read(self, link: Link) -> None:
        messages = link.receive()
        for message in messages or ():
            if link in self._ranks:
                self._handle(self._ranks[link], message)
            elif message.get("token") == self._token:
                self._join(link, message["rank"], message["node"])
            else:
                messages = None
        if messages is None:
            self._selector.unregister(link)
            link.socket.close()
            if (rank := self._ranks.pop(link, None)) is not None and self._ending is None:
                cause = f"rank {rank} has stopped: the connection to it on {self._node(rank)} is lost."
                leave_note("node", rank, self._node(rank), cause)
                self._end(Ending(cause))

    def _join(self, link: Link, rank: int, node: str) -> None:
        self._ranks[link], self._stalls.ranks[rank].node = rank, node
        self._stalls.hear(rank, self._clock.now(), None, is_stopped=False)
        if self._ending is not None:
            link.send(ending=self._ending)

    def _handle(self, rank: int, message: Message) -> None:
        if self._ending is not None:
            return
        if "ending" in message:
            self._end(Ending(*message["ending"]))
        elif "timed_out" in message:
            state = self._stalls.ranks[rank]
            state.report = state.report._replace(waited=BEAT)
            self._end_stall(self._stalls.blame(self._clock.now()))
        else:
            report = message["report"] and Report(*message["report"])
            self._stalls.hear(rank, self._clock.now(), report, message["is_stopped"])

    def _end_stall(self, stall: Stall) -> None:
        first = stall.ranks[0]
        kind: Kind = "node" if stall.is_certain and self._node(first) else "network"
        leave_note(kind, first, self._node(first), stall.cause)
        self._end(Ending(stall.cause, stalled=tuple(stall.ranks)))

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        for link in self._ranks:
            link.send(ending=ending)

    def _node(self, rank: int) -> str:
        return self._stalls.ranks[rank].node
