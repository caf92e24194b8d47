"""Let Megatron's softmax routers have a bias. Megatron refuses one in its config, and ignores it in top-K."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_patches.compat.patch import around
from megatron_patches.kernels.scores import biased_logits


@functools.cache
def allow_softmax_bias_in_config() -> None:
    """Let a config have softmax scores and `moe_router_enable_expert_bias`, and its routers use the bias."""
    from megatron.core.transformer import TransformerConfig

    choose_with_softmax_bias()

    @around(TransformerConfig, "__post_init__", "self")
    def unless_refused(original: Callable[[Any], None], config: Any) -> None:
        is_hidden = config.moe_router_score_function == "softmax" and config.moe_router_enable_expert_bias
        # That one takes no bias with any scores, so Megatron must see the flag, and refuse.
        if not is_hidden or config.moe_virtual_expert_load_balance:
            return original(config)
        config.moe_router_enable_expert_bias = False
        try:
            original(config)
        finally:
            config.moe_router_enable_expert_bias = True


@functools.cache
def choose_with_softmax_bias() -> None:
    """Have a softmax router that holds a bias choose on biased logits, and weigh by the logits alone.

    Megatron's own function still chooses, so groups, replay and Transformer Engine's fusion stay its own.
    Any other router is unaffected. It suits megatron-core 0.16 to 0.21.
    """
    from megatron.core.transformer.moe import router

    @around(router, "topk_routing_with_score_function", "logits", "topk")
    def with_bias(original: Callable[..., Any], logits: Tensor, topk: int, **options: Any) -> Any:
        bias_E = options.get("expert_bias")
        if bias_E is None or options["score_function"] != "softmax":
            return original(logits, topk, **options)
        keys_TE = biased_logits(logits.detach(), bias_E)
        chosen = original(keys_TE, topk, **options | {"expert_bias": None})[1]
        if chosen.dtype == torch.bool:
            experts_TK = keys_TE.masked_fill(~chosen, -torch.inf).topk(topk).indices
        else:
            experts_TK = chosen.long()
        if options["use_pre_softmax"]:
            weights_TK = logits.softmax(-1, dtype=torch.float32).gather(1, experts_TK)
        else:
            weights_TK = logits.gather(1, experts_TK).softmax(-1, dtype=torch.float32)
        weights_TK = (weights_TK * (options.get("scaling_factor") or 1)).type_as(logits)
        if options.get("dense_output"):
            return weights_TK, chosen
        return torch.zeros_like(logits).scatter(1, experts_TK, weights_TK), chosen
