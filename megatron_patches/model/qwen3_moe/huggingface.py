"""Qwen3-MoE as transformers' `Qwen3MoeForCausalLM`."""

from typing import ClassVar

from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.mapping import Config, Mapping
from megatron_patches.model.huggingface.saved import Saved


class Qwen3MoE(Mapping):
    architecture = "qwen3-moe"
    model_types = ("qwen3_moe",)
    class_name = "Qwen3Moe"
    defaults: ClassVar[Config] = Mapping.defaults | {"norm_topk_prob": False}

    def read_attention(self, keys: Keys) -> Config:
        keys.require("attention_bias", False)  # it is also the output's, which Megatron ties to the MLP's
        keys.require("qkv_bias", False)  # Qwen3-Coder has this and the next
        keys.require("use_qk_norm", True)
        keys.require("use_sliding_window", False)
        keys.ignore("sliding_window", "max_window_layers")
        keys.require("layer_types", ["full_attention"] * self.flags["num_layers"])
        keys.require("shared_expert_intermediate_size", 0)
        flags = super().read_attention(keys)
        if flags["rotary_percent"] != 1:
            keys.refuse("partial_rotary_factor", "Qwen3-MoE rotates whole heads")
        return flags

    @classmethod
    def describe(cls, saved: Saved) -> Config:
        config = super().describe(saved)
        saved.refuse_if(config["rope_parameters"].pop("partial_rotary_factor", 1) != 1, "rotary_percent")
        saved.refuse_if(saved["moe_shared_expert_intermediate_size"], "moe_shared_expert_intermediate_size")
        return config


MAPPING = Qwen3MoE
