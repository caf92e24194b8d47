"""Throughput and peak memory of `idbal prepare`, on 1, 10 and 30 copies of the built-in corpus.

python benchmarks/prepare.py [--copies 1 10 30] [--tokenizer NAME] [--workers 2]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megatron_patches.data.builtin import builtin_files


def measure(folder: Path, copies: int, options: list[str]) -> str:
    """Each paragraph is a document, so that anything kept for each document would show."""
    corpus, out = folder / "corpus.jsonl", folder / f"out-{copies}"
    with corpus.open("w") as file:
        for path in builtin_files() * copies:
            file.writelines(json.dumps({"text": text}) + "\n" for text in path.read_text().split("\n\n"))
    command = [sys.executable, "-m", "megatron_patches", "prepare", corpus, "--out", out, *options]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)  # covers the workers too
    if status:
        sys.exit("idbal prepare failed.")
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    manifest, megabytes = json.loads((out / "manifest.json").read_text()), corpus.stat().st_size / 1e6
    return (
        f"{megabytes:5.0f} MB {manifest['documents']:10,} documents {manifest['tokens']:12,} tokens "
        f"{wall:6.1f} s {cpu:6.1f} CPU s {megabytes / cpu:5.2f} MB per CPU s "
        f"{usage.ru_maxrss / 1024:5.0f} MiB in the largest process"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10, 30])
    parser.add_argument("--tokenizer", help="By default, each run trains one.")
    parser.add_argument("--workers", default="2")
    args = parser.parse_args()
    options = ["--workers", args.workers, *(["--tokenizer", args.tokenizer] if args.tokenizer else [])]
    for copies in args.copies:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(Path(folder), copies, options), flush=True)


if __name__ == "__main__":
    main()
