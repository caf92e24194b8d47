"""What one micro-batch asks of a GPU, counted without one. It needs fla: `pip install fla-core==0.6.2`.

python -m benchmarks.budget                      # Small, with kernels=auto and kernels=fused
python -m benchmarks.budget medium kernels=fused --kernels     # with each part's kernels by name
python -m benchmarks.budget kernels=auto --tree ../older       # another checkout, of 0.3.0 or later

The model runs forward and backward on meta tensors, as one expert-parallel rank on an H100 in bf16, with
even loads, and without Transformer Engine, Apex or FlashQLA. The optimizer's step is not included.

launches   Triton kernels, kernels that Inductor schedules for compiled regions, collectives, and other
           operators. Each of those counts once, though a sort or attention's backward launches several.
waits      how often the host waits for the device; `idle` are the waits with nothing queued behind them
moved      an estimate: each kernel reads or writes each of its tensors once
saved      what the forward pass allocates and still holds at its end
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from benchmarks.budget.trace import trace

#: The counts of release 0.3.0 for `small-top3`, from `--tree` with `--json`.
BASELINE = Path(__file__).with_name("baseline.json")


def total(result):
    return sum(map(Counter, result["parts"].values()), Counter())


def show(title, result, baseline, by_kernel):
    def row(name, counts, tokens=result["tokens"]):
        launches, waits, idle, moved, saved = (
            counts.get(key, 0) for key in ("launches", "waits", "idle", "moved", "saved")
        )
        print(f"{name:<30}{launches:>9,}{waits:>7}{idle:>6}{moved / tokens / 1e3:>16,.0f}", end="")
        print(f"{saved / tokens / 1e3:>16,.0f}")

    print(f"\n{title}: {result['tokens']:,} tokens")
    print(f"{'':<30}{'launches':>9}{'waits':>7}{'idle':>6}{'moved kB/token':>16}{'saved kB/token':>16}")
    for part, counts in sorted(result["parts"].items()):
        row(part, counts)
        if by_kernel:
            kernels = Counter(result["kernels"].get(part, {})).most_common()
            print("    " + ", ".join(f"{count} {name}" for name, count in kernels))
    row("total", total(result))
    if baseline:
        row("release 0.3.0", total(baseline), baseline["tokens"])
    print(f"Graph breaks within compiled regions: {sum(result['breaks'].values())}")
    for reason, count in result["breaks"].items():
        print(f"    {count} x {reason.splitlines()[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="*", help="a config (small-top3), and KEY=VALUE")
    parser.add_argument("--kernels", action="store_true", help="list each part's kernels")
    parser.add_argument("--tree", type=Path, help="trace this checkout's megatron_patches")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each table")
    options = parser.parse_intermixed_args()
    if find_spec("fla") is None:
        parser.error("fla is missing: pip install fla-core==0.6.2")
    if options.tree and not (options.tree / "megatron_patches/train/adapt.py").exists():
        parser.error(f"{options.tree} is not a checkout of release 0.3.0 or later")
    arguments = options.arguments
    if not arguments or "=" in arguments[0]:
        arguments = ["small-top3", *arguments]
    others = [argument for argument in arguments if not argument.startswith("kernels=")]
    if others == arguments and not options.tree:
        # Megatron keeps its settings in globals, so each trace needs a process.
        for setting in ("kernels=auto", "kernels=fused"):
            command = [sys.executable, "-m", "benchmarks.budget", *sys.argv[1:], setting]
            if status := subprocess.run(command).returncode:
                sys.exit(status)
        return
    result = trace(arguments, options.tree)
    if options.json:
        print(json.dumps({key: result[key] for key in ("tokens", "parts", "breaks")}))
    else:
        baseline = json.loads(BASELINE.read_text()) if others == ["small-top3"] else None
        show(" ".join(arguments), result, baseline, options.kernels)


if __name__ == "__main__":
    main()
