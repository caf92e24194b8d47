"""What checksums add to a save, and how long verifying takes, in real jobs on CPU ranks.

python benchmarks/checkpoints.py [--ranks 2] [--saves 5] [--folder DIR]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

#: `tiny`, and two layers of it with experts of Small's size. Their chunks are Small's too.
MODELS = {
    "tiny": [],
    "wide": [
        "hidden_size=1024",
        "moe_ffn_hidden_size=384",
        "num_experts=24",
        "num_layers=2",
        "linear_attention_freq=2",
        "mtp_num_layers=null",
    ],
}
SETTINGS = [
    "seq_length=16",
    "micro_batch_size=1",
    "lr_warmup_iters=0",
    "eval_iters=0",
    "use_distributed_optimizer=true",
    "save_interval=1",
    "save_retain_interval=1000",
]


def measure(model: str, saves: int, folder: str) -> None:
    """One rank. Times are this rank's wall and CPU time; the ranks wait for each other in each part."""
    from megatron_patches.config import load_config
    from megatron_patches.train.launch import train

    times, ranks = defaultdict(list), int(os.environ["WORLD_SIZE"])

    def timed(name, function):
        def call(*args, **kwargs):
            began = time.perf_counter(), time.process_time()
            result = function(*args, **kwargs)
            times[name].append((time.perf_counter() - began[0], time.process_time() - began[1]))
            return result

        return call

    def callbacks():
        from megatron.core.dist_checkpointing.validation import save_integrity_manifest
        from megatron.training import training
        from megatron.training.callbacks import Callback

        from megatron_patches.checkpoint import checksums, collective, find, verify

        training.save_checkpoint = timed("a save, with checksums", training.save_checkpoint)
        checksums.write = timed("checksums", checksums.write)

        class Report(Callback):
            def on_train_end(self, context):
                last = find.newest_first(Path(folder, "checkpoints"))[0]
                for _ in range(3):
                    assert timed("verifying, from the page cache", verify.damage)(last) is None
                timed("Megatron's verify_integrity, a save", collective.on_last_rank)(
                    lambda: save_integrity_manifest(last)
                )
                everyone = collective.gather(dict(times))
                collective.on_last_rank(lambda: report(model, last, everyone))

        return [Report()]

    flags = [
        *MODELS[model],
        *SETTINGS,
        f"train_iters={saves}",
        f"global_batch_size={ranks}",
        f"expert_model_parallel_size={ranks}",
    ]
    train(
        load_config("tiny", [f"run.dir={folder}", "device=cpu", *(f"megatron.{flag}" for flag in flags)]),
        callbacks,
    )


def report(model: str, checkpoint: Path, everyone: list[dict]) -> None:
    rows = {}
    for name in everyone[0]:
        calls = list(zip(*(rank[name] for rank in everyone), strict=True))
        rows[name] = [
            statistics.median(total(rank[i] for rank in call) for call in calls)
            for i, total in enumerate((max, sum))
        ]
    size = sum(file.stat().st_size for file in checkpoint.iterdir())
    lines = [f"{model}: {size / 1e6:,.0f} MB on {len(everyone)} rank(s); median wall and total CPU time"]
    lines += [
        f"  {name:<38}{wall * 1e3:>9,.1f} ms{cpu * 1e3:>9,.1f} ms" for name, (wall, cpu) in rows.items()
    ]
    shares = [
        ours / (whole - ours)
        for ours, whole in zip(rows["checksums"], rows["a save, with checksums"], strict=True)
    ]
    lines.append(f"  {'checksums add':<38}{shares[0]:>12.1%}{shares[1]:>12.1%}")
    Path(checkpoint.parents[1], "result.txt").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure; by default, the temporary folder")
    parser.add_argument("--model", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:
        return measure(options.model, options.saves, options.folder)
    for model in MODELS:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                f"--nproc-per-node={options.ranks}",
            ]
            own = [__file__, f"--model={model}", f"--saves={options.saves}", f"--folder={folder}"]
            subprocess.run([*torchrun, *own], check=True, stdout=subprocess.DEVNULL)
            print(Path(folder, "result.txt").read_text(), flush=True)


if __name__ == "__main__":
    main()
