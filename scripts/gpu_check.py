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
KERNEL_TESTS, FUSED_TESTS = "tests/kernels/test_kernels.py", "tests/kernels/test_fused.py"
#: Checks that read what another has written.
NEEDS = {"imbalance": "demo"}
#: Long checks, which run only if they are named.
ON_REQUEST = ("step-models", "all-balancers", "slice")


def stages(scratch: str, out: Path) -> list[dict[str, list[str]]]:
    """The checks of a stage run side by side. Each is the arguments of `python -m`."""
    # Named, so that the other tests' imports are not needed here.
    gpu_tests = {
        str(p.relative_to(ROOT)) for p in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in p.read_text()
    }
    # The benchmark takes an older release from the repository's history, which an image lacks.
    step = ["benchmarks.step", *([] if (ROOT / ".git").exists() else ["--older", "none"])]
    one_rank = ["--ranks", "1", "--micro-batches", "2", "--kernels", "auto", "megatron", "--older", "none"]
    return [
        {
            "training": [*GPU_TESTS, *sorted(gpu_tests - {KERNEL_TESTS, FUSED_TESTS}), "-n", "3"],
            "demo": ["megatron_patches", "demo", "--out", f"{scratch}/demo"],
            "compile": [*step, "--warm-up"],
            "tune-liger": ["benchmarks.layers", "moe", "--shapes", "quick"],
        },
        {"step": [*step, "--profile", str(out.absolute() / "profile")]},
        {"balancer": [*step, "--balancers", "adaptive"]},
        {"imbalance": ["benchmarks.imbalance", f"{scratch}/demo"]},
        {"layers": ["benchmarks.layers", "--shapes", "quick"]},
        {"kernels": [*GPU_TESTS, KERNEL_TESTS], "memory": ["benchmarks.memory", "top-10"]},
        {"nccl": [*PYTEST, "tests/training/test_one_card.py", "-n", "3", "-rP"]},
        {"fused": [*GPU_TESTS, FUSED_TESTS, "-n", "3", "-rs"]},
        {"memory-fused": ["benchmarks.memory", "batch-2", "batch-4", "kernels=fused"]},
        {"layers-fused": ["benchmarks.layers", "moe", "heads", "--shapes", "quick", "--fused"]},
        {"sublayers": ["benchmarks.sublayers"]},
        {"step-models": [step[0], "small-top10", "medium", "qwen3.5-35b-a3b", *step[1:]]},
        {"all-balancers": [*step, "--balancers"]},
        {"slice": [step[0], "slice", *one_rank]},
    ]


def chosen(names: list[str], scratch: str, out: Path) -> list[dict[str, list[str]]]:
    """The stages with only these checks, and those that they need."""
    wanted = {*names, *(NEEDS[name] for name in names if name in NEEDS)}
    kept = ({name: stage[name] for name in stage if name in wanted} for stage in stages(scratch, out))
    return [stage for stage in kept if stage]


def run(name: str, command: list[str], out: Path) -> tuple[str, bool, float]:
    began = time.monotonic()
    with (out / f"{name}.log").open("w") as log:
        env = os.environ | {"IDBAL_TEST_GPU": "1", "PYTHONUNBUFFERED": "1"}
        env.setdefault("IDBAL_CACHE_DIR", str(ROOT / "runs/compile-cache"))  # or each run compiles anew
        done = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=env, stdout=log, stderr=log)
    return name, done.returncode == 0, time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "checks", nargs="*", help=f"the checks to run; by default all but {', '.join(ON_REQUEST)}"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="where the logs go")
    parser.add_argument("--list", action="store_true", help="print the checks' commands, and run nothing")
    options = parser.parse_args()
    known = [name for stage in stages("", options.out) for name in stage]
    if unknown := [name for name in options.checks if name not in known]:
        parser.error(f"no such check: {', '.join(unknown)}. There are: {', '.join(known)}")
    names = options.checks or [name for name in known if options.list or name not in ON_REQUEST]
    if options.list:
        for stage in chosen(names, "SCRATCH", options.out):
            for name, command in stage.items():
                print(f"{name:13} python -m {shlex.join(command)}")
        return 0
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        parser.exit(1, "The GPU check needs a GPU that torch can use.\n")
    options.out.mkdir(parents=True, exist_ok=True)
    began, failed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        for stage in chosen(names, scratch, options.out):
            for job in [pool.submit(run, name, command, options.out) for name, command in stage.items()]:
                name, passed, seconds = job.result()
                print(f"{name:13} {'passed' if passed else 'FAILED'} {seconds:4.0f} s", flush=True)
                failed += [name] * (not passed)
    print(f"{'total':13} {'FAILED' if failed else 'passed'} {time.monotonic() - began:4.0f} s")
    print(f"Tables and logs: {options.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
