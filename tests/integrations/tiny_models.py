"""Tiny models of transformers, made by shrinking each one's default config."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

EXPERTS, TOPK, VOCABULARY, LAYERS = 8, 2, 64, 3
SIZES = {
    16: "moe_intermediate_size intermediate_size shared_intermediate_size expert_ffn_hidden_size q_lora_rank "
    "kv_lora_rank ffn_hidden_size moe_shared_expert_intermediate_size shared_expert_intermediate_size "
    "dense_intermediate_size share_expert_dim o_lora_rank first_dense_intermediate_size moe_hidden_size "
    "shared_experts_intermediate_size linear_head_dim",
    32: "hidden_size",
    TOPK: "num_attention_heads num_key_value_heads linear_num_heads index_n_heads "
    "num_sliding_attention_heads num_experts_per_tok num_experts_per_token moe_k moe_topk",
    EXPERTS: "n_routed_experts num_experts num_local_experts moe_num_experts",
    VOCABULARY: "vocab_size",
    LAYERS: "num_hidden_layers",
    1: "first_k_dense_replace n_group num_expert_group topk_group o_groups",
    0: "pad_token_id",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
GROUPS = {"n_group": 4, "topk_group": 2}
_SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse"]}
#: What some models need besides.
OWN = {
    "beam": _SPARSE,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe", "moe"], "num_key_value_heads": 1},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [16, 16],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    },
    "glm4v_moe": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "glm5_next": _SPARSE,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    "longcat_flash": {"num_layers": 1, "zero_expert_num": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p7": _SPARSE | {"sliding_window": 8},
}


def tiny_config(kind, **settings):
    default = AutoConfig.for_model({"inkling": "inkling_text"}.get(kind, kind)).get_text_config()
    known = default.to_dict()
    small = {name: size for name, size in SMALL.items() if name in known}
    return type(default)(**small | {"initializer_range": 0.2} | OWN.get(kind, {}) | settings)


def tiny_model(kind="deepseek_v3", seed=0, **settings):
    """In training mode. A model without a causal head of its own is its text model."""
    config = tiny_config(kind, **settings)
    torch.manual_seed(seed)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(config).train()
    return getattr(transformers, type(config).__name__.replace("Config", "Model"))(config).train()
