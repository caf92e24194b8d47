"""Time `idbal compare` on twelve made-up runs of the paper's size, and on ten times the steps.

    python benchmarks/report.py [--keep report.html]

The targets: under 5 s and 10 MB at 30,000 steps, and at most ten times the time at 300,000. The
longer runs take 6 GB in the temporary folder. Their files are in the page cache when they are read.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from megatron_patches.formats import RUN
from megatron_patches.metrics.signals import ROUTER_SIGNALS, STEP_SIGNALS, table_fields
from megatron_patches.runs.store import FORMAT, Table

RUNS, ROUTERS, EXPERTS = 12, 21, 768
BALANCERS = ("aux_loss", "sign", "quantile", "id")
#: Signals that are only computed at an interval.
INTERVALS = {"bias_drift": 1000, "overridden_share": 100, "output_magnitude": 100}


def write_run(folder: Path, number: int, steps: int) -> None:
    folder.mkdir()
    random, fields = np.random.default_rng(number), table_fields(ROUTERS, EXPERTS)
    tables = {name: Table(folder, name, layout) for name, layout in fields.items()}
    records = np.zeros(steps, tables["steps"].dtype)
    records["step"] = np.arange(1, steps + 1)
    trend = (0.4 + 0.1 * (number % 4) + 8 * np.exp(-records["step"] * 40 / steps)).astype(np.float32)
    noise = 0.7 + 0.6 * random.random((steps, ROUTERS), np.float32)
    for name in STEP_SIGNALS:
        records[name] = trend * noise[:, 0]
    records["maxvio_floor"] = 0.025
    for name in ROUTER_SIGNALS:
        records[name] = trend[:, None] * noise
        records[name][records["step"] % INTERVALS.get(name, 1) > 0] = np.nan
    records["maxvio"][random.integers(steps), random.integers(ROUTERS)] = 50 + number
    records.tofile(tables["steps"].path)
    for step in range(steps // 300, steps + 1, steps // 300):
        counts = random.gamma(20, 800, (ROUTERS, EXPERTS))
        tables["loads"].append({"step": step, "counts": counts, "bias": 0})
    for record in records[999::1000]:
        tables["validation"].append({name: record[name] for name, *_ in fields["validation"]})
    info = {"format": FORMAT, "tables": fields, "experts": EXPERTS, "topk": 3, "layout": {}}
    info |= {"is_mtp": [False] * (ROUTERS - 1) + [True], "layers": [*range(1, ROUTERS), 1]}
    (folder / RUN.file).write_text(json.dumps(info))


def measure(root: Path, seeds: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and megabytes, with `seeds` runs for each setting."""
    folders = [root / f"run{number:02}" for number in range(RUNS)]
    for number, folder in enumerate(folders):
        settings = {"balancer": BALANCERS[number % 4], "megatron.lr": number // (4 * seeds)}
        info = json.loads((folder / RUN.file).read_text()) | {"settings": settings}
        info["settings"]["megatron.seed"] = number // 4 % seeds
        (folder / RUN.file).write_text(json.dumps(info))
    command = [sys.executable, "-m", "megatron_patches", "compare", *folders, "--out", root / "report.html"]
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return time.perf_counter() - began, cpu, (root / "report.html").stat().st_size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[30_000, 300_000])
    parser.add_argument("--keep", type=Path, help="Keep the last report here.")
    args = parser.parse_args()
    print(f"{'steps':>8} {'settings x seeds':>17} {'wall s':>7} {'CPU s':>6} {'MB':>5}")
    for steps in args.steps:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            for number in range(RUNS):
                write_run(root / f"run{number:02}", number, steps)
            for seeds in (1, 3):
                wall, cpu, size = measure(root, seeds)
                shape = f"{RUNS // seeds} x {seeds}"
                print(f"{steps:>8,} {shape:>17} {wall:>7.2f} {cpu:>6.2f} {size:>5.1f}", flush=True)
            if args.keep:
                shutil.copyfile(root / "report.html", args.keep)


if __name__ == "__main__":
    main()
