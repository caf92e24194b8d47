"""scripts/torchrun.sh, with the real torchrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_patches import load_run
from tests.cluster.support import AWKWARD, ROOT, SLOW_RANK, TORCHRUN, recorded_bytes, saved_step, until
from tests.support.ranks import free_port
from tests.support.training import EP, MICRO

ENV = os.environ | {"PYTHON": sys.executable, "PET_LOCAL_ADDR": "127.0.0.1"}


def test_scripts_pass_shellcheck():
    scripts = [path for kind in ("sh", "sbatch") for path in ROOT.glob(f"scripts/**/*.{kind}")]
    shellcheck = Path(sys.executable).with_name("shellcheck")
    done = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert done.returncode == 0 and len(scripts) >= 3, done.stdout


def test_two_nodes_train_and_a_sigterm_to_one_saves(tmp_path):
    run, config, log = tmp_path / AWKWARD, tmp_path / f"{AWKWARD}.yaml", tmp_path / "log"
    config.write_text(f"extends: {MICRO}\nmegatron: {{train_iters: 5000}}")
    command = [TORCHRUN, "--nodes", "2", "--ranks-per-node=1", "--head", f"127.0.0.1:{free_port()}"]
    command += ["train", config, "device=cpu", EP, f"run.dir={run}"]
    with log.open("w") as out:
        nodes = [subprocess.Popen(command, env=ENV, stdout=out, stderr=out, process_group=0) for _ in "ab"]
    try:
        until(lambda: recorded_bytes(run) or any(node.poll() is not None for node in nodes), log.read_text)
        os.killpg(nodes[1].pid, signal.SIGTERM)  # the script and torchrun, but not the ranks
        assert [node.wait(300) for node in nodes] == [0, 0], log.read_text()
    finally:
        for node in nodes:
            if node.poll() is None:
                os.killpg(node.pid, signal.SIGKILL)
    trained = load_run(run)
    assert "2 x CPU" in log.read_text() and "Traceback" not in log.read_text()
    assert trained.steps[-1] == saved_step(run) < 5000 and not (run / "finished").exists()
    assert (trained.counts.sum(-1) == 256 * 3).all()


def test_a_sigterm_during_start_up_is_kept_and_a_long_save_is_not_cut_short(tmp_path):
    (tmp_path / "megatron_patches.py").write_text(SLOW_RANK)
    node = subprocess.Popen(
        [TORCHRUN, "--ranks-per-node", "1", "train", AWKWARD], env=ENV, cwd=tmp_path, process_group=0
    )
    try:
        until((tmp_path / "importing").exists, "the rank's start")
        os.killpg(node.pid, signal.SIGTERM)
        (tmp_path / "go").touch()
        assert node.wait(300) == 0
    finally:
        if node.poll() is None:
            os.killpg(node.pid, signal.SIGKILL)
    assert (tmp_path / "saved").read_text() == repr(["train", AWKWARD])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["tiny"], 2, "expected 'train' or 'wrap'"),
        (["--nodes", "2", "train", "tiny"], 2, "needs --head"),
        (["--nodes", "two", "train", "tiny"], 2, "positive whole number"),
        (["--nnodes", "2"], 2, "unknown option --nnodes"),
        (["--head"], 2, "--head needs a value"),
        (["train", "tiny"], 1, ""),  # torchrun's status is the script's
        (["wrap", "script.py"], 1, ""),
    ],
)
def test_mistakes_and_failures(words, status, message):
    done = subprocess.run([TORCHRUN, *words], env=ENV | {"PYTHON": "false"}, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr
