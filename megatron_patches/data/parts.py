"""The finished work of an unfinished job.

A part holds the ids of a few megabytes of input, under a key that hashes that input and the settings. So a
part is never stale: other input has another key. A listing holds the keys of some files, under a key that
hashes their sizes and times, so that files that are finished need not be read again.
"""

import hashlib
import os
import uuid
import zlib
from pathlib import Path
from typing import Any

import msgspec

from megatron_patches.data.blocks import BadRecord


class Summary(msgspec.Struct):
    key: str
    documents: int
    empty_documents: int
    tokens: int
    characters: int
    lost_characters: int
    bad_records: list[BadRecord]


class Part(msgspec.Struct):
    summary: Summary
    tokens: bytes
    #: As uint32, the offset after each document that ends here.
    ends: bytes


def key_of(*contents: bytes) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.hexdigest()[:32]


class PartStore:
    """The finished parts of a job. Several machines can write to it at once."""

    def __init__(self, work: Path) -> None:
        self.parts, self.listings, self.draft = work / "parts", work / "listings", work / "draft"
        #: The summaries of the parts that are in the draft already, and so no longer here.
        self.join_log = work / "joined"
        for folder in (self.parts, self.listings, self.draft):
            folder.mkdir(exist_ok=True)

    def joined(self) -> list[Summary]:
        summaries = []
        for line in self.join_log.read_bytes().splitlines() if self.join_log.exists() else ():
            try:
                summaries.append(msgspec.json.decode(line, type=Summary))
            except msgspec.DecodeError:  # cut short by a kill
                break
        return summaries

    def finished_keys(self) -> set[str]:
        return {path.name for path in self.parts.iterdir()} | {summary.key for summary in self.joined()}

    def write_part(self, part: Part) -> None:
        _write(self.parts / part.summary.key, part)

    def read_part(self, key: str) -> Part | None:
        return _read(self.parts / key, Part)

    def write_listing(self, key: str, part_keys: list[str]) -> None:
        _write(self.listings / key, part_keys)

    def read_listing(self, key: str) -> list[str] | None:
        return _read(self.listings / key, list[str])


def _write(path: Path, value: Any) -> None:
    data, draft = msgspec.msgpack.encode(value), path.with_name(f"{uuid.uuid4().hex}.partial")
    with draft.open("wb") as file:
        file.write(zlib.crc32(data).to_bytes(4))
        file.write(data)
    draft.replace(path)


def _read(path: Path, kind: Any) -> Any:
    """Read a file; None if it is missing or damaged. A damaged one is removed, to be made again."""
    if not os.path.lexists(path):
        return None
    data = memoryview(path.read_bytes())
    if len(data) > 4 and zlib.crc32(data[4:]).to_bytes(4) == data[:4]:
        return msgspec.msgpack.decode(data[4:], type=kind)
    path.unlink(missing_ok=True)
    return None
