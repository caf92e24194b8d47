"""Decide which of the listed files hold documents, and check each one before any long work."""

import re
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from megatron_patches.data.blocks import BadRecord
from megatron_patches.data.compression import HEAD_BYTES, decompressed
from megatron_patches.data.formats import detect_format, split_name, without_compression
from megatron_patches.data.readers import Reader
from megatron_patches.data.sources import Source
from megatron_patches.errors import UserError

#: Files that describe a corpus, or that a tool left beside it. Names are in lower case.
_SIDE_FILE = re.compile(
    r"""
    (readme|licen[cs]e|copying|notice|citation|dataset_?card)
      (([._-][a-z]{2}([_-][a-z]{2,4})?)?\.(md|markdown|txt|rst|cff|html))?
    | (licen[cs]e|copying)[._-](mit|apache|bsd|l?gpl|cc-?(0|by[a-z-]*)|odc-by|lesser)[\d.v-]*(\.md|\.txt)?
    | (sha\d*|md5|b2|check)[_-]?sums?(\.(txt|json|asc|gpg))? | .*\.(sha\d*|md5)(sums?)?(\.txt)?
    | _(success|metadata|common_metadata|started_\d+|committed_\d+) | thumbs\.db | desktop\.ini
    | (dataset_infos?|dataset_dict|state|croissant)\.json | cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow
    | .*\.(crc|sig|lock|bak|orig|swp|idx|pyc|png|jpe?g|gif|webp|ico) | .*~
    """,
    re.VERBOSE,
)
_UNFINISHED = re.compile(r".*\.(part|partial|incomplete|crdownload|download|aria2|tmp)")
_CHECKSUMS = re.compile(rb"([0-9a-f]{32,128} [ *]\S[^\n]*\n)+")
SHOWN_NAMES = 5


def select_sources(groups: list[list[Source]], reader: Reader, say: Callable[[str], None]) -> list[Source]:
    """The files to read, each with its format. A pipe can be read only once, so it is checked then."""
    reader = replace(reader, block_bytes=HEAD_BYTES)
    listed = [source for group in groups for source in group]
    has_tables = any(split_name(source.file_name)[1] for source in listed)

    def check(source: Source) -> Source | None:
        if source.is_pipe:
            return source
        # `folder/*` names the README too, but so does a user who wants it read.
        may_be_stray = not source.is_named or (has_tables and len(listed) > 1)
        if may_be_stray and _SIDE_FILE.fullmatch(without_compression(source.file_name)):
            return None
        is_attempt = not source.is_named and "/_temporary/" in f"/{source.name}"  # of Spark or Hadoop
        if is_attempt or (may_be_stray and _UNFINISHED.fullmatch(source.file_name)):
            raise UserError(f"{source.name} looks unfinished. Complete it, or leave it out with --exclude.")
        try:
            return _checked(source, reader, may_be_stray)
        except UserError as error:
            hint = " If it is no part of the corpus, add --exclude; if it is plain text, --format text."
            raise UserError(f"{error}{hint * may_be_stray}") from None

    threads = 16 if any(source.fs for source in listed) and can_read_in_parallel(listed) else 1
    pool = ThreadPoolExecutor(threads)
    try:
        checked = [list((pool.map if threads > 1 else map)(check, group)) for group in groups]
    finally:
        pool.shutdown(cancel_futures=True)
    left_out = [
        source.name
        for group, results in zip(groups, checked, strict=True)
        for source, result in zip(group, results, strict=True)
        if result is None
    ]
    kept = [[source for source in group if source] for group in checked]
    for group in kept:
        _refuse_text_among_tables(group)
    sources = [source for group in kept for source in group]
    if left_out:
        say(f"Left out, as not part of the corpus: {_some(left_out)}")
    texts = [source for source in sources if source.format == "text" and source.is_named and len(listed) > 1]
    if odd := [source.name for source in texts if has_tables or _SIDE_FILE.fullmatch(source.file_name)]:
        say(f"Read as one document each, since they were named: {_some(odd)}")
    if not sources:
        raise UserError("The input holds no text.")
    if reader.given_field and all(source.format == "text" for source in sources):
        raise UserError(
            f"--field {reader.field}: the input is plain text, which has no fields. See --format."
        )
    _refuse_copies(sources, reader)
    return sources


def can_read_in_parallel(sources: list[Source]) -> bool:
    """The members of an archive share one file position, and one program may feed pipes in turn."""
    return not any(source.is_pipe or "::" in source.name for source in sources)


def _checked(source: Source, reader: Reader, may_be_stray: bool) -> Source | None:
    with source.open(HEAD_BYTES) as file, decompressed(file, source.name) as stream:
        if may_be_stray and _CHECKSUMS.fullmatch(stream.head[: stream.head.rfind(b"\n") + 1]):
            return None
        source = replace(source, format=detect_format(source, stream, reader.field, reader.given_format))
        if source.format == "text" and (reader.skip_bad_records or b"\0" not in stream.head):
            return source
    texts, bad = _first_block(source, reader)
    # Skipping is for a record here and there, not for a file that has another field.
    if bad and not texts and (not reader.skip_bad_records or "--field" in bad[-1].problem):
        raise UserError(str(bad[0]))
    return source


def _first_block(source: Source, reader: Reader) -> tuple[list[str], list[BadRecord]]:
    bad: list[BadRecord] = []
    blocks: Any = reader.blocks(source)
    with closing(blocks):
        for block in blocks:
            if (texts := block.texts(bad)) or len(bad) >= 100:
                return texts, bad
    return [], bad


def _refuse_text_among_tables(group: list[Source]) -> None:
    """Refuse text files beside shards: either kind could be the corpus, and the other a stray."""
    texts = [source.name for source in group if source.format == "text" and source.size]
    tables = [source.name for source in group if source.format != "text"]
    if texts and tables:
        raise UserError(
            f"One input holds both files of records ({_some(tables)}) and plain text ({_some(texts)}). "
            "Leave one kind out with --exclude or a quoted glob, give each kind as an input of its own, "
            "or read every file as one document with --format text."
        )


def _refuse_copies(sources: list[Source], reader: Reader) -> None:
    """Refuse `a.jsonl` with an `a.jsonl.gz`, `a.parquet` or `a.jsonl.00`, anywhere, that starts the same."""
    by_stem = defaultdict(list)
    for source in sources:
        if not source.is_pipe:
            by_stem[split_name(source.file_name)[0]].append(source)
    for namesakes in by_stem.values():
        if len({re.sub(r"\d+|(?<=[._-]a)[a-z]{1,2}$", "", source.file_name) for source in namesakes}) < 2:
            continue  # the pieces of one file, at most
        starts: dict[str, Source] = {}
        for source in namesakes:
            start = next(filter(None, _first_block(source, reader)[0]), None)
            if start and (first := starts.setdefault(start, source)) is not source:
                raise UserError(
                    f"{source.name} looks like a copy of {first.name}, so its text would be read twice. "
                    "Leave one out with --exclude."
                )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - SHOWN_NAMES:,} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(names[:SHOWN_NAMES]) + more
