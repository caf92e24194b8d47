"""Group the sources into units of work, and share the units among machines."""

import re
import zlib
from dataclasses import dataclass

from megatron_patches.data.sources import Source
from megatron_patches.errors import UserError

#: Small files are read together, up to this size and about this many.
UNIT_BYTES, UNIT_FILES = 1 << 22, 512


@dataclass(frozen=True)
class Share:
    """Of the chunks of these sources, every `stride`th from the `first`."""

    sources: list[Source]
    first: int = 0
    stride: int = 1


def parse_task(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--task takes I/N with I from 0 to N - 1, as in 0/8; got '{text}'.")
    return int(match[1]), int(match[2])


def shares_of(sources: list[Source], task: int, tasks: int) -> list[Share]:
    """A task's equal stretch of the corpus's bytes. A file that covers several stretches is dealt out."""
    units, shares, start = _units(sources), [], 0
    sizes = [sum(source.size + 1 for source in unit) for unit in units]
    total = sum(sizes)
    for unit, size in zip(units, sizes, strict=True):
        first = start * tasks // total
        start += size
        end = max(first + 1, start * tasks // total)
        if first <= task < end:
            shares.append(Share(unit, task - first, end - first))
    return shares


def _units(sources: list[Source]) -> list[list[Source]]:
    """Group the sources into units of work.

    Some units end after a name, not a size, so that a changed file regroups only its neighbours.
    """
    units: list[list[Source]] = []
    size = UNIT_BYTES
    for source in sources:
        own = UNIT_BYTES if source.is_pipe else source.size
        if size + own >= UNIT_BYTES:
            units.append([])
            size = 0
        units[-1].append(source)
        size += own if zlib.crc32(source.name.encode(errors="replace")) % UNIT_FILES else UNIT_BYTES
    return units
