"""Read JSONL and text files, plain or gzipped, in blocks of whole lines."""

import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_patches.errors import UserError

BLOCK_CHARS = 1 << 18
MAX_LINE_CHARS = 1 << 26
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Block:
    path: Path
    first_line: int
    text: str
    is_last: bool
    #: Bytes of the file that reading this block consumed, for the progress bar.
    size: int

    def pieces(self, field: str) -> Iterator[tuple[str, bool]]:
        """The texts in this block, each with whether it ends a document.

        A JSONL line is a document; so is a whole text file.
        """
        self._require_utf8(self.text, self.first_line, "is not UTF-8 text")
        if (zero := self.text.find("\0")) >= 0:  # UTF-16 and binary files can be valid UTF-8
            raise self._error(
                self.first_line + self.text.count("\n", 0, zero), "is not UTF-8 text (a NUL byte)"
            )
        if not self.path.name.lower().removesuffix(".gz").endswith(_JSONL_SUFFIXES):
            self._refuse_misnamed_jsonl(field)
            is_blank_file = self.is_last and self.first_line == 1 and self.text.isspace()
            yield "" if is_blank_file else self.text, self.is_last
            return
        for number, line in enumerate(self.text.split("\n"), self.first_line):
            if line.strip():
                text = self._field(line, number, field)
                yield "" if text.isspace() else text, True

    def _refuse_misnamed_jsonl(self, field: str) -> None:
        """The model would learn its braces and escapes."""
        if self.first_line == 1 and self.text.startswith("{"):
            try:
                self._field(self.text.partition("\n")[0], 1, field)
            except UserError:
                return
            raise self._error(1, "is JSONL, but the file's name says plain text. End the name in .jsonl")

    def _field(self, line: str, number: int, field: str) -> str:
        try:
            record = json.loads(line.lstrip("\ufeff"))  # files joined with `cat` keep their BOMs
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deeply nested or too long a number")
            raise self._error(number, f"is not a JSON object on one line ({reason})") from None
        if not isinstance(record, dict):
            raise self._error(
                number, f"is a JSON {type(record).__name__}, not an object with a '{field}' field"
            )
        names = [field] if field in record else [name for name in record if name.lower() == field.lower()]
        if len(names) != 1:
            found = ", ".join(map(repr, list(record)[:8])) or "none"
            raise self._error(number, f"has no '{field}' field (its fields: {found}; see --field)")
        text = record[names[0]]
        if not isinstance(text, str | None):
            raise self._error(number, f"has a '{field}' that is not a string")
        self._require_utf8(text or "", number, "escapes half a Unicode character", count_lines=False)
        return text or ""

    def _require_utf8(self, text: str, line: int, problem: str, count_lines: bool = True) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self._error(line + count_lines * text.count("\n", 0, error.start), problem) from None

    def _error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {line}: this {problem}.")


def list_files(inputs: Iterable[Path]) -> list[Path]:
    """The files given, and those under the folders given, in name order and without hidden ones."""
    seen: dict[Path, Path] = {}

    def under(path: Path) -> Iterator[Path]:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if (real := path.resolve()) in seen:
            raise UserError(f"{path} would be read twice: it is also given as {seen[real]}.")
        seen[real] = path
        if path.is_dir():
            for child in sorted(path.iterdir()):
                yield from () if child.name.startswith(".") else under(child)
        elif path.is_file():
            yield path
        else:
            raise UserError(f"{path} is not a regular file. Save it to one first.")

    files = []
    for path in inputs:
        if not (found := list(under(path))):
            raise UserError(f"The folder {path} holds no files.")
        files += found
    return files


def read_blocks(path: Path) -> Iterator[Block]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    line, position = 1, 0
    try:
        # Bad bytes are let through here, so that `pieces` can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            ahead = file.read(1)
            while ahead:
                text = ahead + file.read(BLOCK_CHARS)
                rest = file.readline(MAX_LINE_CHARS)
                if len(rest) == MAX_LINE_CHARS:
                    number = line + text.count("\n")
                    raise UserError(
                        f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters."
                    )
                text, ahead = text + rest, file.read(1)
                reached = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                yield Block(path, line, text, not ahead, reached - position)
                line, position = line + text.count("\n"), reached
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}, after line {line - 1}: the gzip data is damaged ({error}).") from None
