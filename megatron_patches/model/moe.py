"""An MoE layer that carries routing as [tokens, K] indices from the router to the combine."""

from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.exchange import Exchange
from megatron_patches.kernels.shared_expert import SharedExpert
from megatron_patches.model.linear import is_hooked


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
        x_TH, exchange = hidden_states.flatten(0, -2), None
        if self.ep_group.size() > 1:
            fused = self.experts.fused and backend.uses_triton(x_TH)
            exchange = Exchange(
                sort_assignments(experts_TK, self.config.num_moe_experts, fused), self.ep_group
            )
        shared = self._shared_weights()
        stock = None if shared else self.shared_experts_compute(hidden_states)  # while the counts travel
        out = self.experts(x_TH, experts_TK, weights_TK, shared=shared, exchange=exchange)
        return out.view_as(hidden_states) if stock is None else out.view_as(hidden_states) + stock

    def _shared_weights(self) -> SharedExpert | None:
        """The shared expert's weights, unless Megatron's module must run it.

        That is when it is sliced, recomputed or quantised, or its layers are being recorded.
        """
        module = self.shared_experts
        if (
            type(module) is not SharedExpertMLP
            or self.tp_group.size() > 1
            or self.shared_experts_recompute
            or self.config.quant_recipe is not None
            or any(map(is_hooked, (module.linear_fc1, module.linear_fc2)))
        ):
            return None
        weights = SharedExpert(module.linear_fc1.weight, module.linear_fc2.weight, module.gate_weight)
        ensure_params_ready(weights)  # what the modules' hooks do under an overlapped parameter gather
        return weights
