"""A model that `idbal export` wrote: transformers' Qwen models with the router that they were trained with.

This file travels with the weights, so it imports nothing of id-balancing.
Shapes in names: T tokens, E experts, K experts a token, G groups of experts.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask, create_recurrent_attention_mask
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4
from transformers.utils.deprecation import deprecate_kwarg

from .configuration_id_balancing import IDBalancingQwen3NextConfig, IDBalancingQwen4ExpConfig

#: A rounded bias picks other experts. The norm's weight is Megatron's plus 1, which 16 bits cannot hold.
FP32_WEIGHTS = ["mlp.gate.expert_bias", "linear_attn.norm.weight"]


class Router(qwen3.Qwen3NextTopKRouter):
    """Picks the K largest `score + bias`, and weighs them by their scores alone. It computes in fp32."""

    expert_bias: Tensor | None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.settings = config.router
        # A stock Qwen class only warns of a bias that it has no place for, and then routes wrongly.
        # It does refuse a weight of another shape: hence the leading axis.
        self.weight = nn.Parameter(torch.zeros(1, config.num_experts, config.hidden_size))
        bias = torch.zeros(config.num_experts, dtype=torch.float32) if self.settings["biased"] else None
        self.register_buffer("expert_bias", bias)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits_TE = hidden_states.flatten(0, -2).float() @ self.weight[0].float().T
        if self.settings["score_function"] == "sigmoid":
            scores_TE = logits_TE.sigmoid()
            merit_TE = scores_TE if self.expert_bias is None else scores_TE + self.expert_bias
        else:
            scores_TE = logits_TE.softmax(-1)
            merit_TE = logits_TE if self.norm_topk_prob else scores_TE
        if self.settings["groups_per_token"]:
            merit_TE = self._within_best_groups(merit_TE)
        experts_TK = merit_TE.topk(self.top_k).indices
        weights_TK = scores_TE.gather(1, experts_TK)
        if self.norm_topk_prob:
            weights_TK = weights_TK / (weights_TK.sum(-1, keepdim=True) + 1e-20)
        return logits_TE, weights_TK * self.settings["scaling_factor"], experts_TK

    def _within_best_groups(self, merit_TE: Tensor) -> Tensor:
        """Keep only the experts of each token's best groups.

        A group counts with as many of its best experts as a token takes from a group on average.
        """
        groups, kept = self.settings["groups"], self.settings["groups_per_token"]
        grouped = merit_TE.unflatten(1, (groups, -1))
        merit_TG = grouped.topk(self.top_k // kept).values.sum(-1)
        penalty_TG = torch.full_like(merit_TG, -torch.inf).scatter(1, merit_TG.topk(kept).indices, 0.0)
        return (grouped + penalty_TG[..., None]).flatten(1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to`, `.half` and the like move the bias, but not round it."""
        bias = self.expert_bias
        super()._apply(fn, recurse)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self


class _KeepsFastExperts:
    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Allow fast experts. transformers would judge by this file alone, and loop over them."""
        return True


class IDBalancingQwen3NextForCausalLM(_KeepsFastExperts, qwen3.Qwen3NextForCausalLM):
    config_class = IDBalancingQwen3NextConfig
    _keep_in_fp32_modules_strict = FP32_WEIGHTS

    def __init__(self, config: IDBalancingQwen3NextConfig) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            if index not in config.mlp_only_layers:
                layer.mlp.gate = Router(config)
        self.post_init()


class DenseQwen4ExpModel(_KeepsFastExperts, qwen4.Qwen4ExpTextModel):
    """Qwen4-Exp with Qwen3-Next's attention, which has no indexer and takes an ordinary causal mask."""

    config_class = IDBalancingQwen4ExpConfig
    _can_record_outputs: ClassVar[dict[str, Any]] = qwen3.Qwen3NextModel._can_record_outputs | {
        "hidden_states": qwen4.Qwen4ExpTextDecoderLayer
    }

    def __init__(self, config: IDBalancingQwen4ExpConfig) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.layers):
            if layer.layer_type == "full_attention":
                layer.self_attn = qwen3.Qwen3NextAttention(config, index)
            if index in (config.mlp_only_layers or ()):
                layer.mlp = qwen4.Qwen4ExpTextMLP(config)
            else:
                layer.mlp.gate = Router(config)
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        masks = attention_mask
        if not isinstance(masks, dict):
            embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            inputs = {"inputs_embeds": embedded, "attention_mask": masks, "position_ids": position_ids}
            masks = {
                "full_attention": create_causal_mask(config=self.config, cache=cache, **inputs),
                "linear_attention": create_recurrent_attention_mask(
                    config=self.config, cache=cache, **inputs
                ),
            }
        return super().forward(
            input_ids=input_ids,
            attention_mask=masks | {"indexed_attention": masks.get("full_attention")},
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            **kwargs,
        )


class IDBalancingQwen4ExpForCausalLM(_KeepsFastExperts, qwen4.Qwen4ExpForCausalLM):
    config_class = IDBalancingQwen4ExpConfig
    _keep_in_fp32_modules_strict = FP32_WEIGHTS

    def __init__(self, config: IDBalancingQwen4ExpConfig) -> None:
        super().__init__(config)
        self.model = DenseQwen4ExpModel(config)
        self.post_init()
