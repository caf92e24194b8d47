"""On real ranks: a death or a stall ends the job and is named, slow work is not, and no message is lost."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from megatron_patches.config import load_config
from tests.cluster.support import until
from tests.support.ranks import Ranks
from tests.support.training import DEVICE, PP
from tests.training.nano import NANO, start, train
from tests.training.test_faults import At, die, poison

PATIENCE = 12
SOON = {"IDBAL_STALL_SECONDS": str(PATIENCE)}


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """The folder that train.sbatch makes for a job."""
    (folder := tmp_path / "notes").mkdir()
    (folder / "may-requeue").touch()
    monkeypatch.setenv("IDBAL_NOTES_DIR", str(folder))
    return lambda: {file.name: file.read_text() for file in folder.iterdir()}


class DieWithAWorker:
    """The worker has the rank's sockets and lives on. The other ranks sit in a call that never notices."""

    def __init__(self, rank, over):
        self.rank, self.over = rank, over

    def on_setup_start(self, context):
        multiprocessing.set_start_method("fork", force=True)  # as outside the tests' fork server

    def on_train_step_end(self, context):
        torch.distributed.barrier()
        if int(os.environ["RANK"]) == self.rank:
            if os.fork() == 0:
                try:
                    until(self.over.exists, "the test's end")
                finally:
                    os._exit(0)
            die()
        threading.Event().wait()


@pytest.mark.parametrize("dead", [0, pytest.param(1, marks=pytest.mark.matrix)])
def test_a_dead_rank_stops_the_others_while_its_workers_live(tmp_path, notes, dead):
    probe = DieWithAWorker(dead, tmp_path / "over")
    try:
        job = start(tmp_path / "run", "megatron.num_workers=2", probe=probe, ranks=2)
        outcome = job.wait(timeout=200, kill_others=False)
    finally:
        probe.over.touch()
    assert outcome.refused(f"rank {dead} has stopped").codes[1 - dead] == 1
    assert set(notes()) == {"may-requeue", f"node.{dead}"}


def sleep_for_ever(context):
    threading.Event().wait()


def hold_the_gil(context):
    ctypes.PyDLL(None).sleep(600)
    ctypes.PyDLL(None).sleep(600)  # the signal that asks for its stack ends the first


def stop(context):
    os.kill(os.getpid(), signal.SIGSTOP)
    threading.Event().wait()


@pytest.mark.parametrize(
    ("stall", "rank", "flags", "sign"),
    [
        (sleep_for_ever, 1, [PP], "in sleep_for_ever"),
        (hold_the_gil, 0, [], "holds the GIL"),
        (stop, 0, [], "is stopped"),
        pytest.param(sleep_for_ever, 0, [PP], "in sleep_for_ever", marks=pytest.mark.matrix),
        pytest.param(sleep_for_ever, 1, [], "in sleep_for_ever", marks=pytest.mark.matrix),
        pytest.param(hold_the_gil, 1, [PP], "holds the GIL", marks=pytest.mark.matrix),
        pytest.param(stop, 1, [PP], "is stopped", marks=pytest.mark.matrix),
    ],
)
def test_a_stalled_rank_is_named_with_its_stack(tmp_path, notes, stall, rank, flags, sign):
    job = start(tmp_path / "run", *flags, probe=At(4, stall, rank), ranks=2, env=SOON)
    outcome = job.wait(kill_others=False).refused(f"Stack of rank {rank}", f" in {stall.__name__}\n")
    assert all(outcome.codes) and f"Stack of rank {1 - rank}" not in outcome.output
    assert set(notes()) == {"may-requeue", f"node.{rank}"}
    cause = notes()[f"node.{rank}"].splitlines()[1]
    assert cause.startswith(f"rank {rank} on ") and "training step 4" in cause and sign in cause
    assert cause in outcome.output and f"rank {1 - rank} " not in cause


class SlowWork:
    """Rank 1 calls `pause` in each of `places`, once."""

    def __init__(self, pause, *places):
        self.pause, self.places = pause, set(places)

    def _reach(self, place):
        if place in self.places and os.environ["RANK"] == "1":
            self.places.remove(place)
            self.pause(None)

    def on_data_init_start(self, context):
        self._reach("index")

    def on_train_step_start(self, context):
        self._reach("first step")

    def on_checkpoint_saved(self, context):
        self._reach("save")

    def on_eval_step_start(self, context):
        self._reach("validation")


