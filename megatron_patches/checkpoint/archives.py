"""Check the zip archives that `torch.save` writes. A `.distcp` file holds one for each chunk, end to end.

Each entry of an archive has a CRC-32, which torch computes in memory as it writes and never checks as it
reads. So the tensors of any checkpoint can be verified, and a save only has to hash the bytes around them.
"""

import hashlib
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

#: The bytes of a file from one offset up to another.
Span = tuple[int, int]

_BLOCK = 1 << 20
#: Hashing this much takes no longer than finding an archive's entries.
_SMALL = 1 << 16
#: An archive's last bytes: the zip64 locator with the offset of a 56-byte record, and the end record with
#: the central directory's size and offset.
_END = struct.Struct("<4s4xQ4x4s8xII2x")
_ZIP64_RECORD = 56
#: Of an entry's header, the lengths of the two fields that lie between it and the entry's data.
_HEADER = struct.Struct("<26xHH")


def first_changed(file: Path, archives: Iterable[Span]) -> Span | None:
    """The first of these archives that is not as it was written."""
    with file.open("rb", buffering=0) as stream:
        for span in archives:
            try:
                with zipfile.ZipFile(Window(stream.fileno(), span)) as archive:
                    if not archive.infolist() or archive.infolist()[0].header_offset:
                        return span
                    for entry in filter(_has_crc, archive.infolist()):
                        with archive.open(entry) as data:
                            while data.read(_BLOCK):  # the last read compares the CRC
                                pass
            except Exception as error:  # parsing changed bytes can raise nearly anything
                if isinstance(error, OSError) and error.errno:
                    raise  # the machine's fault
                return span
    return None


def digest(file: Path) -> str:
    """The SHA-256 of a file. Of a `.distcp` file it leaves out the tensors, but covers their CRCs."""
    hashed = hashlib.sha256()
    with file.open("rb", buffering=0) as stream:
        descriptor, size, position = stream.fileno(), file.stat().st_size, 0
        tensors = sorted(_tensors(descriptor, size)) if file.suffix == ".distcp" else []
        for start, end in (*tensors, (size, size)):
            for offset in range(position, min(start, size), _BLOCK):
                hashed.update(os.pread(descriptor, min(_BLOCK, start - offset), offset))
            position = end
    return hashed.hexdigest()


def data_offset(descriptor: int, archive: int, entry: zipfile.ZipInfo) -> int:
    """Where an entry's bytes start in the file, given where its archive does."""
    header = archive + entry.header_offset
    return int(header + _HEADER.size + sum(_HEADER.unpack(os.pread(descriptor, _HEADER.size, header))))


def _has_crc(entry: zipfile.ZipInfo) -> bool:
    """`torch.serialization.set_crc32_options(False)` leaves the field at zero."""
    return entry.CRC != 0


def _tensors(descriptor: int, end: int) -> Iterator[Span]:
    """Where the large entries' data lie. It walks back from the file's end, and so needs no index."""
    while (start := _start_of_archive(descriptor, end)) is not None:
        if end - start > _SMALL:
            try:
                entries = zipfile.ZipFile(Window(descriptor, (start, end))).infolist()
                for entry in (entry for entry in entries if entry.file_size > _SMALL and _has_crc(entry)):
                    if not start <= start + entry.header_offset < end:
                        return
                    data = data_offset(descriptor, start, entry)
                    yield data, data + entry.file_size
            except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
                return  # all the rest is hashed
        end = start


def _start_of_archive(descriptor: int, end: int) -> int | None:
    tail = os.pread(descriptor, _END.size, end - _END.size) if end >= _END.size else b""
    if len(tail) < _END.size:
        return None
    locator, record, signature, directory_size, directory = _END.unpack(tail)
    if locator == b"PK\x06\x07":
        length = record + _ZIP64_RECORD + _END.size
    else:
        length = directory + directory_size + 22
    return int(end - length) if signature == b"PK\x05\x06" and length <= end else None


class Window:
    """A span of an open file, as the file that `zipfile` or `torch.load` reads."""

    def __init__(self, descriptor: int, span: Span) -> None:
        self._descriptor, self._start, self._size, self._position = descriptor, span[0], span[1] - span[0], 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if not 0 <= position <= self._size:
            raise zipfile.BadZipFile("An offset lies outside the archive.")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        data = os.pread(self._descriptor, left if size < 0 else min(size, left), self._start + self._position)
        self._position += len(data)
        return data
