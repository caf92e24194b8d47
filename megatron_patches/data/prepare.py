"""`idbal prepare`: tokenise a corpus into a folder that `data:` can name."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from megatron_patches.atomic_dir import require_free, work_folder
from megatron_patches.data.corpus import select_sources
from megatron_patches.data.encoder import Encoder, Mismatch
from megatron_patches.data.fingerprint import fingerprint
from megatron_patches.data.formats import FORMATS
from megatron_patches.data.indexed import IndexedWriter
from megatron_patches.data.join import join_parts
from megatron_patches.data.manifest import PREFIX, SKIPPED_FILE
from megatron_patches.data.parts import PartStore, Summary
from megatron_patches.data.readers import Reader
from megatron_patches.data.recorded import load_with_its_record
from megatron_patches.data.shares import shares_of
from megatron_patches.data.sources import Source, list_sources, temporary_copy
from megatron_patches.data.tokenise import Tokenising
from megatron_patches.data.tokenizer import Tokenizer
from megatron_patches.data.train_tokenizer import require_trainable, sample_text, train_tokenizer
from megatron_patches.errors import UserError, unknown
from megatron_patches.formats import PREPARED, write_atomically

DEFAULT_VOCABULARY = 8192
#: The input of one part, and so the most that a kill costs each worker.
CHUNK_BYTES = 1 << 22
#: A tokenizer that loses more of the text does not fit. A long job is judged from this many characters on.
MAX_LOST_SHARE, JUDGED_CHARS = 0.1, 1 << 25
SHOWN_BAD_RECORDS, ANNOUNCED_PARTS = 5, 1000
#: In the work folder, it tells every machine to leave the fast encoder alone.
_MISMATCH_FILE = "mismatch"


class _Misfit(UserError):
    """The tokenizer has made nothing of the text, so a short job's parts are not worth keeping."""


def prepare(
    inputs: Iterable[str | Path],
    out: Path,
    tokenizer: str | Tokenizer | None = None,
    *,
    vocab_size: int = DEFAULT_VOCABULARY,
    field: str | None = None,
    format: str | None = None,
    exclude: Sequence[str] = (),
    eod_token: str | None = None,
    skip_bad_records: bool = False,
    workers: int | None = None,
    task: tuple[int, int] | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    say: Callable[[str], None] = print,
) -> dict[str, Any]:
    """Write the data set and return its manifest, which depends on the documents and the tokenizer alone.

    With `task=(i, n)`, only tokenise share i of n, for a later call without `task` to join. That and
    `dry_run`, which only checks, return an empty manifest.
    """
    require_free(out)
    if format not in (None, *FORMATS):
        raise unknown("format", str(format), FORMATS)
    codec = load_with_its_record(tokenizer, eod_token) if isinstance(tokenizer, str) else tokenizer
    if codec is None:
        require_trainable(vocab_size)
    reader = Reader(CHUNK_BYTES, field, format, skip_bad_records)
    logs = Path(f"{out}.logs")  # where scripts/slurm/prepare.sh writes, which can be inside an input
    sources = select_sources(list_sources(inputs, exclude, logs), reader, say)
    if task and (pipe := next((source for source in sources if source.is_pipe), None)):
        raise UserError(f"--task: machines cannot share {pipe.name}, a pipe. Give files or URLs.")
    if dry_run:
        kinds = Counter(source.format or "pipe" for source in sources)
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        say(f"Files to read: {counts}; {sum(source.size for source in sources) / 1e6:,.1f} MB as stored.")
        say(f"Encoder: {Encoder(codec).name if codec else 'sentencepiece, with a new tokenizer'}.")
        return {}
    with work_folder(out, shared=bool(task)) as work, ExitStack() as stack:
        store = PartStore(work)
        try:
            if codec is None:
                sources = [_rereadable(source, work, stack) for source in sources]
                codec = train_tokenizer([sample_text(sources, reader, vocab_size)], vocab_size)
            reader, workers = replace(reader, encode=codec.encode), workers or len(os.sched_getaffinity(0))
            while True:
                keys = _tokenise(sources, task, work, reader, codec, workers, progress, say)
                if task and keys is not None:
                    return {}
                if keys is not None:
                    if len(keys) >= ANNOUNCED_PARTS:
                        say(f"Joining {len(keys):,} parts.")
                    writer, summaries = join_parts(store, keys, codec.vocab_size)
                    if len(summaries) == len(keys):
                        break
                if any(source.is_pipe for source in sources):
                    raise UserError("Some of the pipe must be read again. Run the same command once more.")
            manifest = _finish(store.draft, writer, summaries, codec, skip_bad_records, say)
        except BaseException as error:
            worthless = JUDGED_CHARS // CHUNK_BYTES if isinstance(error, _Misfit) else 0
            if not task and len(store.finished_keys()) <= worthless:
                shutil.rmtree(work, ignore_errors=True)
            raise
        store.draft.rename(out.resolve())
        shutil.rmtree(work, ignore_errors=True)
    return manifest


