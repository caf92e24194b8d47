"""Read a part of a checkpoint's chunk. torch's reader loads all of it: perhaps a layer's experts."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_patches.checkpoint.archives import Span, Window, data_offset

_BLOCK_BYTES = 1 << 25


def read_into(target: Tensor, file: Path, archive: Span, offsets: Sequence[int]) -> None:
    """Fill `target` with the part of the chunk that starts at `offsets`."""
    with file.open("rb", buffering=0) as stream:
        window: Any = Window(stream.fileno(), archive)
        layout = torch.load(window, map_location="meta", weights_only=True)
        (entry,) = (entry for entry in zipfile.ZipFile(window).infolist() if "/data/" in entry.filename)
        part = layout[tuple(slice(at, at + size) for at, size in zip(offsets, target.shape, strict=True))]
        _copy(target, part, stream.fileno(), data_offset(stream.fileno(), archive[0], entry))


def _copy(target: Tensor, part: Tensor, descriptor: int, start: int) -> None:
    """`part` has no data, but says where its numbers lie after `start`."""
    reaches = [(size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True)]
    if (size := (1 + sum(reaches)) * part.itemsize) > _BLOCK_BYTES:
        axis = reaches.index(max(reaches))
        for halves in zip(target.chunk(2, axis), part.chunk(2, axis), strict=True):
            _copy(*halves, descriptor, start)
        return
    block = torch.empty(size, dtype=torch.uint8)
    if (
        os.preadv(descriptor, [block.numpy().data], start + int(part.storage_offset()) * part.itemsize)
        != size
    ):
        raise EOFError("The file is cut short.")
    target.copy_(block.view(part.dtype).as_strided(part.shape, part.stride()))
