"""Refuse an optimizer state that has other settings. saved_layout.py checks its layout."""

from argparse import Namespace
from pathlib import Path

from megatron.core import dist_checkpointing

from megatron_patches.checkpoint.resharding import refusal, saved_config
from megatron_patches.megatron_args import table


def check_optimizer_can_load(checkpoint: Path, args: Namespace) -> None:
    """Refuse a checkpoint whose optimizer state does not fit."""
    common = dist_checkpointing.load_common_state_dict(str(checkpoint))
    saved = common.get("args")
    if saved is None:
        return
    config = saved_config(checkpoint)
    if not config.get("checkpoint", {}).get("save_optim", not getattr(saved, "no_save_optim", False)):
        raise refusal(checkpoint, "it was saved without one", flat=False)
    settings = table.names(optimizer="settings")
    has_other_groups = (getattr(saved, "decoupled_lr", None) is None) != (args.decoupled_lr is None)
    if has_other_groups or not args.override_opt_param_scheduler:
        settings += table.names(optimizer="rate")
    settings = [name for name in settings if not table.entry(name).is_idle(vars(args))]
    if changes := _changes(saved, args, settings):
        raise refusal(checkpoint, f"it holds other settings ({', '.join(changes)})", flat=False)


def _changes(saved: Namespace, args: Namespace, names: list[str]) -> list[str]:
    pairs = {name: (getattr(saved, name), getattr(args, name)) for name in names if hasattr(saved, name)}
    return [f"megatron.{name}: {old} -> {new}" for name, (old, new) in pairs.items() if old != new]
