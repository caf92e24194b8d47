"""Run a function on real gloo (or NCCL) ranks, forked from a server that has imported Megatron once."""

import contextlib
import itertools
import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
# Megatron chooses its layers and its Adam when it is imported, so Transformer Engine needs a second server.
_te_server = multiprocessing.forkserver.ForkServer()
_te_server.set_forkserver_preload(["tests.support.te.preload"])

# Each pytest worker has ports of its own, below those that the kernel hands to other sockets at any time.
_FIRST_PORT = 10_000 + 200 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 200))


def free_port():
    for port in itertools.islice(_ports, 200):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError(f"No port is free from {_FIRST_PORT} on.")


@dataclass
class Outcome:
    codes: list
    output: str
    results: list

    def ok(self):
        assert not any(self.codes), self.output
        return self

    def refused(self, *words):
        assert any(self.codes), self.output
        for word in words:
            assert word in self.output, self.output
        assert "Traceback" not in self.output, self.output
        return self


class Ranks:
    """Like torchrun, it kills the other ranks once one has failed.

    With `te`, the ranks run Transformer Engine's Python on the CPU. `env` may be a function of the rank.
    """

    def __init__(self, function, *args, ranks=1, env=None, te=False, **kwargs):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        shared = dict(
            os.environ, WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
        )
        self.processes = []
        for rank in range(ranks):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            own |= env(rank) if callable(env) else env or {}
            arguments = (function, args, kwargs, own, te, self.folder)
            self.processes.append(_context.Process(target=_main, args=arguments))
        connect = (_te_server if te else multiprocessing.forkserver).connect_to_new_process
        with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
            for process in self.processes:
                process.start()

    def wait(self, timeout=300, kill_others=True):
        deadline, failed_at = time.monotonic() + timeout, None
        while any(process.is_alive() for process in self.processes):
            if kill_others and failed_at is None and any(process.exitcode for process in self.processes):
                failed_at = time.monotonic()
            timed_out = time.monotonic() > deadline
            if timed_out or (failed_at and time.monotonic() > failed_at + 1):
                for process in self.processes:
                    process.kill()
                assert not timed_out, f"The ranks hang:\n{self.output()}"
            time.sleep(0.02)
        files = [self.folder / f"{rank}.pickle" for rank in range(len(self.processes))]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        outcome = Outcome([process.exitcode for process in self.processes], self.output(), results)
        self.scratch.cleanup()
        return outcome

    def output(self):
        return "".join(file.read_text() for file in sorted(self.folder.glob("*.txt")))


def on_ranks(function, *args, **kwargs):
    return Ranks(function, *args, **kwargs).wait()


def _die_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)


def _main(function, args, kwargs, env, te, folder):
    rank = env["RANK"]
    os.environ.clear()
    os.environ.update(env)
    log = os.open(folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    threading.Thread(target=_die_with_the_test, daemon=True).start()
    import torch

    torch.set_num_threads(1)
    try:
        if te:  # the server passes over a preload that cannot be imported
            from tests.support.te.preload import ENVIRONMENT

            os.environ.update(ENVIRONMENT)
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps(function(*args, **kwargs)))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        sys.__stderr__.flush()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
