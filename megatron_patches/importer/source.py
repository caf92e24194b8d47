"""A Hugging Face model's files, in a folder or on the Hub. Only JSON and safetensors are read."""

import glob
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_patches.data import companions, hub, tokenizer
from megatron_patches.errors import UserError

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
#: Tokenizers that only transformers, or the model's own code, can read.
OTHER_TOKENIZERS = ("tiktoken.model", "tekken.json", "vocab.json")
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_OTHER_FORMATS = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf")
_DEQUANTISE = (
    "Training needs bfloat16, float16 or float32: take such a release, or dequantise this one first."
)


@dataclass(frozen=True)
class Entry:
    file: Any
    shape: tuple[int, ...]
    dtype: torch.dtype


class Source:
    """At first it fetches only the small files, so that a model is refused before its weights are."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.folder, self.commit = name, Path(name).expanduser(), None
        if not self.folder.exists() and hub.may_be_a_name(name):
            small = [CONFIG, GENERATION, ADAPTER, INDEX, *tokenizer.FILES, *OTHER_TOKENIZERS]
            self.folder = hub.download(name, [*small, *companions.PATTERNS], "the model", revision)
            self.commit = self.folder.name
        elif revision:
            raise UserError(f"--revision is for a name on the Hub, and {name} is a path.")
        if not (self.folder / CONFIG).is_file():
            cause = f"it has no {CONFIG}" if self.folder.is_dir() else "there is no such folder"
            raise UserError(f"{name} is not a Hugging Face model: {cause}.")
        if (self.folder / ADAPTER).exists():
            raise UserError(f"{name} has an adapter, {ADAPTER}. Merge it into the model first.")
        self.config, self.generation = self._json(CONFIG), self._json(GENERATION)
        if quantised := self.config.get("quantization_config"):
            raise UserError(f"{CONFIG} has quantization_config={json.dumps(quantised)[:160]}. {_DEQUANTISE}")
        #: Each tensor's file, as far as an index tells. As in transformers, a single file goes before it.
        self.index = {} if (self.folder / WEIGHTS).exists() else self._json(INDEX).get("weight_map", {})
        if not isinstance(self.index, dict) or not all(map(_is_shard, self.index.values())):
            raise UserError(f"{INDEX} of {name} must list .safetensors files in the same folder.")

    def open(self) -> dict[str, Entry]:
        """Fetch the weights, and read each file's header."""
        names = sorted(set(self.index.values())) or [WEIGHTS]
        if self.commit:
            hub.download(self.name, list(map(glob.escape, names)), "the model", self.commit)
        entries: dict[str, Entry] = {}
        for name in names:
            file = self._open(name)
            for key in file.keys():  # noqa: SIM118
                header = file.get_slice(key)
                if key in entries:
                    raise UserError(f"{key} is in two files of {self.name}; one is {name}.")
                if header.get_dtype() not in DTYPES:
                    raise UserError(f"{key} has the number format {header.get_dtype()}. {_DEQUANTISE}")
                entries[key] = Entry(file, tuple(header.get_shape()), DTYPES[header.get_dtype()])
        self.entries = entries
        return entries

    def read(self, name: str) -> Tensor:
        try:
            tensor: Tensor = self.entries[name].file.get_tensor(name)
        except SafetensorError as error:
            raise UserError(f"Cannot read {name} of {self.name}: {error}") from None
        if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise UserError(f"{name} of {self.name} is not finite.")
        return tensor

    def _open(self, name: str) -> Any:
        if not (self.folder / name).is_file():
            others = [file.name for pattern in _OTHER_FORMATS for file in sorted(self.folder.glob(pattern))]
            only = (
                f" Other formats, such as {(others or ['pytorch_model.bin'])[0]}, are not read: a pickle can "
                "run code. Load the model in transformers, and save it with save_pretrained."
            )
            raise UserError(f"{self.name} has no {name}.{'' if self.index else only}")
        try:
            return safe_open(self.folder / name, "pt", backend="pread")  # a mapped file would stay in memory
        except SafetensorError as error:
            raise UserError(
                f"{self.folder / name} is cut short, or is no safetensors file: {error}"
            ) from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            content = None
        if not isinstance(content, dict):
            raise UserError(f"{name} of {self.name} is not a JSON object.")
        return content


def _is_shard(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.endswith(".safetensors")
