"""From Megatron's config of a saved model to config.json. What transformers cannot compute is refused."""

from typing import Any

from megatron_patches.errors import UserError
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.megatron_args import table

#: transformers' name for a size, and Megatron's.
SIZES = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "num_experts": "num_moe_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "linear_num_key_heads": "linear_num_key_heads",
    "linear_num_value_heads": "linear_num_value_heads",
    "linear_key_head_dim": "linear_key_head_dim",
    "linear_value_head_dim": "linear_value_head_dim",
    "linear_conv_kernel_dim": "linear_conv_kernel_dim",
    "max_position_embeddings": "seq_length",
    "rms_norm_eps": "layernorm_epsilon",
    "initializer_range": "init_method_std",
    "tie_word_embeddings": "share_embeddings_and_output_weights",
}


def options_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Megatron's config as one flat mapping, in which a function or a dtype is its dotted name."""
    model = dict(checkpoint.model)
    options = model.pop("transformer") | model
    return {k: v.get("_target_", v) if isinstance(v, dict) else v for k, v in options.items()}


def describe(checkpoint: Checkpoint, biased: bool, vocabulary: int) -> dict[str, Any]:
    options = options_of(checkpoint)
    _refuse_unsupported(options)
    layers = [f"decoder.layers.{index}." for index in range(options["num_layers"])]
    linear = [f"{layer}self_attention.A_log" in checkpoint.tensors for layer in layers]
    dense = [i for i, layer in enumerate(layers) if f"{layer}mlp.router.weight" not in checkpoint.tensors]
    if all(linear):
        raise UserError(
            "This model cannot be exported: with its linear_attention_freq no layer has full attention, "
            "and transformers' cache needs one."
        )
    name, kind = ("Qwen4Exp", "qwen4_exp") if options["gated_residual"] else ("Qwen3Next", "qwen3_next")
    sigmoid = options["moe_router_score_function"] == "sigmoid"
    stretch = options["seq_len_interpolation_factor"]
    config = {
        "model_type": f"id_balancing_{kind}",
        "architectures": [f"IDBalancing{name}ForCausalLM"],
        "auto_map": {
            "AutoConfig": f"configuration_id_balancing.IDBalancing{name}Config",
            "AutoModelForCausalLM": f"modeling_id_balancing.IDBalancing{name}ForCausalLM",
        },
        "vocab_size": vocabulary,
        **{theirs: options[ours] for theirs, ours in SIZES.items()},
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
        "mlp_only_layers": dense,
        "rope_parameters": {
            "rope_theta": float(options["rotary_base"]),
            "partial_rotary_factor": options["rotary_percent"],
            **({"rope_type": "linear", "factor": float(stretch)} if stretch else {"rope_type": "default"}),
        },
        "router": {
            "score_function": options["moe_router_score_function"],
            "biased": biased,
            "scaling_factor": options["moe_router_topk_scaling_factor"] or 1.0,
            "groups": options["moe_router_num_groups"],
            "groups_per_token": options["moe_router_group_topk"],
        },
        "norm_topk_prob": options["moe_router_topk"] > 1
        if sigmoid
        else not options["moe_router_pre_softmax"],
        "router_aux_loss_coef": 0.0,
    }
    if options["gated_residual"]:
        rank, width = checkpoint.shape("final_read.down_weight")
        streams = width // options["hidden_size"]
        config |= {"hc_count": streams, "hc_lowrank": rank, "output_gate_type": "sigmoid"}
    return config


def _refuse_unsupported(options: dict[str, Any]) -> None:
    wrong = table.switched_on(options, export="refuse")
    if not options["moe_shared_expert_intermediate_size"]:
        wrong.append("moe_shared_expert_intermediate_size")
    if wrong:
        settings = ", ".join(f"{name}={options[name]}" for name in wrong)
        raise UserError(
            f"This model cannot be exported: transformers' Qwen models have no equivalent of Megatron's "
            f"{settings}."
        )