def outlast_the_patience(context):
    time.sleep(PATIENCE + 4)


@pytest.mark.parametrize(
    "places", [["save"], pytest.param(["index", "first step", "validation"], marks=pytest.mark.matrix)]
)
def test_slow_work_is_no_stall(tmp_path, places):
    flags = ("megatron.eval_interval=3", "megatron.eval_iters=1")
    train(tmp_path, *flags, probe=SlowWork(outlast_the_patience, *places), ranks=2, env=SOON).ok()


class SlowSkip(SlowWork):
    def on_train_start(self, context):
        from megatron.core.rerun_state_machine import get_rerun_state_machine

        machine = get_rerun_state_machine()
        should_run = machine.should_run_forward_backward

        def before_reading(loaders):
            self._reach(f"step {context.train_state.iteration + 1}")
            return should_run(loaders)

        machine.should_run_forward_backward = before_reading


def test_reading_past_skipped_steps_is_no_stall(tmp_path):
    probe = SlowSkip(outlast_the_patience, "step 3")
    train(tmp_path, "megatron.iterations_to_skip=3", probe=probe, ranks=2, env=SOON).ok()


def test_a_stall_in_a_save_is_named_by_the_collective_timeout(tmp_path):
    flag = f"megatron.distributed_timeout_seconds_after_init={PATIENCE + 5}"
    outcome = start(tmp_path, flag, probe=SlowWork(sleep_for_ever, "save"), ranks=2).wait(kill_others=False)
    outcome.refused("rank 1 on ", "has stalled while saving", "Stack of rank 1", "in sleep_for_ever")


def lose_the_gpu(context):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


@pytest.mark.parametrize(
    ("fault", "files", "cause"),
    [(poison, {"permanent.1"}, "NaN at step 2"), (lose_the_gpu, {"may-requeue", "node.1"}, "ECC error")],
)
def test_only_the_rank_with_the_cause_leaves_a_note(tmp_path, notes, fault, files, cause):
    outcome = start(tmp_path / "run", PP, probe=At(2, fault, rank=1), ranks=2).wait(kill_others=False)
    assert outcome.refused("Error on rank 0: rank 1 has stopped").output.count(cause) == 2
    assert set(notes()) == files and cause in notes()[max(files)]


def _fail_while_starting(folder, fault):
    from megatron_patches.train import launch

    def before_the_first_collective():
        print("from Python")
        ctypes.CDLL(None).printf(b"NCCL WARN from C, without an end of line")
        fault(None)

    launch.train(load_config(NANO, [f"run.dir={folder}", f"device={DEVICE}"]), before_the_first_collective)


def abort(context):
    os.abort()


@pytest.mark.parametrize("fault", [die, abort, lose_the_gpu])
def test_no_start_up_message_is_lost(tmp_path, fault):
    job = Ranks(_fail_while_starting, tmp_path / "run", fault)
    until(lambda: "from Python\nNCCL WARN from C" in job.output(), job.output, 200)
    assert all(job.wait().codes) and not (tmp_path / "run").exists()


class FillCaches:
    def on_train_step_end(self, context):
        from torch._inductor.runtime.cache_dir_utils import cache_dir
        from triton.runtime.cache import get_cache_manager

        kernel = get_cache_manager("00").put(b"binary", "kernel.cubin")
        self.result = kernel, cache_dir(), os.environ["TILELANG_CACHE_DIR"]


def test_compile_caches_are_in_the_run_folder_unless_the_user_has_placed_them(tmp_path, monkeypatch):
    for name in ("IDBAL_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    env = {"GROUP_RANK": "3", "TILELANG_CACHE_DIR": "own"}
    outcome = train(tmp_path, "megatron.train_iters=1", probe=FillCaches(), env=env).ok()
    (kernel, inductor, tilelang), node = outcome.results[0], tmp_path / "compile-cache/node3"
    assert Path(kernel).is_relative_to(node / "triton") and Path(kernel).read_bytes() == b"binary"
    assert (inductor, tilelang) == (str(node / "inductor"), "own")
