"""The watchdog as a rank sees it: start the monitor, report to it, and hear from it when to stop."""

import contextlib
import faulthandler
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_patches.config.values import convert
from megatron_patches.errors import UserError
from megatron_patches.train.failure_notes import node_name
from megatron_patches.train.watchdog.activity import Activity
from megatron_patches.train.watchdog.link import BEAT, Ending, Link, Report
from megatron_patches.train.watchdog.monitor import DUMP_STACKS, Setup

#: How long a steady step may go without progress, unless IDBAL_STALL_SECONDS says otherwise.
STALL_SECONDS = 300
_EVENTS = (
    *("on_setup_start", "on_data_init_start", "on_train_start", "on_train_step_start", "on_train_step_end"),
    *("on_eval_step_end", "on_test_step_end", "on_checkpoint_saved", "on_train_end"),
)
# Without `site`, the monitor starts in milliseconds.
_START_MONITOR = """import json, os, sys
sys.path.append(os.environ["IDBAL_ROOT"])
from megatron_patches.train.watchdog.monitor import main
main(json.loads(os.environ["IDBAL_MONITOR"]))"""


class Watchdog:
    """Calls `on_ending` from a thread when this rank must stop. That must end the process.

    `start_up_log` is a file that the monitor prints if the rank dies and leaves anything in it.
    """

    def __init__(self, ranks: int, start_up_log: int, on_ending: Callable[[Ending], None]) -> None:
        patience = convert(
            os.environ.get("IDBAL_STALL_SECONDS") or STALL_SECONDS, float, "IDBAL_STALL_SECONDS"
        )
        if patience < 5 * BEAT:
            raise UserError(f"IDBAL_STALL_SECONDS must be at least {5 * BEAT:.0f}, got {patience:g}.")
        self._rank = int(os.environ["RANK"]) if ranks > 1 else 0
        self._on_ending, self._activity = on_ending, Activity(patience)
        self._ending: Ending | None = None
        self._has_ending, self._has_left = threading.Event(), False
        self._sending = threading.Lock()
        self._meeting_error: Exception | None = None

        # A lone rank that no launcher waits for may sit in a debugger, or behind Ctrl-Z, as long as it likes.
        is_watched = ranks > 1 or "TORCHELASTIC_RUN_ID" in os.environ
        self._stacks = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        faulthandler.register(DUMP_STACKS, self._stacks)
        ours, theirs = socket.socketpair()
        self._monitor, token = Link(ours), secrets.token_hex(16)
        listener = _listen(ranks) if ranks > 1 and self._rank == 0 else None
        address = listener and [os.environ["MASTER_ADDR"], listener.getsockname()[1], token, node_name()]
        with theirs, listener or contextlib.nullcontext():
            files = (theirs.fileno(), start_up_log, self._stacks.fileno(), listener and listener.fileno())
            setup = Setup(*files, os.getpid(), self._rank, ranks, token, patience if is_watched else None)  # type: ignore[arg-type]
            self._process = _start_monitor(setup)

        # In a thread, since a config is refused sooner than all ranks have started.
        self._meeting = threading.Thread(target=self._meet, args=(address,), daemon=True)
        if ranks > 1:
            self._meeting.start()
        if is_watched:
            threading.Thread(target=self._report, name="watchdog", daemon=True).start()

    def callback(self, args: Any) -> Any:
        """Wait for the other ranks, and give the callback through which the watchdog follows the loop."""
        from megatron.training.callbacks import Callback

        timeout = 60 * args.distributed_timeout_minutes
        self._activity.timeouts = (timeout, args.distributed_timeout_seconds_after_init or timeout)
        if self._meeting.ident is not None:
            self._meeting.join(timeout)
        if self._meeting.is_alive():
            raise TimeoutError("The ranks have not met within megatron.distributed_timeout_minutes.")
        if self._meeting_error is not None:
            raise self._meeting_error
        on_event = self._activity.on_event
        events = {name: lambda _, context, name=name: on_event(name, context) for name in _EVENTS}
        return type("WatchdogCallback", (Callback,), events)()

    def ask(self, seconds: float, timed_out: bool) -> Ending | None:
        """Whether another rank is behind an error here, if the news comes within `seconds`."""
        if self._meeting.ident is None:
            return None
        if timed_out:
            self._send(timed_out=True)
        self._has_ending.wait(seconds)
        return self._ending

    def announce(self, ending: Ending) -> None:
        """Say why this rank is about to exit. The others are told when it has."""
        self._send(ending=ending)

    def leave(self) -> None:
        """Stop watching. Every rank calls this when it has nothing left to wait for."""
        self._has_left = True
        self._send(ending=Ending())
        self._process.wait()  # or the launcher might kill it before the others have heard

    def _send(self, **message: Any) -> None:
        with self._sending:
            self._monitor.send(**message)

    def _meet(self, address: list[Any] | None) -> None:
        try:
            # Kept, since without torchrun the store on rank 0 is the server.
            self._store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=Report().timeout)))
            # torchrun's store outlives a restart, and a process may start several trainings in turn.
            prefix = f"idbal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
            key = f"{prefix}/hub/{self._store.add(f'{prefix}/starts/{self._rank}', 1)}"
            if address:
                self._store.set(key, json.dumps(address))
            else:
                self._send(hub=json.loads(self._store.get(key)))
        except Exception as error:
            self._meeting_error = error

    def _report(self) -> None:
        while (messages := self._monitor.receive()) == []:
            self._send(report=self._activity.report())
        if not self._has_left:
            lost = Ending(f"rank {self._rank} has stopped: its monitor process was killed.")
            self._ending = Ending(*messages[0]["ending"]) if messages else lost
            self._has_ending.set()
            self._on_ending(self._ending)


def _listen(ranks: int) -> socket.socket:
    """Listen where the other ranks find rank 0. Only a job on one machine is sure of the interface."""
    host = os.environ["MASTER_ADDR"]
    if host in ("127.0.0.1", "localhost"):
        return socket.create_server(("127.0.0.1", 0), backlog=ranks)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=ranks, dualstack_ipv6=both)


def _start_monitor(setup: Setup) -> subprocess.Popen[bytes]:
    # It is no rank, so it gets none of torchrun's variables. Others could read the token on a command line.
    environment = {name: value for name, value in os.environ.items() if "RANK" not in name}
    environment |= {"IDBAL_ROOT": str(Path(__file__).parents[3]), "IDBAL_MONITOR": json.dumps(setup)}
    return subprocess.Popen(
        [sys.executable, "-S", "-P", "-c", _START_MONITOR],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[file for file in setup[:4] if isinstance(file, int)],
        env=environment,
        start_new_session=True,  # torchrun kills a rank's whole process group
    )
