"""What inter-document masking and a pad token add to a step of `tiny` on one CPU core.

python -m benchmarks.documents
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.corpus import EOD, MASKING, PAD, PADS, write_corpus
from tests.support.training import train

ROUNDS, STEPS = 3, 20
SETTINGS = {"plain": (), "masking": (MASKING,), "pad token": (PADS,)}


class StepTimes:
    def on_train_start(self, context: Any) -> None:
        self.result: list[float] = []

    def on_train_step_start(self, context: Any) -> None:
        self.began = time.process_time()

    def on_train_step_end(self, context: Any) -> None:
        self.result.append(time.process_time() - self.began)


def step_seconds(length: int, flags: tuple[str, ...]) -> list[float]:
    chance = np.random.default_rng(0)
    lengths = chance.integers(1, 2 * length, 200_000 // length)
    documents = [[*chance.integers(1, PAD, n - 1), EOD] for n in lengths]
    with tempfile.TemporaryDirectory() as folder:
        data = write_corpus(Path(folder, "tokens"), documents)
        run = (f"megatron.train_iters={STEPS}", "megatron.eval_iters=0", "megatron.padded_vocab_size=1024")
        outcome = train(Path(folder, "run"), *data, *run, *flags, config="tiny", probe=StepTimes())
    return list(outcome.ok().results[0][2:])


def main() -> None:
    for length in (500, 16):
        times: dict[str, list[float]] = {name: [] for name in SETTINGS}
        for _ in range(ROUNDS):
            for name, flags in SETTINGS.items():
                times[name] += step_seconds(length, flags)
        medians = (f"{name} {1000 * statistics.median(each):.0f} ms" for name, each in times.items())
        print(f"Documents of {length} tokens on average: {', '.join(medians)}")


if __name__ == "__main__":
    main()
