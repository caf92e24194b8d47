"""A model that `idbal export` wrote: one of transformers' models, with the router that it was trained with.

These files travel with the weights, so they import nothing of id-balancing.
"""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask, create_recurrent_attention_mask
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.glm4_moe import modeling_glm4_moe as glm
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import OutputRecorder

from .configuration_id_balancing import (
    IDBalancingDeepseekV3Config,
    IDBalancingGlm4MoeConfig,
    IDBalancingQwen3MoeConfig,
    IDBalancingQwen3NextConfig,
    IDBalancingQwen4ExpConfig,
)
from .packing_id_balancing import SeparatesSamples, packed_arguments
from .routing_id_balancing import Router

#: A rounded bias picks other experts. The norm's weight is Megatron's plus 1, which 16 bits cannot hold.
FP32_WEIGHTS = ["mlp.gate.expert_bias", "linear_attn.norm.weight"]


class Qwen3NextDeltaNet(SeparatesSamples, qwen3.Qwen3NextGatedDeltaNet):
    pass


class Qwen4ExpDeltaNet(SeparatesSamples, qwen4.Qwen4ExpTextGatedDeltaNet):
    pass


class Qwen3NextModel(qwen3.Qwen3NextModel):
    def adapt(self, layer: Any, index: int) -> None:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn = Qwen3NextDeltaNet(self.config, index)


class DeepseekV3Model(deepseek.DeepseekV3Model):
    def adapt(self, layer: Any, index: int) -> None:
        for norm in filter(None, (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm)):
            norm.variance_epsilon = self.config.latent_norm_eps


class DenseQwen4ExpModel(qwen4.Qwen4ExpTextModel):
    """Qwen4-Exp with Qwen3-Next's attention, which has no indexer and takes an ordinary causal mask."""

    _can_record_outputs: ClassVar[dict[str, Any]] = qwen3.Qwen3NextModel._can_record_outputs | {
        "hidden_states": qwen4.Qwen4ExpTextDecoderLayer
    }

    def adapt(self, layer: Any, index: int) -> None:
        if layer.layer_type == "full_attention":
            layer.self_attn = qwen3.Qwen3NextAttention(self.config, index)
        else:
            layer.linear_attn = Qwen4ExpDeltaNet(self.config, index)
        if index in (self.config.mlp_only_layers or ()):
            layer.mlp = qwen4.Qwen4ExpTextMLP(self.config)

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


class _Exported:
    """What each class of an export has, before all else."""

    _keep_in_fp32_modules_strict = FP32_WEIGHTS

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Allow fast experts. transformers would judge by this file alone, and loop over them."""
        return True


def _define_classes(config_class: Any, pretrained: Any, backbone: Any, causal_lm: Any) -> None:
    """Define a family's model and its two heads in this module, named as its config is.

    The other arguments are the classes that they extend. A backbone may `adapt` each of its layers.
    """

    class Model(_Exported, backbone):
        _can_record_outputs = backbone._can_record_outputs | {
            "router_logits": OutputRecorder(Router, index=0)
        }

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.embed_tokens.padding_idx = None  # the end token pads, and must still learn
            mtp = range(len(self.layers), len(self.layers) + getattr(config, "num_mtp_layers", 0))
            self._keys_to_ignore_on_load_unexpected = {r"^mtp\.", *(rf"\.layers\.{index}\." for index in mtp)}
            for index, layer in enumerate(self.layers):
                if hasattr(self, "adapt"):
                    self.adapt(layer, index)
                if hasattr(layer.mlp, "gate"):
                    layer.mlp.gate = Router(config, layer.mlp.gate.num_experts)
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
            arguments = {"attention_mask": attention_mask, "position_ids": position_ids} | kwargs
            if (tokens := input_ids if inputs_embeds is None else inputs_embeds) is not None:
                ends = kwargs.get("cu_seq_lens_q")
                arguments |= packed_arguments(tokens, attention_mask, position_ids, ends, cache)
            return super().forward(input_ids=input_ids, cache=cache, inputs_embeds=inputs_embeds, **arguments)

    class ForCausalLM(_Exported, causal_lm):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = Model(config)
            self.post_init()

    class ForSequenceClassification(_Exported, GenericForSequenceClassification, pretrained):
        def __init__(self, config: Any) -> None:
            pretrained.__init__(self, config)  # the generic head's `AutoModel` would ask for trust again
            self.num_labels, self.model = config.num_labels, Model(config)
            self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
            self.post_init()

    for defined in (Model, ForCausalLM, ForSequenceClassification):
        name = config_class.__name__.removesuffix("Config") + defined.__name__
        defined.config_class, defined.__name__, defined.__qualname__ = config_class, name, name
        globals()[name] = defined


_define_classes(
    IDBalancingQwen4ExpConfig, qwen4.Qwen4ExpPreTrainedModel, DenseQwen4ExpModel, qwen4.Qwen4ExpForCausalLM
)
_define_classes(
    IDBalancingQwen3NextConfig, qwen3.Qwen3NextPreTrainedModel, Qwen3NextModel, qwen3.Qwen3NextForCausalLM
)
_define_classes(
    IDBalancingQwen3MoeConfig,
    qwen3_moe.Qwen3MoePreTrainedModel,
    qwen3_moe.Qwen3MoeModel,
    qwen3_moe.Qwen3MoeForCausalLM,
)
_define_classes(
    IDBalancingDeepseekV3Config,
    deepseek.DeepseekV3PreTrainedModel,
    DeepseekV3Model,
    deepseek.DeepseekV3ForCausalLM,
)
_define_classes(
    IDBalancingGlm4MoeConfig, glm.Glm4MoePreTrainedModel, glm.Glm4MoeModel, glm.Glm4MoeForCausalLM
)
