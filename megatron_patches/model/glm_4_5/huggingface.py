"""GLM-4.5 as transformers' `Glm4MoeForCausalLM`."""

from typing import ClassVar

from megatron_patches.model.huggingface.deepseek_moe import DeepSeekMoE
from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.mapping import Config
from megatron_patches.model.huggingface.saved import Saved


class Glm(DeepSeekMoE):
    architecture = "glm-4.5"
    model_types = ("glm4_moe",)
    class_name = "Glm4Moe"
    fixed: ClassVar[Config] = DeepSeekMoE.fixed | {"add_qkv_bias": None, "qk_layernorm": None}
    defaults: ClassVar[Config] = DeepSeekMoE.defaults | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}

    def read_attention(self, keys: Keys) -> Config:
        return super().read_attention(keys) | {
            "add_qkv_bias": keys.get("attention_bias", bool, False),
            "qk_layernorm": keys.get("use_qk_norm", bool, False),
        }

    @classmethod
    def describe_layers(cls, saved: Saved) -> Config:
        return super().describe_layers(saved) | {
            "num_key_value_heads": saved["num_query_groups"],
            "head_dim": saved["kv_channels"],
            "attention_bias": saved["add_qkv_bias"],
            "use_qk_norm": saved["qk_layernorm"],
        }


MAPPING = Glm
