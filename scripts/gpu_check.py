#!/usr/bin/env python3
"""Run the GPU tests and benchmarks on one 80 GB card, and print a short table.

    python scripts/gpu_check.py [--out FOLDER] [CHECK]...

Needs the `gpu` and `dev` extras and liger-kernel. Most of the time goes into compiling kernels, so
the untimed checks run side by side; each timed one then has the card to itself.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTEST = ["pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = "tests/kernels/test_kernels.py"


def stages(scratch: str) -> list[dict[str, list[str]]]:
    """The checks of a stage run side by side. Each is the arguments of `python -m`."""
    # Named, so that the other tests' imports are not needed here.
    gpu_tests = {
        str(p.relative_to(ROOT)) for p in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in p.read_text()
    }
    return [
        {
            "training": [*PYTEST, *sorted(gpu_tests - {KERNEL_TESTS}), "-n", "3"],
            "demo": ["megatron_patches", "demo", "--out", f"{scratch}/demo"],
            "compile": ["benchmarks.step", "--warm-up"],
            "tune-liger": ["benchmarks.layers", "moe", "--shapes", "quick"],
        },
        {"step": ["benchmarks.step", "--slice"]},
        {"balancer": ["benchmarks.step", "--balancer"]},
        {"imbalance": ["benchmarks.imbalance", f"{scratch}/demo"]},
        {"layers": ["benchmarks.layers", "--shapes", "quick"]},
        {"kernels": [*PYTEST, KERNEL_TESTS], "memory": ["benchmarks.memory", "top-10"]},
    ]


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
    options = parser.parse_args()
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        parser.exit(1, "The GPU check needs a GPU that torch can use.\n")
    options.out.mkdir(parents=True, exist_ok=True)
    began, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        if unknown := set(options.checks) - {name for stage in stages(scratch) for name in stage}:
            parser.error(f"no such check: {', '.join(unknown)}")
        for stage in stages(scratch):
            wanted = [name for name in stage if name in (options.checks or stage)]
            for job in [pool.submit(run, name, stage[name], options.out) for name in wanted]:
                name, passed, seconds = job.result()
                print(f"{name:10} {'passed' if passed else 'FAILED'} {seconds:4.0f} s", flush=True)
                failed += [name] * (not passed)
    print(f"{'total':10} {'FAILED' if failed else 'passed'} {time.monotonic() - began:4.0f} s")
    print(f"Tables and logs: {options.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
