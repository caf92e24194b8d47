"""Read gzip, zstd, xz and bzip2 streams, which are known by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from megatron_patches.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
#: How much of a file's start tells what it holds.
HEAD_BYTES = 1 << 16
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a frame to skip
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    # The largest window, as `zstd --long=31` writes.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
}


class Stream(io.BufferedReader):
    """A file's content. `head` is its start, and `stored` counts the bytes read before decompression."""

    head: bytes
    compression: str | None
    stored: "_Filling"


class _Filling(io.RawIOBase):
    """Fills each buffer, though a pipe or a server gives a little at a time."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self.count = read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (data := self._read(len(buffer) - filled)):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        self.count += filled
        return filled


class _Frames:
    """Decompresses frame after frame. `bz2.open` and `lzma.open` take a damaged frame for the file's end."""

    def __init__(self, file: IO[bytes], new: Callable[[], Any]) -> None:
        self._file, self._new, self._frame = file, new, new()

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._frame.eof:
                data = self._frame.unused_data.lstrip(b"\0")  # xz allows padding
                while not data:
                    if not (data := self._file.read(HEAD_BYTES)):
                        return b""
                    data = data.lstrip(b"\0")
                self._frame = self._new()
            elif self._frame.needs_input and not (data := self._file.read(HEAD_BYTES)):
                raise EOFError("it is cut short")
            try:
                if content := self._frame.decompress(data, size):
                    return content
            except (OSError, lzma.LZMAError, zstd.ZstdError) as error:
                raise EOFError(error) from None


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[Stream]:
    stored = _Filling(file.read)
    stream = Stream(stored, HEAD_BYTES)
    head = stream.peek(HEAD_BYTES)
    kind = next((kind for kind, magic in _MAGIC.items() if re.match(magic, head)), None)
    try:
        if kind:
            frames = (
                gzip.GzipFile(fileobj=stream) if kind == "gzip" else _Frames(stream, _DECOMPRESSORS[kind])
            )
            stream = Stream(_Filling(frames.read), HEAD_BYTES)
        stream.head, stream.compression, stream.stored = stream.peek(HEAD_BYTES), kind, stored
        yield stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{name}: the {kind} data is damaged ({error}). Copy or download it again.") from None
