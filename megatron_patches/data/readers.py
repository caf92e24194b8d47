"""Cut a source into blocks, in constant memory."""

import csv
import io
import json
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np

from megatron_patches.data import blocks
from megatron_patches.data.blocks import BadRecord, Block, Lines, Rows, Text, Unreadable, find_field, no_field
from megatron_patches.data.compression import Stream, decompressed
from megatron_patches.data.formats import detect_format
from megatron_patches.data.pieces import CONTEXT_CHARS, Encode, find_cut
from megatron_patches.data.sources import Source
from megatron_patches.errors import UserError


@dataclass(frozen=True)
class Reader:
    block_bytes: int
    #: The field or column that holds the text; None for `text`, where a source has any.
    given_field: str | None = None
    given_format: str | None = None
    skip_bad_records: bool = False
    #: Decides where a long text file can be cut. Without it, anywhere.
    encode: Encode | None = None

    @property
    def field(self) -> str:
        return self.given_field or "text"

    def blocks(self, source: Source, reached: Callable[[int], None] = lambda stored: None) -> Iterator[Block]:
        """Read a source block by block. `reached` is told how many of the source's bytes have been read."""
        # A text file is one document, so it can only be skipped before any piece of it is used.
        if self.skip_bad_records and source.format == "text" and (bad := self._first_problem(source)):
            yield Unreadable(bad)
            return
        with source.open(self.block_bytes) as file, decompressed(file, source.name) as stream:
            kind = source.format or detect_format(source, stream, self.field, self.given_format)
            if kind in ("parquet", "arrow"):
                from megatron_patches.data.tables import table_blocks

                yield from table_blocks(source, stream, kind, self.field, self.block_bytes, reached)
                return
            if kind == "text":
                if source.is_pipe and self.given_field:
                    raise UserError(f"--field {self.field}: {source.name} is plain text. See --format.")
                found = self._text(source, stream)
            elif kind != "jsonl":
                found = self._csv(source.name, stream, "\t,;|" if kind == "tsv" else ",;\t|")
            elif stream.head.removeprefix(BOM_UTF8).lstrip().startswith(b"["):
                found = self._json_array(source.name, stream)
            else:
                found = self._json_lines(source.name, stream)
            for block in found:
                reached(stream.stored.count)
                yield block

    def _json_lines(self, name: str, stream: Stream) -> Iterator[Block]:
        if stream.head.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0].strip() == b"{":
            raise UserError(
                f"{name} is pretty-printed JSON, with an object over several lines. "
                "Give JSONL, as `jq -c` writes it, or one array of objects."
            )
        line = 1
        while data := stream.read(self.block_bytes):
            rest = stream.readline(blocks.MAX_RECORD_BYTES)
            if len(rest) == blocks.MAX_RECORD_BYTES:
                raise _too_long(name, line + data.count(b"\n"))
            data += rest
            if b"\n" not in data:
                data = data.replace(b"}\r", b"}\n")  # the line ends of old Macs
            yield Lines(name, "line", line, self.field, data)
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))

    def _json_array(self, name: str, stream: Stream) -> Iterator[Block]:
        data = stream.read(blocks.MAX_RECORD_BYTES)
        if stream.peek(1):
            raise UserError(
                f"{name} is a JSON array of more than {blocks.MAX_RECORD_BYTES:,} bytes, the limit for "
                "that form. Convert it to JSONL, as `jq -c '.[]'` does."
            )
        try:
            items = json.loads(data.decode("utf-8-sig", "surrogateescape"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} starts as a JSON array, but is not one ({error}).") from None
        count = max(1, len(items) * self.block_bytes // len(data))
        for index, batch in enumerate(batched(items, count)):
            yield Lines(
                name, "item", 1 + index * count, self.field, "\n".join(map(json.dumps, batch)).encode()
            )

    def _csv(self, name: str, stream: Stream, delimiters: str) -> Iterator[Block]:
        csv.field_size_limit(blocks.MAX_RECORD_BYTES)
        # Bad bytes are let through here, so that a worker can name their row.
        file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
        above = 0
        while (top := file.readline(1 << 20)).isspace():
            above += 1
        if not top:
            return
        dialects: list[dict[str, Any]] = [
            {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in top} for delimiter in delimiters
        ]
        headers = [next(csv.reader([top], **dialect)) for dialect in dialects]
        fitting = [header for header in headers if find_field(header, self.field) is not None]
        header = max(fitting or headers, key=len)
        if (column := find_field(header, self.field)) is None:
            raise UserError(f"{name}, line {above + 1}: this {no_field(header, self.field, 'column')}.")
        values: list[bytes] = []
        numbers: list[int] = []
        size = 0
        for line, row, problem in _csv_rows(file, above + 2, dialects[headers.index(header)]):
            if row and len(row) == len(header):
                if row != header or len(header) == 1:  # files joined with `cat` repeat it
                    values.append(row[column].encode(errors="surrogateescape"))
                    numbers.append(line)
                    size += len(values[-1]) + 8
            elif row and "".join(row).strip():
                problem = f"has {len(row)} fields, and the header {len(header)}"
            if values and (problem or row is None or size >= self.block_bytes):
                offsets = np.cumsum([0, *map(len, values)]).tobytes()
                yield Rows(name, "line", np.array(numbers).tobytes(), offsets, b"".join(values))
                values, numbers, size = [], [], 0
            if problem:
                yield Unreadable(BadRecord(name, f"line {line}", problem))

    def _text(self, source: Source, stream: Stream) -> Iterator[Block]:
        pending, context = "", 0
        for text in self._decoded(source.name, stream):
            if isinstance(text, BadRecord):
                raise text.error() if source.format else UserError(str(text))
            start = len(pending)
            pending += text
            if start < self.block_bytes:
                continue
            if cut := find_cut(self.encode, pending, start) if self.encode else start:
                yield Text(pending[:cut], context, is_last=False)
                context = CONTEXT_CHARS if self.encode else 0
                pending = pending[cut - context :]
            elif start > blocks.MAX_RECORD_BYTES:
                raise UserError(
                    f"{source.name} has over {blocks.MAX_RECORD_BYTES:,} characters without a break "
                    "between tokens, which is the limit."
                )
        yield Text(pending, context)

    def _first_problem(self, source: Source) -> BadRecord | None:
        with source.open() as file, decompressed(file, source.name) as stream:
            return next((bad for bad in self._decoded(source.name, stream) if not isinstance(bad, str)), None)

    def _decoded(self, name: str, stream: Stream) -> Iterator[str | BadRecord]:
        line, file = 1, io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        while text := file.read(max(self.block_bytes // 4, 1)):
            try:
                text.encode()
                bad = text.find("\0")  # UTF-16 and binary files can be valid UTF-8
            except UnicodeEncodeError as error:
                bad = error.start
            if bad >= 0:
                yield BadRecord(name, f"line {line + text.count('\n', 0, bad)}", "is not UTF-8 text")
                return
            yield text
            line += text.count("\n")


def _csv_rows(
    file: Iterator[str], line: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str] | None, str | None]]:
    """Each row's line, and its fields or its problem; at the end, neither.

    An unclosed quote takes in the lines after its own. They are read again, so that they are not lost.
    """
    taken: list[str] = []
    again: deque[str] = deque()

    def lines() -> Iterator[str]:
        while text := again.popleft() if again else next(file, ""):
            taken.append(text)
            yield text

    while True:
        try:
            for row in csv.reader(lines(), strict=True, **dialect):
                yield line, row, None
                line += len(taken)
                taken.clear()
            break
        except csv.Error as error:
            yield line, None, f"has a misplaced or unclosed quote ({error}, in line {line + len(taken) - 1})"
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            line += 1
    yield line, None, None


def _too_long(name: str, line: int) -> UserError:
    return UserError(f"{name}, line {line}: longer than the limit of {blocks.MAX_RECORD_BYTES:,} bytes.")
