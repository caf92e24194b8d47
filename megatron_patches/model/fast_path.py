"""Which parts `kernels: auto` replaces, given Megatron's arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_patches.config import Config
from megatron_patches.config.families import STOCK
from megatron_patches.megatron_args import saved_layout, table

PARTS = ("dispatcher", "experts", "loss")
#: Stands among the stock parts of `architecture: megatron`: the layers around the others are Megatron's.
LAYERS = "layers"


def stock_parts(values: Mapping[str, Any]) -> dict[str, str]:
    """The parts that stay Megatron's, each with the flag that is the reason."""
    everywhere = table.switched_on(values, stock="all")
    reasons = {part: everywhere + table.switched_on(values, stock=part) for part in PARTS}
    reasons["dispatcher"] = reasons["experts"] + reasons["dispatcher"]  # ours needs our experts
    return {part: f"{names[0]}={values[names[0]]}" for part, names in reasons.items() if names}


def stock_parts_of_job(config: Config, values: Mapping[str, Any], continued: Path | None) -> list[str]:
    """`continued` is the checkpoint whose optimizer state the job loads."""
    parts = PARTS if config.kernels == "megatron" else _fallbacks(config, values, continued)
    return [*parts, *[LAYERS] * (config.architecture == STOCK)]


def notes(config: Config, values: Mapping[str, Any], continued: Path | None) -> list[str]:
    """What the fast path cannot do for this job."""
    reasons = {} if config.kernels == "megatron" else _fallbacks(config, values, continued)
    lines = [
        f"kernels={config.kernels} keeps Megatron's {part}, because of {why}."
        for part, why in reasons.items()
    ]
    causes = table.switched_on(values, stock="attention") + ["architecture=megatron"] * (
        config.architecture == STOCK
    )
    if values["transformer_impl"] == "local" and causes:
        lines.append(f"Because of {causes[0]}, attention is Megatron's, which holds all scores in memory.")
    return lines


def _fallbacks(config: Config, values: Mapping[str, Any], continued: Path | None) -> dict[str, str]:
    if config.architecture == STOCK and continued and saved_layout.fits_only_stock_experts(continued):
        kept = dict.fromkeys(("dispatcher", "experts"), "the order of the optimizer's saved state")
        return kept | stock_parts(values)
    return stock_parts(values)
