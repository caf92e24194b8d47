"""What scripts/gpu_check.py does without a GPU: choose its checks, and refuse to run them."""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec

from tests.cluster.support import ROOT


def gpu_check(*arguments):
    command = [sys.executable, ROOT / "scripts/gpu_check.py", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def listed(*checks):
    lines = map(shlex.split, gpu_check("--list", *checks).stdout.splitlines())
    return {name: command for name, _, _, *command in lines}


def test_each_check_can_be_chosen_alone_and_names_what_exists():
    assert {"training", "kernels", "nccl", "step", "imbalance"} <= listed().keys()
    for name, (module, *arguments) in listed().items():
        assert list(listed(name)) == (["demo", name] if name == "imbalance" else [name])
        assert find_spec(module), name
        assert all((ROOT / path).exists() for path in arguments if path.startswith("tests/")), name


def test_an_unknown_check_is_refused_with_the_known_ones():
    done = gpu_check("ncl")
    assert done.returncode == 2 and "no such check: ncl" in done.stderr and "nccl" in done.stderr


def test_without_a_gpu_nothing_passes(tmp_path):
    done = gpu_check("nccl", "--out", tmp_path / "out")
    assert done.returncode == 1 and "needs a GPU" in done.stderr and not (tmp_path / "out").exists()
