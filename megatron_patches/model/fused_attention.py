"""The two token mixers under `kernels: fused`: all between their projections and their core is two kernels.

Where Triton does not run, each is its base class. The kernels read the weights of norms and of the
convolution without calling those modules, so they wait for an overlapped parameter gather themselves.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from megatron.core.ssm.gated_delta_net.common import get_parameter_local_cp
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megatron_patches.kernels import backend, delta_rule
from megatron_patches.kernels.attention_inputs_triton import AttentionInputs
from megatron_patches.kernels.delta_inputs_triton import DeltaInputs, Heads
from megatron_patches.kernels.gated_norm_triton import GatedNorm, ProjectedNorm
from megatron_patches.model.attention import DeltaNet, SigmoidDeltaNet
from megatron_patches.model.linear import is_plain_product
from megatron_patches.model.norm import norm_options
from megatron_patches.model.recompute import Recomputable


class _Recomputes:
    """Holds a kernel's outputs from the method that makes them to the one that sees them used."""

    config: Any
    _pending: Recomputable | None = None

    def _free_until_gradient_of(self, result: Tensor) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.free_until_gradient_of(result, self.config)

    def _project(self, gated: Tensor, layer: Any, stock: Callable[[Tensor], Any]) -> Any:
        """The mixer's last step: `layer`, which Megatron applies in `stock`, on the gated norm's output."""
        if self._pending is None or self._pending.fill is not GatedNorm.fill or not is_plain_product(layer):
            output, bias = stock(gated)
            self._free_until_gradient_of(output)
            return output, bias
        inputs, self._pending = self._pending.inputs, None
        ensure_params_ready([layer.weight])
        return ProjectedNorm.apply(gated.detach(), layer.weight, *inputs), None


class FusedAttention(_Recomputes, SelfAttention):
    """Gated attention with QK-norm. Of its activations it keeps the projection and the core's output."""

    _angles: Tensor | None = None
    _has_documents = False

    @staticmethod
    def fits(config: TransformerConfig) -> bool:
        return bool(
            config.qk_layernorm
            and config.normalization == "RMSNorm"
            and config.attention_output_gate
            and config.num_query_groups >= config.tensor_model_parallel_size
            and not config.test_mode
        )

    def forward_pre_attn_and_core_attn(self, *args: Any, **kwargs: Any) -> Tensor:
        """Take plain RoPE away from Megatron. Any other kind it still applies, after our QK-norm."""
        config, angles, packed = self.config, kwargs.get("rotary_pos_emb"), kwargs.get("packed_seq_params")
        is_plain = (
            isinstance(angles, Tensor)
            and not (config.no_rope_freq and config.no_rope_freq[self.layer_number - 1])
            and not config.rotary_interleaved
            and self._yarn_concentration_factor == 1
            and config.attention_cp_layout != "contiguous"
            and kwargs.get("inference_context") is None
            and (packed is None or packed.qkv_format != "thd")
        )
        self._angles, self._has_documents = None, packed is not None
        if is_plain and backend.uses_triton(self.q_layernorm.weight):
            self._angles = kwargs.pop("rotary_pos_emb")
        return super().forward_pre_attn_and_core_attn(*args, **kwargs)

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        weights = self.q_layernorm.weight, self.k_layernorm.weight
        if not backend.uses_triton(weights[0]):
            return super().get_query_key_value_tensors(hidden_states, *args, **kwargs)
        mixed, _ = self.linear_qkv(hidden_states)
        ensure_params_ready(weights)
        heads = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        inputs = mixed.unflatten(2, heads), *weights, self._angles, norm_options(self.config)
        query, key, value, gate = AttentionInputs.apply(*inputs)
        if self._angles is not None and not self._has_documents:  # otherwise the core keeps copies
            self._pending = Recomputable(AttentionInputs.fill, (query, key), inputs)
        return query, key, value, gate

    def _apply_output_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        if not backend.uses_triton(self.q_layernorm.weight):
            return super()._apply_output_gate(x, gate)
        self._free_until_gradient_of(x)
        inputs = x.unflatten(2, gate.shape[2:]), gate, None, norm_options(self.config)
        gated = GatedNorm.apply(*inputs)
        self._pending = Recomputable(GatedNorm.fill, (gated,), inputs)
        return gated.flatten(2)

    def forward_post_core_attn(self, core_attn_out: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._project(core_attn_out, self.linear_proj, super().forward_post_core_attn)


class FusedDeltaNet(_Recomputes, DeltaNet):
    """Gated DeltaNet on fla's fastest rule. It keeps the projection, the rule's output and its systems."""

    @staticmethod
    def fits(config: TransformerConfig) -> bool:
        """Megatron's own fusions, where a user asks for them, stay."""
        return bool(
            config.normalization == "RMSNorm"
            and config.activation_func is F.silu
            and config.gdn_kernel_backend in ("fla", "torch")
            and not (config.gdn_pre_gated_delta_rule_fusion or config.gdn_gated_output_norm_fusion)
        )

    def pre_gated_delta_rule(
        self, qkvzba: Tensor, batch: int, seq_len: int, cp_size: int, cp_group: Any, cu_seqlens_q: Any = None
    ) -> Any:
        if not backend.uses_triton(self.out_norm.weight):
            return super().pre_gated_delta_rule(qkvzba, batch, seq_len, cp_size, cp_group, cu_seqlens_q)
        ensure_params_ready([self.conv1d.weight])
        bounds = cu_seqlens_q if self._documents is None else self._documents.cu_seqlens
        keys, values = self.num_k_heads_local_tp // cp_size, self.num_v_heads_local_tp // cp_size
        inputs = (
            qkvzba,
            get_parameter_local_cp(self.conv1d.weight, 0, cp_group, list(self.in_proj_split_sections[:3])),
            *(get_parameter_local_cp(weight, 0, cp_group) for weight in (self.A_log, self.dt_bias)),
            None if bounds is None else delta_rule.document_of(qkvzba.transpose(0, 1), bounds),
            Heads(keys, self.key_head_dim, values, self.value_head_dim),
        )
        q, k, v, gate, beta, g = DeltaInputs.apply(*inputs)
        if self.gdn_backend == "fla":  # the torch rule keeps copies
            self._pending = Recomputable(DeltaInputs.fill, (q, k, v), inputs)
        if self._documents is not None:
            q, k, v, beta, g = (x.flatten(0, 1)[None] for x in (q, k, v, beta, g))
        return q, k, v, gate, beta, g

    def rule_within_documents(self, **inputs: Any) -> Any:
        out, state = super().rule_within_documents(**inputs)
        self._free_until_gradient_of(out)
        return out, state

    def _apply_gated_norm(self, x: Tensor, gate: Tensor) -> Tensor:
        if not backend.uses_triton(weight := self.out_norm.weight):
            return super()._apply_gated_norm(x, gate)
        ensure_params_ready([weight])
        options = norm_options(self.config)._replace(silu=not isinstance(self, SigmoidDeltaNet))
        # Written with time first, so that Megatron's transpose copies nothing.
        inputs = x.reshape(gate.shape).transpose(0, 1), gate.transpose(0, 1), weight, options
        gated = GatedNorm.apply(*inputs)
        if self.cp_size == 1 and not self.recompute_norm_out:
            self._pending = Recomputable(GatedNorm.fill, (gated,), inputs)
        return gated.transpose(0, 1)

    def forward_post_core_attn(self, norm_out: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._project(norm_out, self.out_proj, super().forward_post_core_attn)


class FusedSigmoidDeltaNet(FusedDeltaNet, SigmoidDeltaNet):
    """Qwen3.8-Next's variant."""
