"""Megatron's Muon and its other optimizers that come from emerging-optimizers."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megatron_patches.compat.patch import around, replace


@functools.cache
def adapt_emerging_optimizers() -> None:
    """Apply the patches that every optimizer but Adam and SGD needs."""
    import_the_published_release()
    run_layer_wise_in_fp32()
    if not torch.cuda.is_available():
        gather_uneven_sizes_on_gloo()


def import_the_published_release() -> None:
    """Give Megatron `emerging_optimizers.soap` under the name `legacy_soap`, which no release has yet.

    Megatron swallows the failed import, and then defines its Muon without a base class. That has happened
    by now, so its module is run again.
    """
    from megatron.core import optimizer
    from megatron.core.optimizer import emerging_optimizers as adapters

    if adapters.HAVE_EMERGING_OPTIMIZERS:
        return
    sys.modules["emerging_optimizers.legacy_soap"] = importlib.import_module("emerging_optimizers.soap")
    importlib.reload(adapters)
    replace(optimizer, "HAVE_EMERGING_OPTIMIZERS", adapters.HAVE_EMERGING_OPTIMIZERS)
    replace(optimizer, "_EMERGING_OPTIMIZERS", adapters._EMERGING_OPTIMIZERS)


def run_layer_wise_in_fp32() -> None:
    """Let the layer-wise distributed optimizer train fp32 weights.

    It wraps the optimizers that it is given only under bf16, and cannot step or save bare ones. The wrapper
    leaves an fp32 weight as it is.
    """
    from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer

    @around(LayerWiseDistributedOptimizer, "__init__", "self", "optimizers", "config")
    def build(
        original: Callable[..., None], chain: Any, optimizers: Any, config: Any, *args: Any, **kwargs: Any
    ) -> None:
        as_bf16 = copy.copy(config)
        as_bf16.bf16 = True
        original(chain, optimizers, as_bf16, *args, **kwargs)
        for optimizer in (chain, *chain.chained_optimizers):
            optimizer.config = config


def gather_uneven_sizes_on_gloo() -> None:
    """Gather tensors of unequal sizes by broadcasts, as NCCL does. The compact layout needs it."""

    @around(dist, "all_gather", "tensor_list", "tensor", "group", "async_op")
    def gather(
        original: Callable[..., Any], slots: Any, own: Any, group: Any = None, async_op: bool = False
    ) -> Any:
        if all(slot.shape == own.shape for slot in slots):
            return original(slots, own, group, async_op)
        slots[dist.get_rank(group)].copy_(own)
        for rank, slot in enumerate(slots):
            dist.broadcast(slot, group=group, group_src=rank)
        return None


def replace_muon(
    optimizer_class: type, further_arguments: Callable[[Any, list[Any]], dict[str, Any]]
) -> None:
    """Build `optimizer=muon` as this subclass of Megatron's, for exactly the weights marked `use_muon`.

    Megatron has no public way to register an optimizer, and would give Muon no stack of matrices.
    `further_arguments` gets the optimizer's config and the model's chunks.
    """
    from megatron.core.optimizer import ParamKey, ParamPredicate, layer_wise_optimizer
    from megatron.core.optimizer import emerging_optimizers as adapters

    stock = adapters._EMERGING_OPTIMIZERS["muon"]
    others = ParamKey(predicate=ParamPredicate(name="muon_excluded", fn=lambda weight: not weight.use_muon))
    adapters._EMERGING_OPTIMIZERS["muon"] = adapters.EmergingOptimizerEntry(
        optimizer_class,
        config_to_kwargs=lambda config, chunks, groups: (
            stock.config_to_kwargs(config, chunks, groups) | further_arguments(config, chunks)
        ),
        default_param_overrides={others: {"optimizer": "adam"}},
    )
    replace(layer_wise_optimizer, "is_managed_by_layer_wise_optimizer", lambda weight: weight.use_muon)
