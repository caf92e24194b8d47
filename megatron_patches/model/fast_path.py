"""Which parts `kernels: auto` replaces, given Megatron's arguments."""

from collections.abc import Mapping
from typing import Any

from megatron_patches.megatron_args import table

PARTS = ("dispatcher", "experts", "loss")


def stock_parts(values: Mapping[str, Any]) -> dict[str, str]:
    """The parts that stay Megatron's, each with the flag that is the reason."""
    reasons = {part: table.switched_on(values, stock=part) for part in PARTS}
    reasons["dispatcher"] = reasons["experts"] + reasons["dispatcher"]  # ours needs our experts
    return {part: f"{names[0]}={values[names[0]]}" for part, names in reasons.items() if names}
