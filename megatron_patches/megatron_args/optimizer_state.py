"""Refuse, before the model is built, an optimizer state that Megatron would fail on or scramble.

By default the distributed optimizer saves flat buffers, which do not say which weight is where.
Two layouts with buffers of equal length would load each other's state into the wrong weights.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_patches.checkpoint.resharding import refusal, saved_config
from megatron_patches.megatron_args import table
from megatron_patches.megatron_args.parallel import EP, ETP, TP, parallel_sizes


def check_optimizer_can_load(checkpoint: Path, args: Namespace, model: Any) -> None:
    """Refuse a checkpoint whose optimizer state does not fit. `model` is this job's model config."""
    common = dist_checkpointing.load_common_state_dict(str(checkpoint))
    saved = common.get("args")
    if saved is None:
        return
    config = saved_config(checkpoint)
    if not config.get("checkpoint", {}).get("save_optim", not getattr(saved, "no_save_optim", False)):
        raise refusal(checkpoint, "it was saved without one", flat=False)
    if changes := _changes(saved, args, table.names(optimizer="kind")):
        raise refusal(checkpoint, f"the kind of optimizer changes ({', '.join(changes)})", flat=False)
    settings = table.names(optimizer="settings")
    has_other_groups = (getattr(saved, "decoupled_lr", None) is None) != (args.decoupled_lr is None)
    if has_other_groups or not args.override_opt_param_scheduler:
        settings += table.names(optimizer="rate")
    settings = [name for name in settings if not table.entry(name).is_idle(vars(args))]
    if changes := _changes(saved, args, settings):
        raise refusal(checkpoint, f"it holds other settings ({', '.join(changes)})", flat=False)
    if hasattr(saved, ETP) and _has_expert_optimizer(saved) != _has_expert_optimizer(args):
        changes = _changes(saved, args, [EP, TP, ETP])
        reason = f"experts have an optimizer of their own in only one of the layouts ({', '.join(changes)})"
        raise refusal(checkpoint, reason, flat=False)

    sharding = (common.get("content_metadata") or {}).get("distrib_optim_sharding_type")
    if sharding is None or sharding in DistributedOptimizer.checkpoint_fully_reshardable_formats:
        return
    changes = _changes(saved, args, table.names(optimizer="order"))
    before = _experts(config.get("model", {}).get("stock_parts"), saved)
    if before != (now := _experts(getattr(model, "stock_parts", None), args)):
        changes.append(f"the experts' kernels: {before} -> {now}")
    if changes:
        raise refusal(checkpoint, f"its format fits one layout ({', '.join(changes)})", flat=True)


def _changes(saved: Namespace, args: Namespace, names: list[str]) -> list[str]:
    pairs = {name: (getattr(saved, name), getattr(args, name)) for name in names if hasattr(saved, name)}
    return [f"megatron.{name}: {old} -> {new}" for name, (old, new) in pairs.items() if old != new]


def _has_expert_optimizer(args: Namespace) -> bool:
    sizes = parallel_sizes(vars(args))
    return sizes.ep > 1 or getattr(args, ETP) not in (None, sizes.tp)


def _experts(stock_parts: list[str] | None, args: Namespace) -> str:
    if stock_parts is not None and "experts" not in stock_parts:
        return "ours"
    return "Megatron's grouped" if getattr(args, "moe_grouped_gemm", False) else "Megatron's"
