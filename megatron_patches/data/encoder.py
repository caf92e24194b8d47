"""Turn documents into ids: fast where that is safe, and checked against the tokenizer's own library."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.data.fast_bpe import SEPARATOR, FastBPE, Unsupported
from megatron_patches.data.pieces import find_cut, pieces
from megatron_patches.data.tokenizer import HUGGING_FACE_FILE, Tokenizer
from megatron_patches.errors import UserError

#: Bounds a library's memory. Beside the fast encoder, smaller pieces leave less text to the slow one.
PIECE_CHARS = 1 << 16
#: How much of each batch is also encoded by `tokenizers`, and how much of one document at most.
CHECKED_CHARS, CHECKED_CHARS_A_DOCUMENT = 1 << 13, 1 << 11


class Mismatch(Exception):
    """The fast encoder has failed, or has given other ids than `tokenizers`."""


@dataclass
class Encoded:
    #: The documents' ids, each followed by the end token.
    tokens: NDArray[Any]
    #: The offset after each end token.
    ends: NDArray[Any]
    #: Characters that the tokenizer has no token for.
    lost: int


class Encoder:
    def __init__(self, tokenizer: Tokenizer, may_be_fast: bool = True) -> None:
        self.tokenizer = tokenizer
        self.fast: FastBPE | None = None
        if may_be_fast and tokenizer.file_name == HUGGING_FACE_FILE:
            with suppress(Unsupported):
                self.fast = FastBPE(tokenizer.effective_bytes, tokenizer.vocab_size)

    @property
    def name(self) -> str:
        if self.fast:
            return "gigatoken, checked against tokenizers"
        return "tokenizers" if self.tokenizer.file_name == HUGGING_FACE_FILE else "sentencepiece"

    def encode(self, texts: list[str]) -> Encoded:
        if self.fast and texts:
            encoded = self._encode_batch(self.fast, texts)
        else:
            end, documents = np.array([self.tokenizer.eod_id], np.uint32), list(map(self._encode_one, texts))
            tokens = np.concatenate([end[:0], *(part for ids, _ in documents for part in (ids, end))])
            ends = np.cumsum([len(ids) + 1 for ids, _ in documents], dtype=np.int64)
            encoded = Encoded(tokens, ends, sum(lost for _, lost in documents))
        if np.count_nonzero(encoded.tokens == self.tokenizer.eod_id) != len(texts):
            raise UserError(
                f"The tokenizer needs its end token {self.tokenizer.eod_token!r} for ordinary text, which "
                "would end documents early. Choose another with --eod-token."
            )
        return encoded

    def _encode_batch(self, fast: FastBPE, texts: list[str]) -> Encoded:
        """One call for all texts, with those that it cannot be trusted on left empty and filled in after."""
        data = list(map(str.encode, texts))
        apart: list[int] = []
        if len(offsets := fast.distrusted(b"".join(data))):
            apart = np.unique(np.cumsum(list(map(len, data))).searchsorted(offsets, "right")).tolist()
        for index in apart:
            data[index] = b""
        tokens = _fast_ids(fast, SEPARATOR.encode().join([*data, b""]))
        ends, lost = np.flatnonzero(tokens == fast.separator_id), 0
        if len(ends) != len(texts):
            raise Mismatch
        if apart:
            between = np.split(tokens, ends[apart])
            parts = between[:1]
            for index, after in zip(apart, between[1:], strict=True):
                ids, own_lost = self._encode_one(texts[index])
                parts += [ids, after]
                lost += own_lost
            tokens = np.concatenate(parts)
            ends = np.flatnonzero(tokens == fast.separator_id)
        tokens[ends] = self.tokenizer.eod_id
        self._check_sample(texts, tokens, ends, sum(map(len, data)))
        return Encoded(tokens, ends + 1, lost)

    def _encode_one(self, text: str) -> tuple[NDArray[np.uint32], int]:
        parts, lost = [], 0
        for piece, context in pieces(self._quick_ids, text, PIECE_CHARS // 8 if self.fast else PIECE_CHARS):
            if self.fast and not len(self.fast.distrusted(data := piece.encode())):
                ids, own_lost = _fast_ids(self.fast, data), 0
            else:
                listed, own_lost = self.tokenizer.encode_counting_loss(piece)
                ids = np.array(listed, np.uint32)
                if own_lost and (end := self.tokenizer.eod_token) in piece:  # its brackets are not language
                    own_lost = self.tokenizer.encode_counting_loss(piece.replace(end, " "))[1]
            parts.append(ids[len(self.tokenizer.encode(piece[:context])) :] if context else ids)
            lost += own_lost
        return parts[0] if len(parts) == 1 else np.concatenate(parts), lost

    def _quick_ids(self, text: str) -> list[int]:
        if self.fast and not len(self.fast.distrusted(data := text.encode())):
            return _fast_ids(self.fast, data).tolist()
        return self.tokenizer.encode(text)

    def _check_sample(self, texts: list[str], tokens: NDArray[Any], ends: NDArray[Any], size: int) -> None:
        """Compares evenly spaced documents, or the start of each long one, as they will be written."""
        count = CHECKED_CHARS // min(CHECKED_CHARS_A_DOCUMENT, 16 + size // len(texts))
        for index in range(0, len(texts), -(-len(texts) // count)):
            text, ids = texts[index], tokens[ends[index - 1] + 1 if index else 0 : ends[index]]
            is_long = len(text) > 2 * CHECKED_CHARS_A_DOCUMENT
            cut = find_cut(self._quick_ids, text, CHECKED_CHARS_A_DOCUMENT) if is_long else None
            if cut or len(text) <= 4 * CHECKED_CHARS:
                expected = self.tokenizer.encode(text[:cut])
                if ids[: len(expected) if cut else None].tolist() != expected:
                    raise Mismatch


def _fast_ids(fast: FastBPE, data: bytes) -> NDArray[np.uint32]:
    try:
        return fast.encode(data)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise Mismatch from error
