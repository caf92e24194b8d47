"""Write a Megatron checkpoint of weights a tensor at a time, without a model or ranks.

The files are torch's distributed checkpoint. Its index gives each tensor's whole shape and its chunks, so any
layout can load it. `dcp.save` would hold all tensors of a file at once.
"""

import io
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from megatron_patches.checkpoint import checksums, find

#: A rank loads each chunk whole, even if it needs only a part.
CHUNK_BYTES, FILE_BYTES = 1 << 26, 1 << 32
#: Megatron's own state. From version 3 on, it leaves the rows of attention as they are.
_COMMON = {"checkpoint_version": 3.0, "iteration": 0, "content_metadata": {"singleton_local_shards": False}}


class Part(NamedTuple):
    """`tensor` is `whole[place]`, of the tensor with this key and shape."""

    key: str
    shape: tuple[int, ...]
    place: tuple[int, ...]
    tensor: Tensor


def write_release(root: Path, parts: Iterable[Part], run_config: Any) -> Path:
    """Write the checkpoint that Megatron loads from `root`, and return its folder."""
    from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    (folder := root / find.RELEASE).mkdir(parents=True)
    common = ShardedObject("common_state", None, (1,), (0,)).unique_key
    entries: dict[str, Any] = {common: dcp.BytesStorageMetadata()}
    items = chain([(MetadataIndex(common), [_COMMON])], _chunks(parts, entries))
    results, number = [], 0
    while first := next(items, None):
        with (folder / (name := f"__0_{number}.distcp")).open("wb") as file:
            for index, content in chain([first], items):
                torch.save(content, archive := io.BytesIO())  # torch would hide why a write has failed
                start, size = file.tell(), file.write(archive.getbuffer())
                results.append(WriteResult(index, size, _StorageInfo(name, start, size)))
                if file.tell() >= FILE_BYTES:
                    break
            file.flush()
            os.fsync(file.fileno())
        number += 1
    dcp.FileSystemWriter(folder).finish(dcp.Metadata(entries), [results])
    save_config(CheckpointingConfig("torch_dist"), str(folder))
    run_config.to_yaml(str(folder / "run_config.yaml"))
    checksums.write(folder)
    (root / find.TRACKER).write_text(find.RELEASE)
    return folder


def _chunks(parts: Iterable[Part], entries: dict[str, Any]) -> Iterator[tuple[MetadataIndex, Any]]:
    """Cut the parts along their first axis, and list each chunk in `entries`."""
    for key, shape, place, tensor in parts:
        empty = dcp.TensorStorageMetadata(TensorProperties(tensor.dtype), torch.Size(shape), [])
        entry, rows = entries.setdefault(key, empty), max(1, CHUNK_BYTES // tensor[0].nbytes)
        entry.properties.dtype = torch.promote_types(entry.properties.dtype, tensor.dtype)
        for row in range(0, len(tensor), rows):
            # A copy, or `torch.save` would write the whole of a view's storage.
            chunk = tensor[row : row + rows].clone(memory_format=torch.contiguous_format)[
                (None,) * len(place)
            ]
            offsets = torch.Size((*place, row, *[0] * (tensor.dim() - 1)))
            entry.chunks.append(dcp.ChunkStorageMetadata(offsets, chunk.shape))
            yield MetadataIndex(key, offsets, len(entry.chunks) - 1), chunk
