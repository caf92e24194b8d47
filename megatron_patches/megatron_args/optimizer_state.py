"""Refuse an optimizer state that has other settings. saved_layout.py checks its layout."""

from argparse import Namespace
from pathlib import Path

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values

from megatron_patches.checkpoint.resharding import refusal, saved_config
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import muon, table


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
    if changes := _changes(saved, args, ["optimizer"]) or _changes(saved, args, settings):
        raise refusal(checkpoint, f"it holds other settings ({', '.join(changes)})", flat=False)


def check_muon_can_load(checkpoint: Path, args: Namespace) -> None:
    """Refuse the state of Megatron's plain Muon, which takes other weights, and of a later release's."""
    if args.optimizer != "muon":
        return
    common = dist_checkpointing.load_common_state_dict(str(checkpoint))
    if (
        getattr(common.get("args"), "optimizer", None) not in ("muon", "dist_muon")
        or "optimizer" not in common
    ):
        return  # `check_layout_can_load` and `check_optimizer_can_load` name these
    if muon.STATE_FORMAT not in (value for value in nested_values(common) if isinstance(value, str)):
        raise UserError(
            f"The optimizer state of {checkpoint} is from another Muon, which divides the weights between "
            "Muon and AdamW differently. Go on with a fresh optimizer in a new run.dir: "
            f"megatron.load={checkpoint.parent} megatron.no_load_optim=true"
        )


def _changes(saved: Namespace, args: Namespace, names: list[str]) -> list[str]:
    pairs = {name: (getattr(saved, name), getattr(args, name)) for name in names if hasattr(saved, name)}
    return [f"megatron.{name}: {old} -> {new}" for name, (old, new) in pairs.items() if old != new]
