"""Our weights in transformers' Qwen models: the only place that knows both sets of names.

The mapping is made of torch operations, so gradients flow back to tensors under our names.
"""

import sys

import torch
from torch.func import functional_call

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


def _prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def model_weights(ours, config):
    theirs = {
        "model.embed_tokens.weight": ours["embedding.word_embeddings.weight"],
        "lm_head.weight": ours["output_layer.weight"],
    }
    if _is_gated(config):
        theirs |= _prefixed("model.hyper_connection_mixer.", reader_weights(under("final_read.", ours)))
    else:
        theirs["model.norm.weight"] = ours["decoder.final_layernorm.weight"]
    for i in range(config.num_hidden_layers):
        theirs |= _prefixed(f"model.layers.{i}.", layer_weights(under(f"decoder.layers.{i}.", ours), config))
    return theirs


def layer_weights(ours, config):
    theirs = _prefixed("mlp.", _moe(under("mlp.", ours), config))
    mixer = under("self_attention.", ours)
    if "A_log" in mixer:
        theirs |= _prefixed("linear_attn.", _delta_net(mixer, config))
    else:
        theirs |= _prefixed("self_attn.", _attention(mixer, config))
    if not _is_gated(config):
        theirs["input_layernorm.weight"] = ours["input_layernorm.weight"]
        theirs["post_attention_layernorm.weight"] = ours["pre_mlp_layernorm.weight"]
        return theirs
    for our_side, their_side in (("self_attn", "attn"), ("mlp", "mlp")):
        reader = reader_weights(under(f"residual_read_{our_side}.reader.", ours))
        theirs |= _prefixed(f"{their_side}_hyper_connection.", reader)
    return theirs


def reader_weights(ours):
    names = {
        "norm_weight": "hc_norm.weight",
        "down_weight": "input_mix_weight_down.weight",
        "up_weight": "input_mix_weight_up.weight",
        "write_weight": "block_inject_weight.weight",
    }
    return {names[name]: value for name, value in ours.items()}


def _is_gated(config):
    return hasattr(config, "hc_count")


def _moe(ours, config):
    gate, up = ours["shared_experts.linear_fc1.weight"].chunk(2)

    def stacked(name):
        if f"experts.{name}" in ours:
            return ours[f"experts.{name}"]
        keys = (f"experts.local_experts.{i}.linear_{name}.weight" for i in range(config.num_experts))
        return torch.stack([ours[key] for key in keys])

    return {
        "gate.weight": ours["router.weight"],
        "experts.gate_up_proj": stacked("fc1"),
        "experts.down_proj": stacked("fc2"),
        "shared_expert.gate_proj.weight": gate,
        "shared_expert.up_proj.weight": up,
        "shared_expert.down_proj.weight": ours["shared_experts.linear_fc2.weight"],
        "shared_expert_gate.weight": ours["shared_experts.gate_weight"],
    }


def _attention(ours, config):
    """Megatron's rows, for each query group: its queries, their gates, the key, the value."""
    groups, heads = config.num_key_value_heads, config.num_attention_heads // config.num_key_value_heads
    rows = ours["linear_qkv.weight"].view(groups, -1, config.head_dim, config.hidden_size)
    query, gate, key, value = rows.split((heads, heads, 1, 1), dim=1)
    return {
        "q_proj.weight": torch.stack((query, gate), dim=2).flatten(0, -2),
        "k_proj.weight": key.flatten(0, -2),
        "v_proj.weight": value.flatten(0, -2),
        "o_proj.weight": ours["linear_proj.weight"],
        "q_norm.weight": ours["q_layernorm.weight"],
        "k_norm.weight": ours["k_layernorm.weight"],
    }


def _delta_net(ours, config):
    keys, heads = config.linear_num_key_heads * config.linear_key_head_dim, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    q, k, v, z, b, a = ours["in_proj.weight"].split((keys, keys, values, values, heads, heads))
    theirs = {name: ours[name] for name in ("A_log", "dt_bias", "conv1d.weight", "out_proj.weight")}
    theirs["norm.weight"] = ours["out_norm.weight"] + 1  # only Megatron's is zero-centred
    if _is_gated(config):
        parts = {"qkv": torch.cat((q, k, v)), "z": z, "b": b, "a": a}
    else:

        def by_key_head(*blocks):
            return torch.cat([x.unflatten(0, (config.linear_num_key_heads, -1)) for x in blocks], 1).flatten(
                0, 1
            )

        parts = {"qkvz": by_key_head(q, k, v, z), "ba": by_key_head(b, a)}
    return theirs | {f"in_proj_{name}.weight": value for name, value in parts.items()}
