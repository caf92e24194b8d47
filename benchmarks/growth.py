"""The host's cost of recording a step, at the start of a run and after 300,000 steps (29 routers).

python benchmarks/growth.py
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.training.long_run import record, recorder_after

STEPS, ROUNDS = 300, 5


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
