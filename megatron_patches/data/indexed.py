"""Megatron's .bin/.idx format, written in constant memory.

Megatron's own builder keeps Python lists with an entry for each document, and takes seconds to import.
"""

import hashlib
import shutil
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.errors import UserError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 1 << 16


class IndexedWriter:
    """Each document is one sequence."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        self.prefix = prefix
        self.type_code = 8 if vocab_size <= 1 << 16 else 4
        self.dtype = np.dtype(_TYPES[self.type_code])
        self.documents = self.tokens = 0
        self.digest = hashlib.sha256()
        self._document_start = 0

    def add(self, tokens: NDArray[Any], ends: NDArray[Any]) -> None:
        """Append tokens, among which documents end at the offsets `ends`."""
        data = tokens.astype(self.dtype, copy=False).tobytes()
        bounds = np.concatenate(([self._document_start], self.tokens + ends)).astype("<i8")
        if len(ends) and np.diff(bounds).max() >= 2**31:
            raise UserError("A document has more than 2**31 tokens, Megatron's limit. Split its file.")
        self._append(".bin", data)
        self._append(".lengths", np.diff(bounds).astype("<i4").tobytes())
        self._append(".offsets", (bounds[:-1] * self.dtype.itemsize).tobytes())
        self.digest.update(data)
        self._document_start = int(bounds[-1])
        self.tokens += len(tokens)
        self.documents += len(ends)

    def finish(self) -> None:
        with self.prefix.with_suffix(".idx").open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, self.type_code, self.documents, self.documents + 1))
            for column in map(self.prefix.with_suffix, (".lengths", ".offsets")):
                with column.open("rb") as file:
                    shutil.copyfileobj(file, index)
                column.unlink()
            for start in range(0, self.documents + 1, _CHUNK):
                index.write(np.arange(start, min(start + _CHUNK, self.documents + 1), dtype="<i8").tobytes())

    def _append(self, suffix: str, data: bytes) -> None:
        with self.prefix.with_suffix(suffix).open("ab") as file:
            file.write(data)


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
