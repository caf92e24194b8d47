"""What inter-document masking and a pad token add to a step of `tiny` on one CPU core.

python -m benchmarks.documents
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from megatron_patches import load_run
from megatron_patches.data.indexed import IndexedWriter

ROUNDS, STEPS = 3, 20
VOCABULARY, PAD, EOD = 1024, 1022, 1023
SETTINGS = {
    "plain": (),
    "masking": ("dataloader_inter_document_masking=true",),
    "pad token": (f"null_tokenizer_pad_id={PAD}",),
}


def step_seconds(length: int, flags: tuple[str, ...]) -> list[float]:
    chance = np.random.default_rng(0)
    ends = chance.integers(1, 2 * length, 200_000 // length).cumsum()
    tokens = chance.integers(1, PAD, ends[-1])
    tokens[ends - 1] = EOD
    with tempfile.TemporaryDirectory() as folder:
        writer = IndexedWriter(Path(folder, "data"), VOCABULARY)
        writer.add(tokens, ends)
        writer.finish()
        flags += (
            f"train_iters={STEPS}",
            "eval_iters=0",
            "tokenizer_type=NullTokenizer",
            f"vocab_size={VOCABULARY}",
        )
        command = [sys.executable, "-m", "megatron_patches", "train", "tiny", "device=cpu"]
        command += [f"data={folder}/data", f"run.dir={folder}/run", *(f"megatron.{flag}" for flag in flags)]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)
        return load_run(f"{folder}/run").step_seconds[2:].tolist()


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
