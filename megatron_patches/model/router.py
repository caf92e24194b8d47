"""A router that returns [tokens, K] weights and expert indices, with no dense [tokens, E] gradient."""

from typing import Any

import torch
from megatron.core.tensor_observation import is_observing_tensor
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.routing import route
from megatron_patches.megatron_args import table


class IndexRouter(TopKRouter):
    """Megatron's router, returning weights and expert indices of shape [tokens, K]."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        # A balancing loss, a histogram and a softmax over all experts need the dense logits and their
        # gradient: Megatron's code does those.
        self.is_plain = (
            self.score_function in ("sigmoid", "softmax")
            and self.routing_type == "none"
            and (config.moe_router_dtype == "fp32" or config.params_dtype == torch.float32)
            and not table.switched_on(vars(config), stock="router")
        )
        kept = config.moe_router_group_topk
        self.groups = (
            (config.moe_router_num_groups, kept) if kept and kept < config.moe_router_num_groups else None
        )

    def _dense_route_indices_dtype(self) -> torch.dtype:
        return torch.int64

    def forward(
        self, input: Tensor, padding_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        observed = any(map(is_observing_tensor, ("router_logits", "router_scores", "router_diagnostics")))
        if observed or self.is_hash_layer or not self.is_plain:
            weights, experts = super().forward(input, padding_mask, **kwargs)
            # Transformer Engine's fused router returns compact indices but dense weights.
            return (weights if weights.shape == experts.shape else weights.gather(1, experts)), experts
        self._maintain_float32_expert_bias()
        x_TH, softmax = input.flatten(0, -2), self.score_function == "softmax"
        weights, experts = route(x_TH, self.weight, self.expert_bias, self.topk, softmax, self.groups)
        fused = getattr(self.config, "fused_kernels", False) and backend.uses_triton(x_TH)
        sort_assignments(experts, self.num_experts, fused)  # now, so that the counter can use it too
        if self.config.moe_router_topk_scaling_factor:
            weights = weights * self.config.moe_router_topk_scaling_factor
        return weights, experts
