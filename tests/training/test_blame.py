"""Who is blamed for a stall, whether an error would recur, and the hub with 1,024 ranks."""

import errno
import importlib.util
import json
import os
import random
import re
import resource
import socket
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_patches.errors import NotFinite, UserError
from megatron_patches.train.error_messages import kind_of
from megatron_patches.train.watchdog import activity
from megatron_patches.train.watchdog.hub import Hub
from megatron_patches.train.watchdog.link import Link, Report
from megatron_patches.train.watchdog.stalls import Stalls
from tests.cluster.support import until
from tests.support.ranks import on_ranks


def first_stall(ranks, state, seconds=8000):
    """`state(rank, second)` is a Report, "gil", "stopped" or "gone". Gives the first stall and its second."""
    stalls = Stalls(ranks, patience=300)
    for rank, known in enumerate(stalls.ranks):
        known.node = f"gpu{rank // 8}"
        stalls.hear(rank, 0, Report(events=1, allowed=300, place="a.py"), is_stopped=False)
    for second in range(5, seconds, 5):
        for rank in range(ranks):
            if (now := state(rank, second)) != "gone":
                stalls.hear(rank, second, now if isinstance(now, Report) else None, now == "stopped")
        if stall := stalls.find(second):
            return stall, second
    return None, None


def waits(second, **changes):
    return Report(events=1, allowed=300, place="a.py", waited=second)._replace(**changes)


@pytest.mark.parametrize("fault", [waits(0), "gil", "stopped", "gone"])
def test_the_one_rank_that_does_not_wait_is_named(fault):
    culprit = random.Random(str(fault)).randrange(1024)
    stall, second = first_stall(1024, lambda rank, second: fault if rank == culprit else waits(second))
    assert (stall.ranks, stall.is_certain, second) == ([culprit], True, 305)
    assert re.findall(r"rank (\d+) on (\w+)", stall.cause) == [(str(culprit), f"gpu{culprit // 8}")]


def test_a_silent_ranks_last_report_is_not_believed():
    in_a_save = waits(1, events=2, doing="saving", allowed=None)
    states = lambda s: [in_a_save if s == 5 else "gil", waits(s, events=3, doing="training step 3")]  # noqa: E731
    stall, second = first_stall(2, lambda rank, second: states(second)[rank])
    assert (stall.ranks, second) == ([0], 310) and "training step 3" in stall.cause


def test_a_rank_that_holds_the_gil_may_be_waiting_for_the_culprit():
    stall, _ = first_stall(3, lambda rank, second: ["gil", waits(0), waits(second)][rank])
    assert stall.ranks == [1]


def test_if_all_wait_the_odd_one_comes_first_and_no_node_is_blamed():
    stall, _ = first_stall(16, lambda rank, second: waits(second, place="b.py" if rank == 9 else "a.py"))
    assert (stall.ranks, stall.is_certain) == ([9, 0], False) and "suspect the network" in stall.cause


@pytest.mark.parametrize(
    ("state", "second"),
    [
        # Rank 0 saves for 50 minutes, and then all go on.
        (
            lambda rank, s: (
                waits(0, events=s)
                if s > 3100
                else waits(s)
                if rank
                else waits(0, allowed=None if s < 3000 else 300)
            ),
            None,
        ),
        # It never ends: named just before the collective timeout of an hour.
        (lambda rank, s: waits(s) if rank else waits(0, allowed=None), 3595),
        # Nobody waits, so no collective would ever time out.
        (lambda rank, s: waits(0, allowed=None), 7205),
        # A node that is gone has no excuse in a save.
        (lambda rank, s: "gone" if rank else waits(s, allowed=None), 305),
    ],
)
def test_how_long_slow_work_may_take(state, second):
    assert first_stall(2, state)[1] == second


@pytest.mark.parametrize(("file", "function"), list(activity.SLOW_CALLS))
def test_the_slow_calls_exist(file, function):
    package, _, rest = file.partition("/")
    folders = importlib.util.find_spec(package).submodule_search_locations
    (source,) = (path for folder in folders if (path := Path(folder, rest)).exists())
    assert f"def {function}(" in source.read_text()


