"""CPU time and peak memory of `idbal prepare`, beside the `tokenizers` library's own batch encoding.

python benchmarks/prepare.py CORPUS.jsonl --tokenizer tokenizer.json [--formats jsonl parquet] [--split]

Use real text: on copies of a small corpus, the fast encoder's cache of words would flatter it. The ids
of every run are compared with those of `tokenizers`, which is timed on texts that are in memory already.
That takes minutes; with --every N it gets only every Nth document.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megatron_patches.data.indexed import read_tokens

FORMATS = ("jsonl", "jsonl.zst", "jsonl.gz", "parquet")
#: Starts the command from a small process: Linux counts a parent's memory as its child's first peak.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)  # the workers too
sys.exit(status and 1)
"""


def read_documents(corpus: Path, split: bool) -> list[str]:
    with corpus.open("rb") as file:
        texts = (json.loads(line)["text"] for line in file)
        return [part for text in texts for part in (text.split("\n\n") if split else [text]) if part.strip()]


def write_corpus(path: Path, documents: list[str]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": documents}), path)
        return
    with pa.output_stream(path, compression="detect", buffer_size=1 << 20) as file:
        for text in documents:
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def time_prepare(source: Path, out: Path, options: list[str]) -> tuple[float, float]:
    """CPU seconds of all processes, and MiB of the largest."""
    command = [sys.executable, "-m", "megatron_patches", "prepare", source, "--out", out, *options]
    done = subprocess.run([sys.executable, "-c", MEASURE, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, memory = map(float, done.stdout.split())
    return seconds, memory


def time_library(
    encode: Callable[[list[str]], list], documents: list[str], end: np.ndarray
) -> tuple[float, str]:
    """CPU seconds inside `encode`, and a hash of the documents' ids."""
    seconds, digest = 0.0, hashlib.sha256()
    for batch in batched(documents, 1000):
        began = time.process_time()
        rows = encode(list(batch))
        seconds += time.process_time() - began
        for row in rows:
            digest.update(np.asarray(getattr(row, "ids", row), end.dtype).tobytes() + end.tobytes())
    return seconds, digest.hexdigest()


def hash_prepared(out: Path, every: int) -> tuple[str, np.ndarray]:
    """The same hash for a prepared folder, and its end token."""
    tokens, digest = read_tokens(str(out / "tokens")), hashlib.sha256()
    bounds = np.concatenate(([0], np.flatnonzero(tokens == tokens[-1]) + 1))
    for start, end in zip(bounds[:-1:every], bounds[1::every], strict=True):
        digest.update(tokens[start:end].tobytes())
    return digest.hexdigest(), np.array(tokens[-1])


def libraries(file: Path, peer: bool) -> Iterator[tuple[str, Callable[[list[str]], list]]]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.encode_special_tokens = True
    yield "tokenizers encode_batch", lambda texts: tokenizer.encode_batch(texts, add_special_tokens=False)
    if peer:
        import gigatoken

        yield "encode_batch_fast", lambda texts: tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        encode = gigatoken.Tokenizer(file).backend.encode
        yield "gigatoken alone", lambda texts: list(map(encode, texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSONL with a text field.")
    parser.add_argument("--tokenizer", required=True, help="A tokenizer.json or a Hugging Face name.")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--split", action="store_true", help="Make each paragraph a document.")
    parser.add_argument("--peers", action="store_true", help="Also time encode_batch_fast and gigatoken.")
    parser.add_argument("--every", type=int, default=1, help="Give the libraries every Nth document.")
    parser.add_argument("--workers", default="2")
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its cheapest in CPU time
    documents = read_documents(args.corpus, args.split)
    megabytes = sum(len(text.encode()) for text in documents) / 1e6
    print(f"{megabytes:,.0f} MB of text in {len(documents):,} documents", flush=True)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.formats:
            write_corpus(source := Path(folder, f"corpus.{name}"), documents)
            out, options = Path(folder, name), ["--tokenizer", args.tokenizer, "--workers", args.workers]
            seconds, memory = time_prepare(source, out, options)
            digest, end = hash_prepared(out, args.every)
            results[f"idbal prepare, {name} ({memory:.0f} MiB)"] = megabytes / seconds, digest
        sample, timed = documents[:: args.every], {}
        for name, encode in libraries(out / "tokenizer.json", args.peers):
            seconds, digest = time_library(encode, sample, end)
            timed[name] = sum(len(text.encode()) for text in sample) / 1e6 / seconds, digest
    baseline, expected = next(iter(timed.values()))
    for name, (speed, digest) in (timed | results).items():
        verdict = "the same ids" if digest == expected else "OTHER IDS"
        print(f"{name:38} {speed:6.1f} MB per CPU s {speed / baseline:5.1f}x  {verdict}")
    sys.exit(any(digest != expected for _, digest in results.values()))


if __name__ == "__main__":
    main()
