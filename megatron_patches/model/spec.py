"""The layers that the families share: Megatron's modules (Transformer Engine's where installed) and ours."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import get_backend_from_config
from megatron.core.models.gpt import experimental_attention_variant_module_specs as patterns
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlockSubmodules,
    get_mtp_layer_spec_for_backend,
)
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
    get_transformer_layer_offset,
)
from torch import nn

from megatron_patches.megatron_args import table
from megatron_patches.model.attention import CausalAttention
from megatron_patches.model.experts import StackedExperts
from megatron_patches.model.fused_attention import FusedAttention
from megatron_patches.model.head import FusedLossModel
from megatron_patches.model.moe import IndexMoELayer
from megatron_patches.model.router import IndexRouter

CAUSAL = {"attn_mask_type": AttnMaskType.causal}


class Specs:
    """Says what a model is built from. `model` is its `FamilyConfig`."""

    model_class: ClassVar[type[FusedLossModel]] = FusedLossModel
    experts_class: ClassVar[type[StackedExperts]] = StackedExperts

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.transformer

    @classmethod
    def configure(cls, model: Any, args: Namespace) -> None:
        """Complete or refuse the config. This runs before a job writes anything."""

    def vocabulary(self) -> int:
        return self.model.vocab_size

    def stage(self, vp_stage: int | None, pp_rank: int) -> tuple[Any, Any]:
        """The specs of a pipeline stage's layers, and of its MTP modules or None."""
        raise NotImplementedError

    def with_fast_path(self, stock: Any) -> Any:
        """Megatron's spec of an MoE layer, with those of our parts that apply."""
        if "experts" in self.model.stock_parts:
            return stock
        parts = replace(stock.keywords["submodules"], experts=self.experts_class)
        if "dispatcher" in self.model.stock_parts:
            return partial(MoELayer, submodules=parts)
        return partial(IndexMoELayer, submodules=replace(parts, router=IndexRouter))


class FamilyModel(FusedLossModel):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_modules()
        if self.config.perform_initialization and self.config.tensor_model_parallel_size > 1:
            self._redraw_sliced_weights()

    def add_modules(self) -> None:
        """Add what Megatron's GPT model has no slot for."""

    def _redraw_sliced_weights(self) -> None:
        """Draw anew the weights that Megatron takes from the generator that tensor-parallel ranks share."""
        with get_cuda_rng_tracker().fork():
            for module in self.modules():
                if isinstance(module, nn.Conv1d):
                    module.reset_parameters()
                if isinstance(offset := getattr(module, "softmax_offset", None), nn.Parameter):
                    self.config.init_method(offset)


class FamilySpecs(Specs):
    """A pre-norm decoder with grouped attention. A family overrides what differs.

    Its weights and checkpoint keys are the same with Transformer Engine and without.
    """

    model_class: ClassVar[type[FusedLossModel]] = FamilyModel

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.backend = get_backend_from_config(self.config)
        self.norm = self.backend.layer_norm(rms_norm=self.config.normalization == "RMSNorm")

    @classmethod
    def configure(cls, model: Any, args: Namespace) -> None:
        # Number each layer in a checkpoint, as an import does. Megatron stacks layers that are all alike.
        model.transformer.hetereogenous_dist_checkpoint = True

    def stage(self, vp_stage: int | None, pp_rank: int) -> tuple[Any, Any]:
        config = self.config
        layers = [self.layer(*each) for each in enumerate(patterns.get_moe_layer_pattern(config))]
        first = get_transformer_layer_offset(config, vp_stage, pp_rank)
        layers = layers[first : first + get_num_layers_to_build(config, vp_stage, pp_rank)]
        modules = [self.mtp()] * (1 if config.mtp_use_repeated_layer else config.mtp_num_layers or 0)
        mtp = MultiTokenPredictionBlockSubmodules(layer_specs=modules) if modules else None
        return TransformerBlockSubmodules(layers, self.final_norm()), mtp

    def final_norm(self) -> Any:
        return self.norm

    def mtp(self) -> ModuleSpec:
        """One MTP module, around a full-attention MoE layer."""
        rms_norm = self.config.normalization == "RMSNorm"
        return get_mtp_layer_spec_for_backend(self.layer(None, is_moe=True), self.backend, rms_norm)

    def layer(self, index: int | None, is_moe: bool) -> ModuleSpec:
        """A layer of the backbone, or with None that of an MTP module."""
        parts = self.sublayers(index, is_moe)
        parts.input_layernorm = parts.pre_mlp_layernorm = self.norm
        parts.self_attn_bda = parts.mlp_bda = get_bias_dropout_add
        parts.sharded_state_dict_keys_map.update(self.norm_keys(index))
        if not is_moe:
            parts.sharded_state_dict_keys_map["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
        return ModuleSpec(TransformerLayer, submodules=parts)

    def sublayers(self, index: int | None, is_moe: bool) -> TransformerLayerSubmodules:
        mlp = self._moe() if is_moe else self._dense()
        return TransformerLayerSubmodules(self_attention=self.mixer(index), mlp=mlp)

    def norm_keys(self, index: int | None) -> dict[str, str]:
        """The keys that the mixer's norms have in stock Megatron, where each is fused into a linear layer."""
        return {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}

    def mixer(self, index: int | None) -> ModuleSpec:
        qk_norm = self.norm if self.config.qk_layernorm else None
        parts = SelfAttentionSubmodules(
            linear_qkv=self.backend.column_parallel_linear(),
            core_attention=self.core_attention(),
            linear_proj=self.backend.row_parallel_linear(),
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        )
        is_fused = self.config.fused_kernels and FusedAttention.fits(self.config)
        return ModuleSpec(FusedAttention if is_fused else SelfAttention, params=CAUSAL, submodules=parts)

    def core_attention(self) -> Any:
        is_local = self.config.transformer_impl == "local"
        is_plain = not table.switched_on(vars(self.config), stock="attention")
        return CausalAttention if is_local and is_plain else self.backend.core_attention()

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
        return self.with_fast_path(stock)
