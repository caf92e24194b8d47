"""Join the parts into one data set. Each is removed once it is safe there, so the disk holds one copy."""

import os
from collections import Counter
from itertools import batched, takewhile

import msgspec
import numpy as np

from megatron_patches.data.indexed import IndexedWriter, written
from megatron_patches.data.manifest import PREFIX
from megatron_patches.data.parts import PartStore, Summary
from megatron_patches.formats import write_atomically

#: The draft is synced and its parts are removed this many times, which bounds the extra disk.
COMMITS = 32


def join_parts(store: PartStore, keys: list[str], vocab_size: int) -> tuple[IndexedWriter, list[Summary]]:
    """Append the parts after those that an earlier call has joined, up to a missing one."""
    pairs = takewhile(lambda pair: pair[0].key == pair[1], zip(store.joined(), keys, strict=False))
    joined = [summary for summary, _ in pairs]
    documents, tokens = sum(part.documents for part in joined), sum(part.tokens for part in joined)
    kept_documents, kept_tokens = written(store.draft / PREFIX, vocab_size)
    if kept_documents < documents or kept_tokens < tokens:  # the draft has been moved, purged or cut
        joined, documents, tokens = [], 0, 0
    write_atomically(store.join_log, _log_lines(joined))
    writer = IndexedWriter(store.draft / PREFIX, vocab_size, documents, tokens)
    uses = Counter(keys[len(joined) :])
    for path in list(store.parts.iterdir()):
        if path.name not in uses:
            path.unlink()
    for batch in batched(keys[len(joined) :], 1 + len(keys) // COMMITS):
        added = []
        for part in takewhile(bool, map(store.read_part, batch)):
            assert part
            writer.add(np.frombuffer(part.tokens, writer.dtype), np.frombuffer(part.ends, np.uint32))
            added.append(part.summary)
        writer.sync()
        with store.join_log.open("ab") as log:
            log.write(_log_lines(added))
            log.flush()
            os.fsync(log.fileno())
        joined += added
        for summary in added:
            uses[summary.key] -= 1
            if not uses[summary.key]:
                (store.parts / summary.key).unlink()
        if len(added) < len(batch):
            break
    return writer, joined


def _log_lines(summaries: list[Summary]) -> bytes:
    return msgspec.json.Encoder().encode_lines(summaries)
