"""Kill a training run at random moments, resume it each time, and compare it with an unbroken run.

python -m tests.soak [--kills 50] [--seed 0]
"""

import argparse
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from megatron_patches import load_run
from tests.support import oracles
from tests.support.ranks import Ranks
from tests.support.training import EP
from tests.training.nano import start, train

SETTINGS = (
    *("megatron.use_distributed_optimizer=true", "megatron.train_iters=10000", "megatron.eval_interval=3"),
    "megatron.save_retain_interval=10",
)
LAYOUTS = {1: (), 2: (EP,)}
PATIENCE_SECONDS = 300


def wait_for(job: Ranks, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        alive = all(process.is_alive() for process in job.processes)
        assert alive and time.monotonic() < deadline, f"The job did not resume:\n{job.output()}"
        time.sleep(0.003)


def modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def kill_once(folder: Path, ranks: int, rng: random.Random, pace: dict[str, float]) -> str:
    """Returns where the kill landed. `pace` holds the last start-up's duration, so that any machine fits."""
    began, job = time.monotonic(), start(folder, *SETTINGS, *LAYOUTS[ranks], ranks=ranks)
    aim = rng.choices(["start-up", "anywhere", "save"], [1, 2, 2])[0] if pace else "anywhere"
    if aim == "start-up":
        time.sleep(rng.uniform(0, pace["start-up"]))
    else:
        wait_for(job, lambda: "\nstep " in job.output())
        pace["start-up"] = time.monotonic() - began
        if aim == "save":
            before = modified(folder / "checkpoints")
            wait_for(job, lambda: modified(folder / "checkpoints") != before)
        time.sleep(rng.uniform(0, pace["start-up"] * (0.3 if aim == "save" else 1.2)))
    assert all(process.is_alive() for process in job.processes), f"The job failed:\n{job.output()}"
    trained = "\nstep " in job.output()
    victims = rng.sample(job.processes, rng.randint(1, ranks))
    for process in victims:
        process.kill()
    # A survivor must stop by itself. Only until the ranks have met is that the launcher's job.
    outcome = job.wait(timeout=60, kill_others=not trained)
    assert set(outcome.codes) <= {-signal.SIGKILL, 1}, outcome.output
    if not trained:
        return "start-up"
    root = folder / "checkpoints"
    newest, tracker = max(root.glob("iter_*"), default=None), root / "latest_checkpointed_iteration.txt"
    announced = int(tracker.read_text() or 0) if tracker.exists() else 0
    return "a save" if newest and newest != oracles.checkpoint(folder, announced) else "a step"


def soak(scratch: Path, ranks: int, kills: int, rng: random.Random) -> Counter[str]:
    folder, unbroken = scratch / f"killed{ranks}", scratch / f"unbroken{ranks}"
    places: Counter[str] = Counter()
    pace: dict[str, float] = {}
    for kill in range(1, kills + 1):
        place = kill_once(folder, ranks, rng, pace)
        places[place] += 1
        print(f"{ranks} rank(s), kill {kill}/{kills}: in {place}", flush=True)
    last = int(load_run(folder).steps.max(initial=0)) + 2
    for run in (folder, unbroken):
        train(run, *SETTINGS, *LAYOUTS[ranks], f"megatron.exit_interval={last}", ranks=ranks).ok()
    oracles.assert_same_records(folder, unbroken)
    oracles.assert_same_checkpoint(folder, unbroken, last)
    print(f"{ranks} rank(s): all {last} steps and the last checkpoint equal the unbroken run's, bit for bit.")
    return places


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="Half on one rank, half on two.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.kills < 2:
        parser.error("--kills must be at least 2")
    os.environ["OMP_NUM_THREADS"] = "1"
    rng = random.Random(args.seed)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "warm-up"), "megatron.train_iters=1").ok()  # starts the fork server
        places = soak(Path(scratch), 1, args.kills - args.kills // 2, rng)
        places += soak(Path(scratch), 2, args.kills // 2, rng)
    where = ", ".join(f"{count} in {place}" for place, count in places.most_common())
    print(f"Survived {places.total()} of {args.kills} kills: {where}.")


if __name__ == "__main__":
    main()
