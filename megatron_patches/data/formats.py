"""Tell a file's format from its name and its first bytes."""

import json
import re
from codecs import BOM_UTF8

from megatron_patches.data.blocks import find_field
from megatron_patches.data.compression import SUFFIXES, Stream
from megatron_patches.data.sources import Source
from megatron_patches.errors import UserError

FORMATS = ("jsonl", "csv", "tsv", "parquet", "arrow", "text")
_BY_SUFFIX = {
    **dict.fromkeys(("jsonl", "ndjson", "json", "jsonlines"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather"), "arrow"),
    "csv": "csv",
    "tsv": "tsv",
}
#: A stem, a format's suffix, and what `split` or a sharded writer put after it.
_NAME = re.compile(rf"(.*?)\.({'|'.join(_BY_SUFFIX)})([._-]?(?:part[._-]?)?\d[\d_.of-]*|[._-]a[a-z]{{1,2}})?")
_BY_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_LFS_POINTER = b"version https://git-lfs."


def without_compression(file_name: str) -> str:
    stem, dot, suffix = file_name.rpartition(".")
    return stem if dot + suffix in SUFFIXES else file_name


def split_name(file_name: str) -> tuple[str, str | None]:
    """The stem, and the format that the name gives: `a.jsonl.00.gz` is `a` and `jsonl`."""
    name = without_compression(file_name)
    return (match[1], _BY_SUFFIX[match[2]]) if (match := _NAME.fullmatch(name)) else (name, None)


def detect_format(source: Source, stream: Stream, field: str, given: str | None) -> str:
    """Refuses what would otherwise become one document of braces, commas or binary noise."""
    head, (stem, named) = stream.head.removeprefix(BOM_UTF8), split_name(source.file_name)
    if head.startswith(_LFS_POINTER):
        raise UserError(f"{source.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if not stream.head and not stream.compression and source.file_name.endswith(SUFFIXES):
        raise UserError(f"{source.name} is empty, so it was cut short. Copy or download it again.")
    by_magic = next((kind for magic, kind in _BY_MAGIC.items() if head.startswith(magic)), None)
    kind = given or by_magic or named
    if kind in ("parquet", "arrow"):
        return kind
    if head.startswith(b"PK\3\4") or head[257:262] == b"ustar":
        scheme = "zip" if head.startswith(b"PK") else "tar"
        raise UserError(
            f"{source.name} is an archive. Unpack it, or read it as '{scheme}://::{source.name}'."
        )
    if kind in ("jsonl", "csv", "tsv") and b"\0" in head[:4]:
        raise UserError(f"{source.name} is not UTF-8 text (it starts with NUL bytes, as UTF-16 does).")
    if kind:
        return kind
    lines = [line.decode(errors="replace") for line in head.lstrip().split(b"\n", 2)[:2]]
    says_nothing = source.is_pipe or not re.search(r"\.(?!txt$|dat$|data$|tab$)[a-z]\w*$", stem)
    if _is_json(lines, head, field, says_nothing):
        return "jsonl"
    cells = [cell.strip('" \r') for cell in re.split(r"[,;\t]", lines[0])]
    is_header = len(cells) > 1 and all(re.fullmatch(r"[\w.:-]*", cell) for cell in cells)
    if says_nothing and is_header and find_field(cells, field) is not None:
        raise UserError(f"{source.name} starts like a table. Add --format csv, tsv or text.")
    return "text"


def _is_json(lines: list[str], head: bytes, field: str, name_says_nothing: bool) -> bool:
    records = [_json_object(line) for line in lines]
    if records[0] is not None:
        return find_field(list(records[0]), field) is not None or (len(lines) > 1 and records[1] is not None)
    # An array of objects, a first record that is longer than the head, or a damaged one.
    has_field = re.search(rb'"%b"\s*:' % re.escape(field.encode()), head, re.IGNORECASE)
    is_endless = len(lines) == 1 and len(head) > 1 << 15
    return name_says_nothing and bool(re.match(rb'\s*(\[\s*)?\{\s*"', head) and (has_field or is_endless))


def _json_object(line: str) -> dict[str, object] | None:
    try:
        return dict(json.loads(line)) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return None
