"""Small models of every family, as transformers' own classes. No two widths are equal."""

import sys

import torch

VOCABULARY = 128
COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "intermediate_size": 56,
    "moe_intermediate_size": 20,
    "num_attention_heads": 6,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 256,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
SIGMOID = {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 16,
    "v_head_dim": 14,
}
LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "shared_expert_intermediate_size": 40,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
}
BASES = {
    "deepseek_v3": SIGMOID | LATENT,
    "glm4_moe": SIGMOID | GROUPED | {"attention_bias": True},
    "qwen3_moe": GROUPED | {"num_experts": 12, "norm_topk_prob": True},
    "qwen3_next": GROUPED | LINEAR | {"num_experts": 12},
}


def yarn(**options):
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
    return {"rope_parameters": rope | options}


#: A model type, and what differs from its base.
MODELS = {
    "deepseek": ("deepseek_v3", GROUPS | yarn(mscale=1.0, mscale_all_dim=1.0)),
    "kimi": (
        "deepseek_v3",
        yarn(mscale=0.7, mscale_all_dim=1.3, beta_fast=1.0) | {"rms_norm_eps": 0.01, "n_shared_experts": 2},
    ),
    "deepseek, no query rank, halves rotate, tied": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "tie_word_embeddings": True},
    ),
    "deepseek, plain YaRN, no dense layer, top-1": (
        "deepseek_v3",
        yarn() | {"first_k_dense_replace": 0, "num_experts_per_tok": 1, "norm_topk_prob": False},
    ),
    "glm air": ("glm4_moe", {}),
    "glm, QK-norm, groups, no bias, no shared expert": (
        "glm4_moe",
        GROUPS | {"use_qk_norm": True, "attention_bias": False, "n_shared_experts": 0},
    ),
    "qwen3": ("qwen3_moe", {}),
    "qwen3, YaRN, not normalised, tied, a dense layer": (
        "qwen3_moe",
        yarn(beta_fast=4.0, truncate=False)
        | {"norm_topk_prob": False, "tie_word_embeddings": True, "mlp_only_layers": [1]},
    ),
    "qwen3-next": ("qwen3_next", {}),
    "qwen3-next, every second layer dense, stretched": (
        "qwen3_next",
        {
            "decoder_sparse_step": 2,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3},
        },
    ),
}


def config_of(name, **changes):
    sys.modules.setdefault("fla", None)  # the reference is transformers' own torch code
    from transformers import AutoConfig

    kind, options = MODELS[name]
    return AutoConfig.for_model(kind, **COMMON | BASES[kind] | options | changes)


def transformers_model(name, **changes):
    """With random norms and biases too, which would start at 0 or 1."""
    from transformers import AutoModelForCausalLM

    config = config_of(name, **changes)
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    torch.manual_seed(1)
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            is_scale = "norm" in key and config.model_type != "qwen3_next"
            tensor.normal_(float(is_scale), 0.1 if "e_score" in key else 0.3)
        elif tensor.numel():
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return model.eval()


def to_ours(mapping, theirs):
    """A whole checkpoint, by Megatron's keys."""
    ours, stacks = {}, {}
    for piece in mapping.pieces():
        if not piece.optional:
            for key, tensor in zip(piece.ours, piece.to_ours(*map(theirs.get, piece.theirs)), strict=True):
                assert tensor.shape == piece.ours[key], key
                if piece.expert is None:
                    ours[key] = tensor
                else:
                    stacks.setdefault(key, {})[piece.expert] = tensor
    return ours | {key: torch.stack([each[i] for i in range(len(each))]) for key, each in stacks.items()}


def to_theirs(mapping, ours):
    theirs = {}
    for piece in mapping.pieces():
        sources = [ours[key] if piece.expert is None else ours[key][piece.expert] for key in piece.ours]
        theirs |= zip(piece.theirs, piece.to_theirs(*sources), strict=True)
        assert all(theirs[name].shape == shape for name, shape in piece.theirs.items()), piece
    return theirs
