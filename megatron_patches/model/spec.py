"""The Qwen-Next layer specs: Megatron's modules (Transformer Engine's where installed) and ours."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import get_backend_from_config
from megatron.core.models.gpt import experimental_attention_variant_module_specs as patterns
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_token_prediction import get_mtp_layer_spec_for_backend
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from megatron_patches.megatron_args import table
from megatron_patches.model.attention import CausalAttention, DeltaNet, SigmoidDeltaNet
from megatron_patches.model.experts import StackedExperts
from megatron_patches.model.fused_attention import FusedAttention, FusedDeltaNet, FusedSigmoidDeltaNet
from megatron_patches.model.gated_residual import GatedResidualLayer, GatedResidualMTPLayer, StreamReader
from megatron_patches.model.moe import IndexMoELayer
from megatron_patches.model.router import IndexRouter


class LayerSpecs:
    """Builds the layers' specs.

    `gated` selects Qwen3.8-Next over Qwen3-Next; `stock` names the MoE parts that stay Megatron's.
    """

    def __init__(self, config: TransformerConfig, gated: bool, stock: list[str]) -> None:
        self.config, self.gated, self.stock = config, gated, stock
        self.backend = get_backend_from_config(config)
        self.norm = self.backend.layer_norm(rms_norm=config.normalization == "RMSNorm")

    def backbone(self) -> list[ModuleSpec]:
        """One spec for each layer of the whole model."""
        linear = patterns.get_linear_attention_pattern(self.config)
        return list(map(self._layer, linear, patterns.get_moe_layer_pattern(self.config)))

    def mtp(self) -> ModuleSpec:
        """One MTP module, around a full-attention MoE layer."""
        rms_norm = self.config.normalization == "RMSNorm"
        spec = get_mtp_layer_spec_for_backend(self._layer(linear=False, moe=True), self.backend, rms_norm)
        if not self.gated:
            return spec
        return ModuleSpec(GatedResidualMTPLayer, submodules=replace(spec.submodules, layer_norm=StreamReader))

    def _layer(self, linear: bool, moe: bool) -> ModuleSpec:
        parts = TransformerLayerSubmodules(
            self_attention=self._delta_net() if linear else self._attention(),
            mlp=self._moe() if moe else self._dense(),
        )
        if self.gated:
            return ModuleSpec(GatedResidualLayer, submodules=parts)
        parts.input_layernorm = parts.pre_mlp_layernorm = self.norm
        parts.self_attn_bda = parts.mlp_bda = get_bias_dropout_add
        # Save each norm under the key that it has in stock Megatron, where it is fused into a linear.
        keys = parts.sharded_state_dict_keys_map
        keys["input_layernorm."] = f"self_attention.{'in_proj' if linear else 'linear_qkv'}.layer_norm_"
        if not moe:
            keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
        return ModuleSpec(TransformerLayer, submodules=parts)

    def _delta_net(self) -> ModuleSpec:
        parts = GatedDeltaNetSubmodules(
            in_proj=self.backend.column_parallel_linear(),
            out_norm=self.norm,
            out_proj=self.backend.row_parallel_linear(),
        )
        if self.config.fused_kernels and FusedDeltaNet.fits(self.config):
            return ModuleSpec(FusedSigmoidDeltaNet if self.gated else FusedDeltaNet, submodules=parts)
        return ModuleSpec(SigmoidDeltaNet if self.gated else DeltaNet, submodules=parts)

    def _attention(self) -> ModuleSpec:
        qk_norm = self.norm if self.config.qk_layernorm else None
        local = self.config.transformer_impl == "local"
        fused = local and not table.switched_on(vars(self.config), stock="attention")
        parts = SelfAttentionSubmodules(
            linear_qkv=self.backend.column_parallel_linear(),
            core_attention=CausalAttention if fused else self.backend.core_attention(),
            linear_proj=self.backend.row_parallel_linear(),
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        )
        module = (
            FusedAttention
            if self.config.fused_kernels and FusedAttention.fits(self.config)
            else SelfAttention
        )
        return ModuleSpec(module, params={"attn_mask_type": AttnMaskType.causal}, submodules=parts)

    def _dense(self) -> Any:
        parts = MLPSubmodules(
            linear_fc1=self.backend.column_parallel_linear(),
            activation_func=self.backend.activation_func() if self.config.use_te_activation_func else None,
            linear_fc2=self.backend.row_parallel_linear(),
        )
        return partial(MLP.as_mlp_submodule, submodules=parts)

    def _moe(self) -> Any:
        config = self.config
        stock = get_moe_module_spec_for_backend(
            self.backend, config.num_moe_experts, config.moe_grouped_gemm, config.use_te_activation_func
        )
        if "experts" in self.stock:
            return stock
        parts = replace(stock.keywords["submodules"], experts=StackedExperts)
        if "dispatcher" in self.stock:
            return partial(MoELayer, submodules=parts)
        return partial(IndexMoELayer, submodules=replace(parts, router=IndexRouter))
