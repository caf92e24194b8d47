"""The model families, as far as a config needs them. Each is a folder of model/ with a family.yaml."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

MODEL_DIR = Path(__file__).parent.parent / "model"
#: The architecture that is no family: whatever Megatron builds from the flags.
STOCK = "megatron"


@dataclass(frozen=True)
class Family:
    #: It holds `spec.py`, `huggingface.py`, and presets in `sizes/`.
    package: str
    architecture: str
    #: The residual streams that pass between layers.
    streams: int = 1
    #: Megatron's flags that can have no other value.
    fixed: dict[str, Any] = field(default_factory=dict)
    #: Those that a config may change.
    defaults: dict[str, Any] = field(default_factory=dict)


@functools.cache
def families() -> dict[str, Family]:
    """By architecture."""
    found = (
        Family(f"megatron_patches.model.{file.parent.name}", **yaml.safe_load(file.read_bytes()))
        for file in sorted(MODEL_DIR.glob("*/family.yaml"))
    )
    return {family.architecture: family for family in found}


def family_of(architecture: str) -> Family:
    """For `megatron`, a family that sets nothing."""
    return families().get(architecture) or Family("", architecture)


def with_family_flags(architecture: str, flags: dict[str, Any]) -> dict[str, Any]:
    """A config's `megatron:` section, after the flags that its architecture sets."""
    family = family_of(architecture)
    implied = (family.fixed | family.defaults).items()
    return {name: value for name, value in implied if value is not None and name not in flags} | flags
