"""A worker process: turns a chunk of blocks into a part."""

import signal

import msgspec
import numpy as np

from megatron_patches.data.blocks import BadRecord, Block, Text
from megatron_patches.data.encoder import Encoder
from megatron_patches.data.indexed import token_dtype
from megatron_patches.data.parts import Part, PartStore, Summary
from megatron_patches.processes import die_with_parent

_job: tuple[Encoder, PartStore, bool]


def start(encoder: Encoder, store: PartStore, skip_bad_records: bool) -> None:
    global _job
    _job = (encoder, store, skip_bad_records)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent()


def write_part(key: str, chunk: bytes) -> Summary:
    """Encode blocks into one part.

    Only the first block can continue a text file, and only the last can leave one unfinished.
    """
    encoder, store, skip_bad_records = _job
    blocks = msgspec.msgpack.decode(chunk, type=list[Block])
    texts: list[str] = []
    bad: list[BadRecord] = []
    empty = 0
    for block in blocks:
        found = block.texts(bad)
        is_piece = isinstance(block, Text) and (block.context or not block.is_last)
        kept = found if is_piece else [text for text in found if text and not text.isspace()]
        texts += kept
        empty += len(found) - len(kept)
    if bad and not skip_bad_records:
        raise bad[0].error()
    encoded, first, last = encoder.encode(texts), blocks[0], blocks[-1]
    tokens, ends = encoded.tokens, encoded.ends
    if isinstance(first, Text) and first.context:
        before = len(encoder.tokenizer.encode(first.data[: first.context]))
        tokens, ends = tokens[before:], ends - before
    if isinstance(last, Text) and not last.is_last:
        tokens, ends = tokens[:-1], ends[:-1]
    summary = Summary(key, len(ends), empty, len(tokens), sum(map(len, texts)), encoded.lost, bad)
    dtype = token_dtype(encoder.tokenizer.vocab_size)
    store.write_part(Part(summary, tokens.astype(dtype).tobytes(), ends.astype(np.uint32).tobytes()))
    return summary
