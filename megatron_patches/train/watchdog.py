"""Notice at once when another rank has died.

A rank that waits in NCCL for a dead one hangs until Megatron's timeout, and ignores torchrun's SIGTERM,
which Megatron takes as a request to save. So each rank holds an idle connection to its two neighbours.
The kernel closes it when a process ends, and no pause of a live rank can look like a death.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_FOREVER = timedelta(days=3650)


class Watchdog:
    """Calls `on_death(rank)` from a thread. That must end this process, which passes the news on."""

    def __init__(self, timeout: timedelta, on_death: Callable[[int], None]) -> None:
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        self._store, self._on_death = store, on_death
        self._is_leaving = False
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._links: list[tuple[Any, int, threading.Thread]] = []
        # Pairs that start at an even rank connect first, so the chain forms in two rounds.
        for other in (rank + 1, rank - 1) if rank % 2 == 0 else (rank - 1, rank + 1):
            if 0 <= other < ranks:
                keys = dist.PrefixStore(f"idbal/{attempt}/{min(rank, other)}", store)
                pair: Any = dist.ProcessGroupGloo(keys, int(rank > other), 2, timeout)
                side = int(other > rank)
                farewell = pair.recv([torch.zeros(1)], side, 0)
                watcher = threading.Thread(target=self._watch, args=(farewell, other), daemon=True)
                watcher.start()
                self._links.append((pair, side, watcher))

    def leave(self) -> None:
        """Stop watching. Every rank calls this when it has nothing left to wait for."""
        self._is_leaving = True  # a neighbour that has our farewell may reset the connection
        for pair, side, _ in self._links:
            with contextlib.suppress(RuntimeError):
                pair.send([torch.zeros(1)], side, 0).wait(_FOREVER)
        for *_, watcher in self._links:
            watcher.join()

    def _watch(self, farewell: Any, other: int) -> None:
        try:
            farewell.wait(_FOREVER)
        except RuntimeError:
            if not self._is_leaving:
                self._on_death(other)
