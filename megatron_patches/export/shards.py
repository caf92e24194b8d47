"""Plan the safetensors files without reading a weight, then write them one at a time."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron_patches.errors import UserError
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.model.huggingface import Mapping

#: The exported model keeps the same two in fp32 when it loads, and says why.
FP32_WEIGHTS = ("mlp.gate.expert_bias", "linear_attn.norm.weight")
_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) *([a-z]+)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise UserError(f"--max-shard-size must be a size such as 5GB or 500MiB, not '{text}'.")
    return int(float(match[1]) * _UNITS[match[2]])


class Shards:
    """The files of weights. Each holds at most `limit` bytes, or one tensor that is larger."""

    def __init__(self, checkpoint: Checkpoint, mapping: Mapping, limit: int) -> None:
        self.checkpoint, self.mapping, self.config = checkpoint, mapping, mapping.config
        self.dtype: torch.dtype = getattr(torch, self.config["dtype"])
        self.parameters = 0
        #: For each file, the bytes of each of its tensors.
        self.plan: list[dict[str, int]] = []
        unused = set(checkpoint.tensors)

        def pretend(name: str) -> Tensor:
            unused.discard(name)
            return torch.empty(checkpoint.shape(name), device="meta")

        for name, tensor in self._weights(pretend):
            size = tensor.numel() * self._dtype_of(name).itemsize
            if not self.plan or sum(self.plan[-1].values()) + size > limit:
                self.plan.append({})
            self.plan[-1][name] = size
            self.parameters += tensor.numel()
        if unused:
            raise UserError(f"{checkpoint.path} cannot be exported: there is no place for {min(unused)}.")
        self.bytes = sum(sum(sizes.values()) for sizes in self.plan)

    def write(self, folder: Path, progress: Callable[[int, int], None]) -> None:
        weights, done = self._weights(self._read), 0
        files: dict[str, str] = {}
        for number, sizes in enumerate(self.plan, 1):
            progress(done, self.bytes)
            file = f"model-{number:05d}-of-{len(self.plan):05d}.safetensors"
            file = file if len(self.plan) > 1 else "model.safetensors"
            try:
                # No name holds the shard, so it is gone before the next one is read.
                save_file(
                    dict(map(self._final, islice(weights, len(sizes)))), folder / file, {"format": "pt"}
                )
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

    def _weights(self, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        for piece in self.mapping.pieces():
            if not (piece.optional and piece.ours):
                yield from zip(piece.theirs, piece.to_theirs(*map(read, piece.ours)), strict=True)

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(FP32_WEIGHTS) else self.dtype

    def _read(self, name: str) -> Tensor:
        """Read a source tensor.

        Matrices are converted as they are read, so none is held twice. Vectors may have to stay exact.
        """
        return self.checkpoint.read(
            name, self.dtype if len(self.checkpoint.shape(name)) > 1 else torch.float32
        )

    def _final(self, weight: tuple[str, Tensor]) -> tuple[str, Tensor]:
        name, tensor = weight[0], weight[1].to(self._dtype_of(weight[0])).contiguous()
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            hint = " If it only overflows, choose --dtype bfloat16." * (self.dtype == torch.float16)
            raise UserError(
                f"{name} of {self.checkpoint.path} is not finite in {self.config['dtype']}.{hint}"
            )
        return name, tensor
