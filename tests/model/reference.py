"""A live model's weights in transformers' stock Qwen models, through the export's mapping.

The mapping is made of torch operations, so gradients flow back to tensors under our names.
"""

import re
import sys

import torch
from torch.func import functional_call

from megatron_patches.model.huggingface import mappings

STREAMS = 4


def transformers_model(architecture, sizes, vocabulary):
    """`sizes` are Megatron flags. The model's own weights are never used."""
    sys.modules.setdefault("fla", None)  # the reference is transformers' own torch code
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM, Qwen4ExpForCausalLM, Qwen4ExpTextConfig

    linear = (
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
    )
    options = {name: sizes[name] for name in ("hidden_size", "num_attention_heads", "num_experts", *linear)}
    options |= {
        "vocab_size": vocabulary,
        "num_hidden_layers": sizes["num_layers"],
        "num_key_value_heads": sizes["num_query_groups"],
        "head_dim": sizes["kv_channels"],
        "num_experts_per_tok": sizes["moe_router_topk"],
        "moe_intermediate_size": sizes["moe_ffn_hidden_size"],
        "shared_expert_intermediate_size": sizes["moe_shared_expert_intermediate_size"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "use_cache": False,
        "attn_implementation": "eager",
        "experts_implementation": "eager",
    }
    if architecture == "qwen3-next":
        return Qwen3NextForCausalLM(Qwen3NextConfig(**options)).double().eval()
    # With a budget of the whole sequence the indexer selects every token: attention is dense.
    indexer = {"n_heads": 1, "kv_heads": 1, "head_dim": sizes["kv_channels"], "compress_ratio": 1}
    options |= {f"indexer_{name}": value for name, value in indexer.items()}
    options |= {"indexer_budget": sizes["seq_length"], "hc_lowrank": sizes["hidden_size"] // 8}
    return Qwen4ExpForCausalLM(Qwen4ExpTextConfig(**options, output_gate_type="sigmoid")).double().eval()


def call(module, weights, *args, **kwargs):
    """Run `module` with `weights`, which must replace every parameter of it but the indexer's."""
    assert weights.keys() == {name for name, _ in module.named_parameters() if "indexer." not in name}
    return functional_call(module, weights, args, kwargs)


def under(prefix, weights):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def model_weights(ours, config):
    return _converted(_mapping(config).pieces(), _as_saved(ours, config))


def layer_weights(ours, config, index):
    return _converted(_mapping(config).layer(index, is_moe=True), _as_saved(ours, config))


def reader_weights(ours, config):
    return _converted(_mapping(config).reader(), ours.__getitem__)


def _mapping(config):
    """The mapping to our own class, whose weights are the stock class's but for the router's first axis."""
    kind = config.model_type.removesuffix("_text")
    settings = config.to_diff_dict() | {
        "model_type": f"id_balancing_{kind}",
        "layer_types": [each.replace("indexed", "full") for each in config.layer_types],
        "router": {"score_function": "softmax", "biased": False, "scaling_factor": 1},
        **dict.fromkeys(("indexer_budget", "indexer_compress_ratio")),
    }
    return mappings()["qwen3-next" if kind == "qwen3_next" else "qwen3.8-next"](
        settings, [".experts.gate_up_proj"]
    )


def _converted(pieces, read):
    pairs = (zip(piece.theirs, piece.to_theirs(*map(read, piece.ours)), strict=True) for piece in pieces)
    return {
        name: value[0] if name.endswith("mlp.gate.weight") else value
        for each in pairs
        for name, value in each
    }


def _as_saved(ours, config):
    """Reads a live model's tensors by the keys that they have in a checkpoint."""
    keys, heads = config.linear_num_key_heads * config.linear_key_head_dim, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    rows = {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}

    def read(key):
        whole, _, part = key.rpartition(".")
        if part in rows:
            return ours[whole][sum(list(rows.values())[: list(rows).index(part)]) :][: rows[part]]
        if match := re.fullmatch(r"(.*experts)\.experts\.linear_(fc\d)\.weight", key):
            if (stacked := f"{match[1]}.{match[2]}") in ours:
                return ours[stacked]
            each = (
                f"{match[1]}.local_experts.{i}.linear_{match[2]}.weight" for i in range(config.num_experts)
            )
            return torch.stack([ours[name] for name in each])
        return ours[re.sub(r"self_attention\.\w+\.layer_norm_", "input_layernorm.", key)]

    return read
