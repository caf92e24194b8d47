"""Read the config that a checkpoint was saved with, and word the refusal of its optimizer state."""

from pathlib import Path
from typing import Any

import yaml

from megatron_patches.errors import UserError

_RESHARDABLE = (
    " A checkpoint that is saved with megatron.dist_ckpt_optim_fully_reshardable=true allows this change."
)


def saved_config(checkpoint: Path) -> dict[str, Any]:
    """Megatron's run config at the time of saving; empty for an older Megatron's checkpoint."""
    file = checkpoint / "run_config.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(file.read_bytes(), loader) if file.exists() else {}


def refusal(checkpoint: Path, reason: str, flat: bool, works: str = "") -> UserError:
    """`works` holds the overrides under which the state does load."""
    keep = f"Keep the saved settings ({works})" if works else "Keep the saved settings"
    return UserError(
        f"Megatron cannot load the optimizer state of {checkpoint}: {reason}.{_RESHARDABLE * flat}\n"
        f"{keep}, or go on with a fresh optimizer in a new run.dir: "
        f"megatron.load={checkpoint.parent} megatron.no_load_optim=true"
    )
