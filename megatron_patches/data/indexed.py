"""Megatron's .bin/.idx format, written in constant memory.

Megatron's own builder keeps Python lists with an entry for each document, and takes seconds to import.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.errors import UserError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 16


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype(_TYPES[_type_code(vocab_size)])


def _type_code(vocab_size: int) -> int:
    return 8 if vocab_size <= 1 << 16 else 4


def written(prefix: Path, vocab_size: int) -> tuple[int, int]:
    """How many documents and tokens an unfinished data set's files have room for."""
    data, index = (path.stat().st_size if path.exists() else 0 for path in _files(prefix))
    return (index - _HEADER.size) // 4, data // token_dtype(vocab_size).itemsize


def _files(prefix: Path) -> tuple[Path, Path]:
    return prefix.with_suffix(".bin"), prefix.with_suffix(".idx")


class IndexedWriter:
    """Each document is one sequence. It goes on after the first `documents` and `tokens` of the files."""

    def __init__(self, prefix: Path, vocab_size: int, documents: int = 0, tokens: int = 0) -> None:
        self.data, self.index = _files(prefix)
        self.type_code, self.dtype = _type_code(vocab_size), token_dtype(vocab_size)
        self.documents, self.tokens = documents, tokens
        for path, size in (
            (self.data, tokens * self.dtype.itemsize),
            (self.index, _HEADER.size + 4 * documents),
        ):
            path.touch()
            os.truncate(path, size)
        with self.data.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256")
        self._document_start = sum(int(lengths.sum()) for lengths in self._lengths())

    def add(self, tokens: NDArray[Any], ends: NDArray[Any]) -> None:
        """Append tokens, among which documents end at the offsets `ends`."""
        data = np.ascontiguousarray(tokens, self.dtype).data
        bounds = np.concatenate(([self._document_start], self.tokens + ends.astype(np.int64)))
        if len(ends) and np.diff(bounds).max() >= 2**31:
            raise UserError("A document has more than 2**31 tokens, Megatron's limit. Split its file.")
        for path, content in ((self.data, data), (self.index, np.diff(bounds).astype("<i4").data)):
            with path.open("ab") as file:
                file.write(content)
        self.digest.update(data)
        self._document_start = int(bounds[-1])
        self.tokens += len(tokens)
        self.documents += len(ends)

    def sync(self) -> None:
        for path in (self.data, self.index):
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def finish(self) -> None:
        """Write the header, and after the lengths each sequence's offset and each document's start."""
        with self.index.open("r+b") as index:
            index.write(_HEADER.pack(_MAGIC, 1, self.type_code, self.documents, self.documents + 1))
            index.seek(0, os.SEEK_END)
            reached = 0
            for lengths in self._lengths():
                ends = reached + lengths.cumsum()
                index.write(((ends - lengths) * self.dtype.itemsize).astype("<i8").tobytes())
                reached = int(ends[-1])
            for start in range(0, self.documents + 1, _CHUNK):
                index.write(np.arange(start, min(start + _CHUNK, self.documents + 1), dtype="<i8").tobytes())
        self.sync()

    def _lengths(self) -> Iterator[NDArray[np.int64]]:
        for start in range(0, self.documents, _CHUNK):
            count = min(_CHUNK, self.documents - start)
            yield np.fromfile(self.index, "<i4", count, offset=_HEADER.size + 4 * start).astype(np.int64)


def count_sequences(prefix: str) -> int:
    with Path(f"{prefix}.idx").open("rb") as file:
        return int(_HEADER.unpack(file.read(_HEADER.size))[3])


def read_tokens(prefix: str) -> NDArray[Any]:
    """All tokens of a data set, mapped and not loaded, once its two files are known to agree."""
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    with index.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size)
        magic, _, code, sequences, documents = _HEADER.unpack(header)
    if magic != _MAGIC or code not in _TYPES or not sequences:
        raise UserError(f"{index} is not the index of a Megatron token data set.")
    dtype = np.dtype(_TYPES[code])
    if index.stat().st_size < _HEADER.size + 12 * sequences + 8 * documents:
        raise UserError(f"{index} is cut short.")
    last_length = np.fromfile(index, "<i4", 1, offset=_HEADER.size + 4 * (sequences - 1))[0]
    last_offset = np.fromfile(index, "<i8", 1, offset=_HEADER.size + 12 * sequences - 8)[0]
    size = int(last_offset) + int(last_length) * dtype.itemsize
    if not data.exists() or not 0 < size <= data.stat().st_size:
        raise UserError(f"{data} is missing or cut short.")
    return np.memmap(data, dtype, mode="r", shape=size // dtype.itemsize)
