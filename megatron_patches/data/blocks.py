"""A block is a stretch of one input, cheap to cut and to send. A worker turns it into texts."""

import io
import json
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from megatron_patches.errors import UserError

#: The largest line, CSV field, JSON array, or stretch of a text file without a place to cut it.
MAX_RECORD_BYTES = 1 << 28


class BadRecord(msgspec.Struct):
    file: str
    #: Such as "line 7" or "row 7".
    place: str
    problem: str

    def __str__(self) -> str:
        return f"{self.file}, {self.place}: this {self.problem}."

    def error(self) -> UserError:
        return UserError(
            f"{self} Repair it, or add --skip-bad-records; the same command then keeps its finished work."
        )


class Lines(msgspec.Struct, tag=True):
    """JSON objects, one a line."""

    file: str
    unit: str
    first: int
    field: str
    data: bytes

    def texts(self, bad: list[BadRecord]) -> list[str]:
        texts: list[str] = []
        decode = _field_decoder(self.field)
        for number, line in enumerate(io.BytesIO(self.data), self.first):
            try:
                texts.append(decode(line).text or "")
            except (ValueError, RecursionError, msgspec.DecodeError):
                try:
                    if line.removeprefix(BOM_UTF8).strip():
                        texts.append(_parse_line(line.rstrip(), self.field))
                except ValueError as problem:
                    bad.append(BadRecord(self.file, f"{self.unit} {number}", str(problem)))
        return texts


class Rows(msgspec.Struct, tag=True):
    """The values of a column, end to end. `offsets` and `numbers` are int64 arrays."""

    file: str
    unit: str
    numbers: bytes
    offsets: bytes
    data: bytes

    def texts(self, bad: list[BadRecord]) -> list[str]:
        texts, data = [], self.data
        for row, (start, end) in enumerate(pairwise(np.frombuffer(self.offsets, np.int64).tolist())):
            try:
                texts.append(data[start:end].decode())
            except UnicodeDecodeError:
                number = np.frombuffer(self.numbers, np.int64)[row]
                bad.append(BadRecord(self.file, f"{self.unit} {number}", "is not UTF-8 text"))
        return texts


class Text(msgspec.Struct, tag=True):
    """A text file, or a piece of a long one. `data` starts with `context` characters of the piece before."""

    data: str
    context: int = 0
    is_last: bool = True

    def texts(self, bad: list[BadRecord]) -> list[str]:
        return [self.data]


class Unreadable(msgspec.Struct, tag=True):
    """A record that its reader already knows to be bad."""

    record: BadRecord
    data: bytes = b""

    def texts(self, bad: list[BadRecord]) -> list[str]:
        bad.append(self.record)
        return []


Block = Lines | Rows | Text | Unreadable


def find_field(names: Sequence[str], field: str) -> int | None:
    """The position of the one name that is `field`, or else that is `field` in another letter case."""
    found = [index for index, name in enumerate(names) if name == field] or [
        index for index, name in enumerate(names) if name.strip().lower() == field.lower()
    ]
    return found[0] if len(found) == 1 else None


def no_field(names: Sequence[str], field: str, kind: str) -> str:
    found = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    several = sum(name.strip().lower() == field.lower() for name in names) > 1
    return f"has {'more than one' if several else 'no'} '{field}' {kind} (its {kind}s: {found}; see --field)"


@cache
def _field_decoder(field: str) -> Callable[[bytes], Any]:
    """Builds nothing of a record but its text."""
    fields: Any = [("text", str | None)]
    record = msgspec.defstruct("Record", fields, rename={"text": field}, gc=False)
    return msgspec.json.Decoder(record).decode


def _parse_line(line: bytes, field: str) -> str:
    """Takes what Python's `json` writes, NaN too, or says what is wrong."""
    try:
        record = json.loads(line.decode("utf-8-sig", "surrogateescape"))  # `cat` keeps each file's BOM
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deeply nested or too long a number")
        raise ValueError(f"is not a JSON object on one line ({reason})") from None
    if not isinstance(record, dict):
        raise ValueError(f"is a JSON {type(record).__name__}, not an object with a '{field}' field")
    if (index := find_field(names := list(record), field)) is None:
        raise ValueError(no_field(names, field, "field"))
    if not isinstance(text := record[names[index]], str | None):
        raise ValueError(f"has a '{field}' that is not a string")
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        is_utf8 = line.decode(errors="ignore").encode() == line
        raise ValueError("escapes half a Unicode character" if is_utf8 else "is not UTF-8 text") from None
    return text or ""
