"""Run a stage on all ranks, and agree on its outcome.

The ranks talk through torchrun's store alone, so they still can when the links under test are broken.
"""

import contextlib
import os
import pickle
import re
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist

from megatron_patches.check.child import Child, Ending, Work
from megatron_patches.check.lines import by_value, duration, listed, name_ranks
from megatron_patches.errors import UserError

#: After one rank has failed, how long the others get to give a cause of their own.
GRACE_SECONDS = 3
#: How long a rank may take to answer, beyond any work that it has.
ANSWER_SECONDS = 60
_FOLLOWS_ANOTHER = re.compile(
    r"rank( \d+)? has stopped|(closed|reset) by peer|remote process exited|Broken pipe"
)


class StageFailed(Exception):
    """Raised on every rank, with the ranks at fault and the cause."""


class Ranks:
    """Every rank makes one, and calls its methods in the same order."""

    def __init__(self, timeout: float) -> None:
        """A child that spends `timeout` seconds on one thing counts as hung."""
        self.timeout = timeout
        store, self.rank, self.count = next(
            dist.rendezvous("env://", timeout=timedelta(seconds=timeout + 60))
        )
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"idbal-check/{attempt}", store)
        self._keys, self._pause = map(str, count()), max(0.05, self.count / 1000)
        self.hosts: list[str] = []
        places = self.agree((socket.gethostname(), os.environ.get("GROUP_RANK")), list)
        self.hosts = [host for host, _ in places]
        #: The ranks of each node, which is one torchrun.
        self.nodes = sorted(ranks for _, ranks in by_value(dict(enumerate(places))))

    def agree[T](self, value: Any, decide: Callable[[list[Any]], T], patience: float | None = None) -> T:
        """Rank 0 decides on all ranks' values, and every rank gets its decision."""
        key, patience = next(self._keys), ANSWER_SECONDS + (self.timeout if patience is None else patience)
        self._store.set(f"{key}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        if self.rank == 0:
            keys = [f"{key}/{rank}" for rank in range(self.count)]
            if not self._wait_for(keys, patience):
                raise self._lost([rank for rank, key in enumerate(keys) if not self._store.check([key])])
            decision = decide(list(map(pickle.loads, self._store.multi_get(keys))))
            self._store.set(key, pickle.dumps(decision))  # type: ignore[arg-type]
        elif not self._wait_for([key], self.timeout + 2 * ANSWER_SECONDS):
            raise self._lost([0])
        return pickle.loads(self._store.get(key))

    def run[T](self, work: Work[T], take_log: Callable[[str], None], timeout: float | None = None) -> T:
        """Do `work` in a child of each rank, and return this rank's result, or raise `StageFailed`."""
        timeout, failed = min(timeout or self.timeout, self.timeout), f"{next(self._keys)}/failed"
        # The children meet on a new store, as Megatron's keys are the same in every job.
        server = None
        if self.rank == 0:
            server = dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False)
        port = self.agree(server and server.port, lambda ports: ports[0])
        child = Child(work, {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"})
        try:
            ending = self._watch(child, failed, timeout)
            patience = 0 if ending else None
            cause = self.agree(ending, lambda all_: blame(all_, self.hosts, timeout), patience)
        finally:
            child.kill()
        take_log(child.log())
        if cause:
            raise StageFailed(cause)
        return child.result()

    def stop_others(self) -> None:
        """Have every other rank raise `KeyboardInterrupt`."""
        with contextlib.suppress(dist.DistError):
            self._store.set("stop", "")

    def leave(self) -> None:
        """Wait for rank 0 to have printed all, as torchrun kills it once any rank exits with an error."""
        self.agree(None, list)
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:  # it may hold the store
            self._wait_for([f"left/{rank}" for rank in range(self.count)], ANSWER_SECONDS)

    def _watch(self, child: Child, failed: str, timeout: float) -> Ending | None:
        timed_out = False
        while child.exit_code(self._pause) is None and not timed_out:
            self._stop_if_asked()
            if self._store.check([failed]):
                child.exit_code(GRACE_SECONDS)
                break
            timed_out = child.silence() > timeout
        if child.has_succeeded():
            return None
        self._store.set(failed, "")
        return child.ending(timed_out)

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        """The store's own wait could not be interrupted."""
        deadline, pause = time.monotonic() + seconds, self._pause / 16
        while not (arrived := self._store.check(keys)) and time.monotonic() < deadline:
            self._stop_if_asked()
            time.sleep(pause := min(2 * pause, self._pause))
        return arrived

    def _stop_if_asked(self) -> None:
        if self._store.check(["stop"]):
            raise KeyboardInterrupt

    def _lost(self, ranks: list[int]) -> UserError:
        who = name_ranks(ranks, self.hosts or ["an unknown host"] * self.count)
        return UserError(f"There is no answer from {who}: a node is down, frozen or cut off.")


def blame(endings: Sequence[Ending | None], hosts: Sequence[str], timeout: float) -> str | None:
    """Who failed a stage and why, leaving out the ranks that only followed. None if all succeeded."""
    ended = {rank: ending for rank, ending in enumerate(endings) if ending}
    died = {rank: f"{ending.doing}: {ending.cause}" for rank, ending in ended.items() if ending.cause}
    first = {rank: cause for rank, cause in died.items() if not _FOLLOWS_ANOTHER.search(cause)}
    if first or (died and not any(ending.timed_out for ending in ended.values())):
        causes = by_value(first or died)
        return listed([f"{name_ranks(ranks, hosts)}, while {cause}" for cause, ranks in causes], "\n")
    if not ended:
        return None

    def suspicion(entry: tuple[Ending, list[int]]) -> tuple[Any, ...]:
        ending, ranks = entry
        waits_for_others = "torch/distributed/" in (ending.frame or "")
        return ending.frame is not None, ending.progress, waits_for_others, len(ranks)

    running = {rank: ending._replace(timed_out=False) for rank, ending in ended.items() if not ending.cause}
    places = [
        f"{name_ranks(ranks, hosts)}, while {ending.doing}: {ending.frame or 'frozen'}"
        for ending, ranks in sorted(by_value(running), key=suspicion)
    ]
    headline = f"no progress for {duration(timeout)} (see --timeout); the likeliest cause first:"
    return f"{headline}\n{listed(places, '\n')}"
