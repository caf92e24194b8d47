"""Plan the safetensors files without reading a weight, then write them one at a time."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron_patches.errors import UserError
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.model.huggingface import Piece

_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) *([a-z]+)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise UserError(f"--max-shard-size must be a size such as 5GB or 500MiB, not '{text}'.")
    return int(float(match[1]) * _UNITS[match[2]])


class Shards:
    """The files of weights. Each holds at most `limit` bytes, or one tensor that is larger."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pieces: Iterable[Piece],
        dtype_of: Callable[[Piece, str], torch.dtype],
        limit: int,
    ) -> None:
        self.checkpoint, self.pieces, self.dtype_of = checkpoint, list(pieces), dtype_of
        self.parameters = self.bytes = in_file = 0
        #: For each file, the bytes of each of its tensors.
        self.plan: list[dict[str, int]] = []
        for piece in self.pieces:
            for name, shape in piece.theirs.items():
                size = math.prod(shape) * dtype_of(piece, name).itemsize
                if not self.plan or in_file + size > limit:
                    self.plan.append({})
                    in_file = 0
                self.plan[-1][name] = size
                in_file, self.bytes = in_file + size, self.bytes + size
                self.parameters += 0 if piece.optional else math.prod(shape)

    def write(self, folder: Path, progress: Callable[[int, int], None]) -> None:
        weights, done = self._weights(), 0
        files: dict[str, str] = {}
        for number, sizes in enumerate(self.plan, 1):
            progress(done, self.bytes)
            file = f"model-{number:05d}-of-{len(self.plan):05d}.safetensors"
            file = file if len(self.plan) > 1 else "model.safetensors"
            try:
                # No name holds the shard, so it is gone before the next one is read.
                save_file(dict(islice(weights, len(sizes))), folder / file, {"format": "pt"})
            except SafetensorError as error:
                raise UserError(f"Cannot write {file}: {error}") from None
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it
            files |= dict.fromkeys(sizes, file)
            done += sum(sizes.values())
        progress(done, self.bytes)
        if len(self.plan) > 1:
            totals = {"total_size": self.bytes, "total_parameters": self.parameters}
            index = json.dumps({"metadata": totals, "weight_map": files}, indent=2)
            (folder / "model.safetensors.index.json").write_text(index)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for piece in self.pieces:
            # Matrices are converted as they are read, so none is held twice. Vectors may have to stay exact.
            dtypes = {self.dtype_of(piece, name) for name in piece.theirs}
            early = dtypes.pop() if len(dtypes) == 1 and not piece.fp32 else None
            ours = (self.checkpoint.read(key, early, piece.expert) for key in piece.ours)
            tensors = list(piece.to_theirs(*ours))
            for name in piece.theirs:
                yield name, self._finite(name, tensors.pop(0).to(self.dtype_of(piece, name)).contiguous())

    def _finite(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
            hint = " If it only overflows, choose --dtype bfloat16." * (tensor.dtype == torch.float16)
            dtype = str(tensor.dtype).removeprefix("torch.")
            raise UserError(f"{name} of {self.checkpoint.path} is not finite in {dtype}.{hint}")
        return tensor
