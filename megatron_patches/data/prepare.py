"""`idbal prepare`: tokenise text in parallel into a folder that `data:` can name."""

import hashlib
import json
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.data.indexed import IndexedWriter
from megatron_patches.data.sources import BLOCK_CHARS, Block, list_files, read_blocks
from megatron_patches.data.tokenizer import Tokenizer, load_tokenizer, train_tokenizer
from megatron_patches.errors import UserError
from megatron_patches.processes import die_with_parent
from megatron_patches.runs.store import INFO_FILE, read_info
from megatron_patches.staging import staged_folder

FORMAT = 1
MANIFEST_FILE = "manifest.json"
PREFIX = "tokens"
DEFAULT_VOCABULARY = 8192
#: Characters that a new tokenizer is trained on, for each token of its vocabulary.
SAMPLE_CHARS_A_TOKEN = 512
SAMPLED_FILES = 256
#: A tokenizer with a larger share of unknown tokens does not fit; judged from the millionth token on.
MAX_UNKNOWN_SHARE = 0.1

_worker: tuple[Tokenizer, str]


def prepare(
    inputs: list[Path],
    out: Path,
    tokenizer: str | None = None,
    *,
    vocab_size: int = DEFAULT_VOCABULARY,
    field: str = "text",
    eod_token: str | None = None,
    workers: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Write the data set and return its manifest. The result does not depend on `workers`."""
    files = list_files(inputs)
    workers = workers or len(os.sched_getaffinity(0))
    done, total = 0, sum(path.stat().st_size for path in files)
    with staged_folder(out) as folder:
        progress(done, total)
        if tokenizer is None:
            codec = train_tokenizer(_sample(files, field, SAMPLE_CHARS_A_TOKEN * vocab_size), vocab_size)
        else:
            codec = _load_with_its_end_token(tokenizer, eod_token)
        writer, empty, unknown = IndexedWriter(folder / PREFIX, codec.vocab_size), 0, 0
        for tokens, ends, skipped, size in _encode_in_order(files, codec, field, workers):
            writer.add(tokens, ends)
            empty, done = empty + skipped, done + size
            unknown += int(np.count_nonzero(tokens == codec.unknown_id))
            unknown -= len(ends) * (codec.eod_id == codec.unknown_id)
            if unknown > MAX_UNKNOWN_SHARE * writer.tokens and (writer.tokens >= 10**6 or done == total):
                raise UserError(
                    f"The tokenizer {tokenizer} does not fit the data: {unknown / writer.tokens:.0%} of the "
                    "tokens are its unknown token. Choose one for this language, or none to train one."
                )
            progress(done, total)
        if writer.documents == 0:
            raise UserError("The input holds no text.")
        writer.finish()
        manifest = {
            "format": FORMAT,
            "documents": writer.documents,
            "empty_documents": empty,
            "tokens": writer.tokens,
            "sha256": writer.digest.hexdigest(),
            "tokenizer": {
                "file": codec.file_name,
                "vocab_size": codec.vocab_size,
                "eod_id": codec.eod_id,
                "sha256": hashlib.sha256(codec.file_bytes).hexdigest(),
            },
        }
        (folder / codec.file_name).write_bytes(codec.file_bytes)
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))
    return manifest


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST_FILE).read_bytes())
        version = manifest["format"]
        if version == FORMAT:
            itemgetter("sha256", "tokens")(manifest)
            itemgetter("file", "vocab_size", "eod_id", "sha256")(manifest["tokenizer"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / MANIFEST_FILE} is damaged or is not ours.") from None
    if version != FORMAT:
        raise UserError(f"{folder} has format {version}, and this release reads format {FORMAT}.")
    return manifest


def _load_with_its_end_token(source: str, eod_token: str | None) -> Tokenizer:
    """A prepared folder and a run folder say which token ended their documents."""
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path
    recorded = None
    if not eod_token and (folder / f"{PREFIX}.idx").is_file() and (folder / MANIFEST_FILE).is_file():
        recorded = read_manifest(folder)["tokenizer"]
    elif not eod_token and (folder / INFO_FILE).is_file():
        recorded = read_info(folder).get("tokenizer")
    if recorded and path in (folder, folder / recorded["file"]):
        return load_tokenizer(str(folder / recorded["file"]), recorded["eod_id"])
    return load_tokenizer(source, eod_token)


def _sample(files: list[Path], field: str, chars: int) -> Iterator[str]:
    """About `chars` characters: equal shares from the start of evenly spaced files, then more files."""
    stride = -(-len(files) // SAMPLED_FILES)
    share = chars // len(files[::stride]) + 1
    for path in chain.from_iterable(files[start::stride] for start in range(stride)):
        left = share
        for text, _ in chain.from_iterable(block.pieces(field) for block in read_blocks(path)):
            yield (taken := text[:left])
            left, chars = left - len(taken), chars - len(taken)
            if left <= 0:
                break
        if chars <= 0:
            return


def _encode_in_order(files: list[Path], codec: Tokenizer, field: str, workers: int) -> Iterator[Any]:
    """Keeps only two tasks a worker in flight, so memory does not grow with the input."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (codec, field))
    try:
        submitted = (pool.submit(_encode, task) for task in _tasks(files))
        in_flight: deque[Future[Any]] = deque(islice(submitted, 2 * workers))
        while in_flight:
            in_flight.extend(islice(submitted, 1))
            yield in_flight.popleft().result()
    except BrokenProcessPool:
        raise UserError("A worker was killed, probably for lack of memory. Try fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _tasks(files: list[Path]) -> Iterator[list[Block]]:
    task: list[Block] = []
    chars = 0
    for block in chain.from_iterable(map(read_blocks, files)):
        task.append(block)
        chars += len(block.text)
        if chars >= BLOCK_CHARS:
            yield task
            task, chars = [], 0
    yield task


def _start_worker(codec: Tokenizer, field: str) -> None:
    global _worker
    _worker = (codec, field)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent()


def _encode(task: list[Block]) -> tuple[NDArray[Any], NDArray[Any], int, int]:
    codec, field = _worker
    tokens: list[int] = []
    ends, empty = [], 0
    for block in task:
        for text, ends_document in block.pieces(field):
            if not text:
                empty += 1
                continue
            tokens += codec.encode(text)
            if ends_document:
                tokens.append(codec.eod_id)
                ends.append(len(tokens))
    return np.array(tokens, np.int32), np.array(ends, np.int64), empty, sum(block.size for block in task)