def _see_an_unfinished_collective(folder):
    def is_waiting():  # gloo's flight recorder is the same class as NCCL's
        queues = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(False))["pg_status"]
        return activity.has_unfinished_work(queues)

    dist.init_process_group("gloo")
    assert activity.nccl_queues() == {}
    if dist.get_rank() == 1:
        until((folder / "seen").exists, "rank 0's look")
    work = dist.all_reduce(torch.zeros(1), async_op=True)
    seen = is_waiting()
    (folder / "seen").touch()
    work.wait()
    until(lambda: not is_waiting(), "the end of the wait", 60)
    return seen


def test_torchs_counters_show_who_waits(tmp_path):
    assert on_ranks(_see_an_unfinished_collective, tmp_path, ranks=2).ok().results[0]


def _lose_one_of_many(ranks, dead):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    listener, (ours, theirs) = socket.create_server(("127.0.0.1", 0), backlog=ranks), socket.socketpair()
    hub = threading.Thread(target=Hub(theirs, listener, ranks, "right", patience=300).serve, daemon=True)
    hub.start()
    links = [Link(ours), *(Link(socket.create_connection(listener.getsockname())) for _ in range(ranks))]
    stray = links.pop()  # as from another job that has the same port
    stray.send(token="wrong", rank=0, node="other")
    stray.send(ending=["not ours"])
    until(lambda: stray.receive() is None, "the hub's refusal")
    for rank, link in enumerate(links):
        link.send(token="right", rank=rank, node=f"gpu{rank // 8}")
    for link in links:
        until(link.receive, "a beat")
    links.pop(dead).socket.close()
    causes = []
    for link in links:
        causes += until(lambda link=link: [m["ending"][0] for m in link.receive() if m], "the news")
        link.socket.close()
    hub.join()
    return causes


def test_the_hub_tells_1024_ranks_of_a_death():
    (causes,) = on_ranks(_lose_one_of_many, 1024, 777).ok().results
    assert causes == ["rank 777 has stopped: the connection to it on gpu97 is lost."] * 1023


def caused_by(error, cause):
    error.__cause__ = cause
    return error


def cuda_error(what):
    """With all that torch's c10/cuda/CUDAException.cpp adds."""
    return RuntimeError(
        f"CUDA error: {what}\nCUDA kernel errors might be asynchronously reported at some other API call, so "
        "the stacktrace below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (cuda_error("uncorrectable ECC error encountered"), "node"),
        (cuda_error("unspecified launch failure"), "node"),
        (cuda_error("CUDA-capable device(s) is/are busy or unavailable"), "node"),
        (RuntimeError("DataLoader worker (pid 12) is killed by signal: Killed. "), "node"),
        (UserError("GPUs are expected (NCCL), but torch finds no usable GPU."), "node"),
        (caused_by(UserError("Megatron refuses"), RuntimeError("CUDA driver initialization failed")), "node"),
        (dist.DistBackendError("NCCL error in: a.cpp:1, unhandled system error\nncclSystemError"), "network"),
        (dist.DistNetworkError("failed to recv, got 0 bytes"), "network"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.1]:1"), "network"),
        (RuntimeError("Timed out waiting 60000ms for recv operation to complete"), "network"),
        (OSError(errno.ESTALE, os.strerror(errno.ESTALE)), "network"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "permanent"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "permanent"),
        (dist.DistBackendError("ncclUnhandledCudaError\nCuda failure 2 'out of memory'"), "permanent"),
        (dist.DistBackendError("NCCL error\nncclInvalidUsage\nDuplicate GPU detected"), "permanent"),
        (cuda_error("device-side assert triggered"), "permanent"),
        (caused_by(RuntimeError("reset by peer"), OSError(28, os.strerror(errno.ENOSPC))), "permanent"),
        (NotFinite("loss", "NaN", 4), "permanent"),
        (UserError("runs/a is in use by another job."), "permanent"),
        (KeyError("nccl"), "permanent"),
        (FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)), "permanent"),
    ],
)
def test_whether_an_error_would_recur(error, kind):
    assert kind_of(error) == kind
