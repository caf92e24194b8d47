"""Read a model's tensors from Megatron's checkpoint, one at a time, whatever layout saved it.

The files are torch's distributed checkpoint: each tensor has its whole shape, and is stored in chunks.
"""

import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megatron_patches.checkpoint import chunks, resharding
from megatron_patches.checkpoint.index import read_index
from megatron_patches.errors import UserError

_MODEL = ("embedding.", "decoder.", "final_read.", "output_layer.", "mtp.")
#: Only training reads these.
_STATE = ("router.qb_bin_bounds", "_extra_state")
#: Where all layers are alike, Megatron saves them as one tensor, without a number in the key.
_STACKED = re.compile(r"decoder\.layers\.(\D.*)")


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: Megatron's config of the model that it saved.
        self.model: dict[str, Any] = resharding.saved_config(path)["model"]
        index = read_index(path)
        self._entries: dict[str, Any] = index.state_dict_metadata
        self._places = index.storage_data
        #: The model's tensors by name: the key that holds each, and its place in a stack.
        self.tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
        for key, entry in self._entries.items():
            if not (key.startswith(_MODEL) and hasattr(entry, "size")) or key.endswith(_STATE):
                continue
            if stacked := _STACKED.match(key):
                self.tensors |= {
                    f"decoder.layers.{i}.{stacked[1]}": (key, (i,)) for i in range(entry.size[0])
                }
            else:
                self.tensors[key] = (key, ())

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise UserError(f"{self.path} cannot be exported: it has no {name}.")
        key, place = self.tensors[name]
        return tuple(self._entries[key].size[len(place) :])

    def read(self, name: str, dtype: torch.dtype | None = None, expert: int | None = None) -> Tensor:
        """Read a tensor, or one expert's part of it, with memory for the result alone."""
        key, place = self.tensors[name]
        entry, place = self._entries[key], place if expert is None else (*place, expert)
        shape = tuple(entry.size[len(place) :])
        target = torch.empty((1,) * len(place) + shape, dtype=dtype or entry.properties.dtype)
        whole = dcp.ChunkStorageMetadata(torch.Size(place + (0,) * len(shape)), target.shape)
        axis = len(place) - 1  # torch's search would take time in the square of the number of experts
        near = [c for c in entry.chunks if not place or 0 <= place[-1] - c.offsets[axis] < c.sizes[axis]]
        items = create_read_items_for_chunk_list(
            key, dcp.TensorStorageMetadata(entry.properties, entry.size, near), [whole]
        )
        if sum(item.lengths.numel() for item in items) != target.numel():
            raise UserError(f"Cannot read {name} from {self.path}: its chunks do not cover it.")
        for item in items:
            stored, ends = self._places[item.storage_index], zip(item.dest_offsets, item.lengths, strict=True)
            part = target[tuple(slice(at, at + length) for at, length in ends)]
            archive = stored.offset, stored.offset + stored.length
            try:
                chunks.read_into(part, self.path / stored.relative_path, archive, item.storage_offsets)
            except (OSError, MemoryError):
                raise
            except Exception as error:  # unpickling damaged bytes can raise nearly anything
                reason = str(error).partition("\n")[0]
                raise UserError(f"Cannot read {name} from {self.path}: {reason}") from None
        return target.view(shape)
