"""Refuse, before the model is built, an optimizer state that Megatron would fail on or scramble.

By default the distributed optimizer saves flat buffers, which do not say which weight is where.
Two layouts with buffers of equal length would load each other's state into the wrong weights.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml
from megatron.core import dist_checkpointing
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_patches.errors import UserError

_TP, _EP, _ETP = (f"{kind}_parallel_size" for kind in ("tensor_model", "expert_model", "expert_tensor"))
_KIND = ("optimizer", "use_distributed_optimizer", "use_precision_aware_optimizer", "bf16", "fp16")
#: Megatron finds a saved parameter group by its learning rates, and keeps its betas and epsilon.
_SAVED_WITH_IT = ("lr", "min_lr", "adam_beta1", "adam_beta2", "adam_eps")
#: What decides the weights that a rank holds, and their order.
_FLAT_ORDER = (
    *(_TP, _EP, _ETP, "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("pipeline_model_parallel_layout", "account_for_embedding_in_pipeline_split"),
    *("account_for_loss_in_pipeline_split", "transformer_impl", "moe_single_grouped_weight"),
    *("gtp_weight_remat_size", "expert_gtp_weight_remat_size", "use_transformer_engine_op_fuser"),
)
_RESHARDABLE = (
    " A checkpoint that is saved with megatron.dist_ckpt_optim_fully_reshardable=true allows this change."
)


def saved_config(checkpoint: Path) -> dict[str, Any]:
    """Megatron's run config at the time of saving; empty for an older Megatron's checkpoint."""
    file = checkpoint / "run_config.yaml"
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(file.read_bytes(), loader) if file.exists() else {}


def check_optimizer_can_load(checkpoint: Path, args: Namespace, model: Any) -> None:
    """`model` is the config from which this job builds its model."""
    common = dist_checkpointing.load_common_state_dict(str(checkpoint))
    saved = common.get("args")
    if saved is None:
        return
    config = saved_config(checkpoint)
    if not config.get("checkpoint", {}).get("save_optim", not getattr(saved, "no_save_optim", False)):
        raise refusal(checkpoint, "it was saved without one", flat=False)
    if changes := _changes(saved, args, _KIND):
        raise refusal(checkpoint, f"the kind of optimizer changes ({', '.join(changes)})", flat=False)
    if changes := _changes(saved, args, _SAVED_WITH_IT):
        raise refusal(checkpoint, f"it holds other settings ({', '.join(changes)})", flat=False)
    if hasattr(saved, _ETP) and _has_expert_optimizer(saved) != _has_expert_optimizer(args):
        changes = _changes(saved, args, (_EP, _TP, _ETP))
        reason = f"experts have an optimizer of their own in only one of the layouts ({', '.join(changes)})"
        raise refusal(checkpoint, reason, flat=False)

    sharding = (common.get("content_metadata") or {}).get("distrib_optim_sharding_type")
    if sharding is None or sharding in DistributedOptimizer.checkpoint_fully_reshardable_formats:
        return
    changes = _changes(saved, args, _FLAT_ORDER)
    before = _experts(config.get("model", {}).get("stock_parts"), saved)
    if before != (now := _experts(getattr(model, "stock_parts", None), args)):
        changes.append(f"the experts' kernels: {before} -> {now}")
    if changes:
        raise refusal(checkpoint, f"its format fits one layout ({', '.join(changes)})", flat=True)


def refusal(checkpoint: Path, reason: str, flat: bool) -> UserError:
    return UserError(
        f"Megatron cannot load the optimizer state of {checkpoint}: {reason}.{_RESHARDABLE * flat}\n"
        "Keep the saved settings, or go on with a fresh optimizer in a new run.dir: "
        f"megatron.load={checkpoint.parent} megatron.no_load_optim=true"
    )


def _changes(saved: Namespace, args: Namespace, names: tuple[str, ...]) -> list[str]:
    pairs = {name: (getattr(saved, name), getattr(args, name)) for name in names if hasattr(saved, name)}
    return [f"megatron.{name}: {old} -> {new}" for name, (old, new) in pairs.items() if old != new]


def _has_expert_optimizer(args: Namespace) -> bool:
    return bool(getattr(args, _EP) > 1 or getattr(args, _ETP) not in (None, getattr(args, _TP)))


def _experts(stock_parts: list[str] | None, args: Namespace) -> str:
    if stock_parts is not None and "experts" not in stock_parts:
        return "ours"
    return "Megatron's grouped" if getattr(args, "moe_grouped_gemm", False) else "Megatron's"
