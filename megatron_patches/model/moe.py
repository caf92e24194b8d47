"""An MoE layer that carries routing as [tokens, K] indices from the router to the combine."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.jit import jit_fuser
from megatron.core.tensor_observation import is_observing_tensor
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.routing import route
from megatron_patches.megatron_args import table


class IndexRouter(TopKRouter):
    """Megatron's router, returning weights and expert indices of shape [tokens, K]."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        # Anything beyond plain `topk(sigmoid + bias)` needs the dense logits: Megatron's code does that.
        self.is_plain = (
            self.score_function == "sigmoid"
            and self.routing_type == "none"
            and (config.moe_router_dtype == "fp32" or config.params_dtype == torch.float32)
            and not table.switched_on(vars(config), stock="router")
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
        weights, experts = route(input.flatten(0, -2), self.weight, self.expert_bias, self.topk)
        sort_assignments(experts, self.num_experts)  # now, so that the counter can use it too
        if self.config.moe_router_topk_scaling_factor:
            weights = weights * self.config.moe_router_topk_scaling_factor
        return weights, experts


class IndexMoELayer(MoELayer):
    """An MoE layer that dispatches by index. Megatron has no slot for that, so it replaces `forward`."""

    def forward(
        self, hidden_states: Tensor, *, padding_mask: Tensor | None = None, **routing: Any
    ) -> tuple[Tensor, None]:
        """Mix the experts' outputs. Further keywords are those of Megatron's `route`."""
        mix: Any = partial(self._mix, **routing)
        if self.moe_layer_recompute and self.training:
            return tensor_parallel.checkpoint(mix, False, hidden_states, padding_mask), None
        return mix(hidden_states, padding_mask), None

    def _mix(self, hidden_states: Tensor, padding_mask: Tensor | None, **routing: Any) -> Tensor:
        weights_TK, experts_TK = self.route(hidden_states, padding_mask, **routing)
        x_TH = hidden_states.flatten(0, -2)
        mix = self.experts if self.ep_group.size() == 1 else self._mix_across_ranks
        out = mix(x_TH, experts_TK, weights_TK).view_as(hidden_states)
        return out + self.shared_experts_compute(hidden_states) if self.use_shared_expert else out

    def _mix_across_ranks(self, x_TH: Tensor, experts_TK: Tensor, weights_TK: Tensor) -> Tensor:
        group, local = self.ep_group, self.num_local_experts
        assignments = sort_assignments(experts_TK, self.config.num_moe_experts)
        order_A, sent_E = assignments.order, assignments.counts()
        received_E = torch.empty_like(sent_E)
        dist.all_to_all_single(received_E, sent_E, group=group)
        place_TK = order_A.argsort().view_as(experts_TK)
        rows = _Copies.apply(x_TH, order_A, place_TK)
        # The layer's one wait for the device: an all-to-all takes its sizes from the host.
        sent, received = torch.stack((sent_E, received_E)).view(2, -1, local).sum(-1).tolist()

        rows = tensor_parallel.all_to_all(group, rows, received, sent)
        experts = torch.repeat_interleave(received_E, output_size=len(rows)) % local
        rows = self.experts(rows, experts[:, None], weights_TK.new_ones(len(rows), 1))
        rows = tensor_parallel.all_to_all(group, rows, sent, received)
        y_TKH = _Copies.apply(rows, place_TK.flatten(), order_A[:, None]).unflatten(0, place_TK.shape)
        return _weighted_sum(y_TKH, weights_TK)


@jit_fuser
def _weighted_sum(y_TKH: Tensor, weights_TK: Tensor) -> Tensor:
    return (y_TKH * weights_TK[..., None]).sum(1).to(y_TKH.dtype)


class _Copies(torch.autograd.Function):
    """K copies of each row, in the given order. Knowing each copy's place makes the backward a gather."""

    @staticmethod
    def forward(ctx: Any, x_TH: Tensor, order_A: Tensor, place_TK: Tensor) -> Tensor:
        ctx.save_for_backward(place_TK)
        return x_TH.index_select(0, order_A // place_TK.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_AH: Tensor) -> Any:
        return torch.nn.functional.embedding_bag(ctx.saved_tensors[0], grad_AH, mode="sum"), None, None
