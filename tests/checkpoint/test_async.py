"""Asynchronous saving, with the nvidia-resiliency-ext that the image installs, in a folder of its own."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_patches import load_run
from megatron_patches.checkpoint import checksums
from tests.checkpoint.support import names_in
from tests.cluster.support import ROOT
from tests.integrations.test_megatron import UV
from tests.support import oracles
from tests.support.ranks import free_port
from tests.support.training import EP
from tests.training.nano import NANO, train
from tests.training.test_faults import wait_until

pytestmark = pytest.mark.versions
FLAGS = ("megatron.use_distributed_optimizer=true", "megatron.train_iters=12", "megatron.eval_iters=0")


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Its wheel asks for glibc 2.39, for compiled parts that saving can do without."""
    folder, installer = tmp_path_factory.mktemp("packages"), runpy.run_path(ROOT / "docker/install.py")
    options = (
        "--python",
        sys.executable,
        "--python-platform",
        f"{os.uname().machine}-manylinux_2_39",
        "--no-deps",
    )
    subprocess.run(
        [UV, "pip", "install", *options, "--target", folder, installer["ASYNC_SAVE"], "psutil"], check=True
    )
    return folder


@pytest.fixture
def launch(packages, tmp_path):
    """Start ranks as torchrun does, each in a process group of its own."""
    started = []

    def start(probe, *flags, ranks=1):
        environment = os.environ | {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        environment["PYTHONPATH"] = f"{packages}:{ROOT}"
        command = [
            sys.executable,
            Path(__file__).with_name("async_job.py"),
            probe,
            NANO,
            f"run.dir={tmp_path / 'run'}",
            "device=cpu",
            *FLAGS,
            *flags,
        ]
        for rank in map(str, range(ranks)):
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            started.append(
                subprocess.Popen(
                    command,
                    env=own,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    start_new_session=True,
                )
            )
        return started[-ranks:]

    yield start
    for process in started:
        for pid in living(process):
            os.kill(pid, signal.SIGKILL)


def living(rank):
    """The processes in a rank's group."""
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = file.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(group) == rank.pid and state != "Z":
            found.append(int(file.parent.name))
    return found


def finish(ranks, status=0):
    output = "".join(rank.communicate(timeout=900)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [status] * len(ranks), output
    for rank in ranks:
        wait_until(lambda rank=rank: not living(rank), 60)
    return output


def test_each_checkpoint_holds_its_own_step_and_sigterm_saves(launch, shared, tmp_path):
    run, unbroken = tmp_path / "run", shared(*FLAGS, EP, ranks=2)
    assert "Saved and stopped at step 7" in finish(launch("terminate", EP, ranks=2))
    for step in (2, 4, 6):
        oracles.assert_same_checkpoint(run, unbroken, step)
        assert len(checksums.read(oracles.checkpoint(run, step))) == 6
    assert "resuming after step 7" in train(run, *FLAGS, EP, ranks=2).ok().output
    oracles.assert_same_records(run, unbroken)
    oracles.assert_same_checkpoint(run, unbroken, 12)


def test_a_kill_during_a_save_leaves_no_worker_and_loses_only_that_save(launch, shared, tmp_path):
    run, retain = tmp_path / "run", "megatron.save_retain_interval=100"
    finish(launch("kill", retain), -signal.SIGKILL)
    assert oracles.checkpoint(run, 4).exists() and len(load_run(run).steps) >= 4
    output = finish(launch("none", retain))
    assert (
        "its save was cut off" in output
        and "resuming after step 2" in output
        and "Finished at step 12" in output
    )
    oracles.assert_same_records(run, shared(*FLAGS))
    oracles.assert_same_checkpoint(run, shared(*FLAGS), 12)
    assert names_in(run / "checkpoints") == ["iter_0000010", "iter_0000012"]


def test_the_trial_uses_the_worker_and_a_dead_worker_ends_the_job(launch, tmp_path):
    output = finish(launch("kill_worker", "megatron.save_interval=100"), 1)
    assert "saves asynchronously has died" in output
    log = (tmp_path / "run/logs/rank0.log").read_text()
    assert "scheduled an async checkpoint save at iteration       0" in log
