#!/usr/bin/env python3
"""Run the GPU tests and benchmarks on one 80 GB card, and print a short table.

    python scripts/gpu_check.py [--out FOLDER] [--list] [CHECK]...

Needs the `gpu` and `dev` extras and liger-kernel. Most of the time goes into compiling kernels, so
the untimed checks run side by side; each timed one then has the card to itself.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
GPU_TESTS = [*PYTEST, "-m", "gpu"]
KERNEL_TESTS = "tests/kernels/test_kernels.py"
#: Checks that read what another has written.
NEEDS = {"imbalance": "demo"}


def stages(scratch: str) -> list[dict[str, list[str]]]:
    """The checks of a stage run side by side. Each is the arguments of `python -m`."""
    # Named, so that the other tests' imports are not needed here.
    gpu_tests = {
        str(p.relative_to(ROOT)) for p in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in p.read_text()
    }
    return [
        {
            "training": [*GPU_TESTS, *sorted(gpu_tests - {KERNEL_TESTS}), "-n", "3"],
            "demo": ["megatron_patches", "demo", "--out", f"{scratch}/demo"],
            "compile": ["benchmarks.step", "--warm-up"],
            "tune-liger": ["benchmarks.layers", "moe", "--shapes", "quick"],
        },
        {"step": ["benchmarks.step", "--slice"]},
        {"balancer": ["benchmarks.step", "--balancer"]},
        {"imbalance": ["benchmarks.imbalance", f"{scratch}/demo"]},
        {"layers": ["benchmarks.layers", "--shapes", "quick"]},
        {"kernels": [*GPU_TESTS, KERNEL_TESTS], "memory": ["benchmarks.memory", "top-10"]},
        {"nccl": [*PYTEST, "tests/training/test_one_card.py", "-n", "3", "-rP"]},
    ]


def chosen(names: list[str], scratch: str) -> list[dict[str, list[str]]]:
    """The stages with only these checks, and those that they need. No name means all."""
    wanted = {*names, *(NEEDS[name] for name in names if name in NEEDS)}
    kept = ({name: stage[name] for name in stage if name in wanted or not names} for stage in stages(scratch))
    return [stage for stage in kept if stage]


def run(name: str, command: list[str], out: Path) -> tuple[str, bool, float]:
    began = time.monotonic()
    with (out / f"{name}.log").open("w") as log:
        env = os.environ | {"IDBAL_TEST_GPU": "1", "PYTHONUNBUFFERED": "1"}
        done = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=env, stdout=log, stderr=log)
    return name, done.returncode == 0, time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", help="the checks to run; by default all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="where the logs go")
    parser.add_argument("--list", action="store_true", help="print the checks' commands, and run nothing")
    options = parser.parse_args()
    known = [name for stage in stages("") for name in stage]
    if unknown := [name for name in options.checks if name not in known]:
        parser.error(f"no such check: {', '.join(unknown)}. There are: {', '.join(known)}")
    if options.list:
        for stage in chosen(options.checks, "SCRATCH"):
            for name, command in stage.items():
                print(f"{name:10} python -m {shlex.join(command)}")
        return 0
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        parser.exit(1, "The GPU check needs a GPU that torch can use.\n")
    options.out.mkdir(parents=True, exist_ok=True)
    began, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        for stage in chosen(options.checks, scratch):
            for job in [pool.submit(run, name, command, options.out) for name, command in stage.items()]:
                name, passed, seconds = job.result()
                print(f"{name:10} {'passed' if passed else 'FAILED'} {seconds:4.0f} s", flush=True)
                failed += [name] * (not passed)
    print(f"{'total':10} {'FAILED' if failed else 'passed'} {time.monotonic() - began:4.0f} s")
    print(f"Tables and logs: {options.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
