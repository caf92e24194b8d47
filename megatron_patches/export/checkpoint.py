"""Read a model's tensors from Megatron's checkpoint, one at a time, whatever layout saved it.

The files are torch's distributed checkpoint: each tensor has its whole shape, and is stored in chunks.
"""

import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megatron_patches.checkpoint.index import read_index
from megatron_patches.errors import UserError

_BACKBONE = ("embedding.", "decoder.", "final_read.", "output_layer.")
#: Only training reads these.
_STATE = ("router.qb_bin_bounds", "_extra_state")
#: Where all layers are alike, Megatron saves them as one tensor, without a number in the key.
_STACKED = re.compile(r"decoder\.layers\.(\D.*)")


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: Megatron's config of the model that it saved.
        self.model: dict[str, Any] = yaml.safe_load((path / "run_config.yaml").read_bytes())["model"]
        self._reader = dcp.FileSystemReader(path)
        metadata = read_index(path)
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._entries: dict[str, Any] = metadata.state_dict_metadata
        #: The backbone's tensors by name: the key that holds each, and its place in a stack.
        self.tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
        for key, entry in self._entries.items():
            if not (key.startswith(_BACKBONE) and hasattr(entry, "size")) or key.endswith(_STATE):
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

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """Read a tensor, with memory for the result and for one chunk."""
        key, place = self.tensors[name]
        shape = self.shape(name)
        target = torch.empty((1,) * len(place) + shape, dtype=dtype)
        part = dcp.ChunkStorageMetadata(torch.Size(place + (0,) * len(shape)), target.shape)
        items = create_read_items_for_chunk_list(key, self._entries[key], [part])
        try:
            self._reader.read_data(dcp.LoadPlan(items), _Into(target)).wait()
        except (OSError, MemoryError):
            raise
        except Exception as error:  # unpickling damaged bytes can raise nearly anything
            reason = str(error).partition("\n")[0]
            raise UserError(f"Cannot read {name} from {self.path}: {reason}") from None
        return target.view(shape)


class _Into(dcp.DefaultLoadPlanner):
    """A planner that reads into given tensors. `dcp.load` rereads the index, and takes only whole ones."""

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self.target = target

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.target
