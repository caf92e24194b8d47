"""The host's cost of recording a step, at the start of a run and after 300,000 steps (29 routers).

python benchmarks/growth.py
"""

import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from megatron_patches.balancers import IDBalancer
from megatron_patches.config import build_config
from megatron_patches.loggers.console import Progress
from megatron_patches.loggers.recorder import Recorder
from megatron_patches.metrics.alarms import Alarms
from megatron_patches.metrics.signals import Monitor, table_fields
from megatron_patches.runs.folder import RunFolder
from megatron_patches.runs.store import Table
from megatron_patches.tallies import TALLIES

ROUTERS, EXPERTS = 29, 768
STEPS, ROUNDS = 300, 5


def open_folder(path, **settings):
    return RunFolder(build_config({"run": {"dir": str(path)}}).to_tree(), settings, {})


def recorder_after(path, steps):
    """A recorder for the paper's largest model, resumed after `steps`. Its history is a sparse file."""
    folder = open_folder(path)
    table = Table(path, "steps", table_fields(ROUTERS, EXPERTS)["steps"])
    table.path.touch()
    os.truncate(table.path, (steps - 1) * table.dtype.itemsize)
    table.append({"step": steps, "tokens": 0, "assignments": 0, "skipped": False})
    routers = {"is_mtp": [False] * 28 + [True], "layers": [*range(1, 29), 1], "experts": EXPERTS, "topk": 10}
    monitor = Monitor(10, 8, 1000, Monitor.fresh_memory(np.zeros((ROUTERS, EXPERTS), np.float32)))
    alarms = Alarms(routers, IDBalancer(), 1000)
    return Recorder(folder, routers, steps, monitor, alarms, [Progress(io.StringIO(), 10**6)])


def record(recorder, steps):
    rng = np.random.default_rng(0)
    sums_RX = np.zeros((ROUTERS, EXPERTS + len(TALLIES)), np.int64)
    sums_RX[:, :EXPERTS] = rng.poisson(54_000, (ROUTERS, EXPERTS))
    for step in steps:
        values = {"step": step, "skipped": False, "tokens": step, "step_seconds": 1.0, "lm_loss": 2.0}
        recorder.step(values, sums_RX, np.zeros((ROUTERS, EXPERTS), np.float32))
    recorder.flush()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        recorders = {steps: recorder_after(Path(scratch, str(steps)), steps) for steps in (100, 300_000)}
        seconds: dict[int, list[float]] = {history: [] for history in recorders}
        for done in range(0, ROUNDS * STEPS, STEPS):
            for history, recorder in recorders.items():
                began = time.process_time()
                record(recorder, range(history + done + 1, history + done + STEPS + 1))
                seconds[history].append((time.process_time() - began) / STEPS)
    for history, rounds in seconds.items():
        print(f"after {history:>7,} steps: {sorted(rounds)[ROUNDS // 2] * 1e3:.2f} ms of CPU time a step")


if __name__ == "__main__":
    main()