def _tokenise(
    sources: list[Source],
    task: tuple[int, int] | None,
    work: Path,
    reader: Reader,
    codec: Tokenizer,
    workers: int,
    progress: Callable[[int, int], None],
    say: Callable[[str], None],
) -> list[str] | None:
    """The parts' keys, or None if all must be made again, without the fast encoder."""
    totals: Counter[str] = Counter()

    def judge(part: Summary) -> None:
        totals.update(characters=part.characters, lost=part.lost_characters)
        if totals["characters"] >= JUDGED_CHARS:
            _require_fit(totals["lost"], totals["characters"])

    encoder = Encoder(codec, may_be_fast=not (work / _MISMATCH_FILE).exists())
    tokenising = Tokenising(PartStore(work), reader, encoder, workers, progress, judge)
    try:
        keys = tokenising.run(shares_of(sources, *(task or (0, 1))))
    except Mismatch:
        (work / _MISMATCH_FILE).touch()
        say("The fast encoder gave other ids than `tokenizers`. Starting again with `tokenizers` alone.")
        return None
    if tokenising.reused:
        say(f"Kept {tokenising.reused:,} finished parts of {len(keys):,}.")
    return keys


def _require_fit(lost: int, characters: int) -> None:
    if lost > MAX_LOST_SHARE * characters:
        raise _Misfit(
            f"The tokenizer does not fit the data: it has no token for {lost / characters:.0%} of the text. "
            "Choose one for this language, or none to train one."
        )


def _finish(
    draft: Path,
    writer: IndexedWriter,
    parts: list[Summary],
    codec: Tokenizer,
    skip_bad_records: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    bad = [record for part in parts for record in part.bad_records]
    if bad and not skip_bad_records:  # an earlier job had the option
        raise bad[0].error()
    if writer.documents == 0:
        raise _Misfit(f"The input holds no text. {bad[0] if bad else ''}".strip())
    lost, characters = sum(part.lost_characters for part in parts), sum(part.characters for part in parts)
    _require_fit(lost, characters)
    if lost:
        say(f"The tokenizer has no token for {lost:,} characters, {lost / characters:.2%} of the text.")
    for record in bad[:SHOWN_BAD_RECORDS]:
        say(f"Skipped {record}")
    writer.finish()
    manifest = {
        "documents": writer.documents,
        "empty_documents": sum(part.empty_documents for part in parts),
        "skipped_records": len(bad),
        "tokens": writer.tokens,
        "sha256": writer.digest.hexdigest(),
        "fingerprint": fingerprint(draft / PREFIX),
        "tokenizer": codec.record(),
    }
    for path in set(draft.iterdir()) - {writer.data, writer.index}:  # of a job with other settings
        path.unlink()
    if bad:
        write_atomically(draft / SKIPPED_FILE, msgspec.json.Encoder().encode_lines(bad))
    write_atomically(draft / codec.file_name, codec.file_bytes)
    return PREPARED.write(draft, manifest)


def _rereadable(source: Source, work: Path, stack: ExitStack) -> Source:
    """Save a pipe to a file, because training a tokenizer reads the input once more."""
    if not source.is_pipe:
        return source
    with source.open() as file:
        copy = stack.enter_context(temporary_copy(file, work))
    size = os.fstat(copy.fileno()).st_size
    return replace(source, path=f"/proc/self/fd/{copy.fileno()}", size=size, is_pipe=False)
