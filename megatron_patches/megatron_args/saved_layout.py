"""The layout of a checkpoint's optimizer state: what a resume takes from it, and what it must refuse.

By default the distributed optimizer saves flat buffers, which do not say which weight is where.
Two layouts with buffers of equal length would load each other's state into the wrong weights.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from megatron_patches.checkpoint.index import read_index
from megatron_patches.checkpoint.resharding import refusal, saved_config
from megatron_patches.megatron_args import table
from megatron_patches.megatron_args.flags import plain
from megatron_patches.megatron_args.layout import as_overrides
from megatron_patches.megatron_args.parallel import EP, ETP, TP, parallel_sizes

_CHUNKS = "virtual_pipeline_model_parallel_size"
_CHUNK_FLAGS = ("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage")
_BUCKET_FLAGS = ("overlap_grad_reduce", "ddp_bucket_size", "ddp_num_buckets")


@dataclass(frozen=True)
class _Saved:
    args: dict[str, Any]
    is_flat: bool
    stock_parts: list[str] | None
    #: As Megatron resolved it; None for one bucket, or if the checkpoint does not say.
    bucket_size: int | None


def kept_bucket_size(checkpoint: Path) -> int | None:
    """The bucket size that a flat state needs. Megatron's default grows with the data-parallel size."""
    saved = _read(checkpoint)
    return saved.bucket_size if saved and saved.is_flat else None


def fits_only_stock_experts(checkpoint: Path) -> bool:
    """Whether the state is flat, and in the order of Megatron's experts. One that does not tell may be."""
    saved = _read(checkpoint)
    return saved is None or (saved.is_flat and _experts(saved.stock_parts, saved.args) != "ours")


def check_layout_can_load(checkpoint: Path, values: Mapping[str, Any], stock_parts: list[str] | None) -> None:
    """Refuse a layout that cannot load the optimizer's state, and name the settings that can.

    `values` are Megatron's arguments, checked or only parsed. One that it lacks counts as unchanged.
    """
    if (saved := _read(checkpoint)) is None:
        return
    before, now = _with_derived(saved.args), _with_derived(values)

    def changed(*names: str) -> list[str]:
        return [name for name in names if name in before and name in now and before[name] != now[name]]

    def refuse(
        reason: str, names: list[str], flat: bool = False, kernels: tuple[str, str] | None = None
    ) -> None:
        changes = [f"megatron.{name}: {before[name]} -> {now[name]}" for name in names]
        names = [*names, *changed(*_CHUNK_FLAGS)] if _CHUNKS in names else names
        fix = {name: before[name] for name in names if not table.entry(name).derived}
        if before.get(TP) == before.get(ETP) == 1 and TP in fix:
            fix.pop(ETP, None)
        works = [as_overrides(fix)] if fix else []
        if kernels:
            changes.append(f"the experts' kernels: {kernels[0]} -> {kernels[1]}")
            grouped = f"megatron.moe_grouped_gemm={str('grouped' in kernels[0]).lower()}"
            works.append("kernels=auto" if kernels[0] == "ours" else f"kernels=megatron {grouped}")
        raise refusal(checkpoint, f"{reason} ({', '.join(changes)})", flat, " ".join(works))

    if names := changed(*table.names(optimizer="kind")):
        refuse("the kind of optimizer changes", names)
    order = changed(*table.names(optimizer="order")) if saved.is_flat else []
    # Our layers hold their weights in one order, with TE or without.
    if _experts(stock_parts, now) == "ours" and "layers" not in (stock_parts or ()):
        order = [name for name in order if name != "transformer_impl"]
    if ETP in saved.args and _has_expert_optimizer(before) != _has_expert_optimizer(now):
        names = list(dict.fromkeys([*changed(EP, TP, ETP), *order]))
        refuse("experts have an optimizer of their own in only one of the layouts", names)
    if not saved.is_flat:
        return
    kernels = _experts(saved.stock_parts, before), _experts(stock_parts, now)
    if order or kernels[0] != kernels[1]:
        refuse("its format fits one layout", order, True, kernels if kernels[0] != kernels[1] else None)
    if _buckets_differ(checkpoint, saved, now):
        refuse("its buckets differ", changed(*_BUCKET_FLAGS), True)


def _read(checkpoint: Path) -> _Saved | None:
    return _read_once(checkpoint, checkpoint.stat().st_mtime_ns)


@functools.cache
def _read_once(checkpoint: Path, modified: int) -> _Saved | None:
    """`plan` asks about many layouts, and a large index takes seconds to read."""
    common, config = dist_checkpointing.load_common_state_dict(str(checkpoint)), saved_config(checkpoint)
    if common.get("args") is None:
        return None
    sharding = (common.get("content_metadata") or {}).get("distrib_optim_sharding_type")
    is_flat = sharding not in (None, *DistributedOptimizer.checkpoint_fully_reshardable_formats)
    parts, size = config.get("model", {}).get("stock_parts"), config.get("ddp", {}).get("bucket_size")
    return _Saved(vars(common["args"]), is_flat, parts, size)


def _with_derived(values: Mapping[str, Any]) -> dict[str, Any]:
    """With the two sizes that Megatron's checks derive, so that checked and unchecked arguments compare."""
    result, sizes = {name: plain(value) for name, value in values.items()}, parallel_sizes(values)
    result[ETP] = values.get(ETP) or sizes.tp
    if _CHUNKS not in values and not values.get("pipeline_model_parallel_layout"):
        chunks, layers_a_chunk = (values.get(name) for name in _CHUNK_FLAGS)
        if layers_a_chunk:
            ends = sum(
                bool(values.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss")
            )
            chunks = (values["num_layers"] + ends) // (sizes.pp * layers_a_chunk)
        result[_CHUNKS] = chunks if (chunks or 1) > 1 else None
    return result


def _has_expert_optimizer(values: Mapping[str, Any]) -> bool:
    sizes = parallel_sizes(values)
    return sizes.ep > 1 or sizes.etp != sizes.tp


def _experts(stock_parts: list[str] | None, values: Mapping[str, Any]) -> str:
    if stock_parts is not None and "experts" not in stock_parts:
        return "ours"
    return "Megatron's grouped" if values.get("moe_grouped_gemm") else "Megatron's"


def _buckets_differ(checkpoint: Path, saved: _Saved, now: Mapping[str, Any]) -> bool:
    """Whether the flags ask for other buckets, in a model that is large enough to fill one."""
    if all(now[name] == saved.args.get(name, now[name]) for name in _BUCKET_FLAGS):
        return False
    if now["overlap_grad_reduce"] and now["ddp_num_buckets"]:
        return bool(now["ddp_num_buckets"] > 1 or saved.bucket_size)
    # Megatron's default is at least this. The load itself finds what a larger one changes.
    size = now["ddp_bucket_size"] or saved.bucket_size or 40_000_000 if now["overlap_grad_reduce"] else None
    if size == saved.bucket_size or now.get("overlap_param_gather_with_optimizer_step"):
        return False
    return _largest_bucket(checkpoint) >= min(filter(None, (size, saved.bucket_size)))


def _largest_bucket(checkpoint: Path) -> int:
    entries = read_index(checkpoint).state_dict_metadata
    return max(
        (
            entry.size.numel()
            for key, entry in entries.items()
            if ".bucket_idx_" in key and hasattr(entry, "size")
        ),
        default=0,
    )
