"""Which parts `kernels: auto` replaces, given Megatron's options."""

from typing import Any

import torch.nn.functional as F

PARTS = ("dispatcher", "experts", "loss")

# Options that only Megatron's own modules implement. Our dispatcher needs our experts.
_NEEDS_STOCK_EXPERTS = (
    *("fp8", "fp4", "add_bias_linear", "moe_latent_size", "moe_apply_probs_on_input", "delay_wgrad_compute"),
    *("activation_func_clamp_value", "glu_linear_offset", "moe_mlp_glu_interleave_size", "cpu_offloading"),
    *("fine_grained_activation_offloading", "moe_paged_stash", "moe_megakernel_backend", "use_kitchen"),
    *("overlap_dispatch_backward_with_experts_wgrad", "moe_virtual_expert_load_balance"),
    *("overlap_moe_expert_parallel_comm", "moe_expert_rank_capacity_factor", "use_cpu_initialization"),
    *("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear"),
)
_NEEDS_STOCK_DISPATCHER = ("moe_expert_capacity_factor", "moe_shared_expert_overlap", "batch_invariant_mode")
_NEEDS_STOCK_LOSS = (
    *(
        "share_embeddings_and_output_weights",
        "use_mup",
        "mtp_kl_loss_weight",
        "mtp_detach_heads",
        "logit_dtype",
    ),
    *(
        "mtp_loss_early_backward",
        "defer_embedding_wgrad_compute",
        "fp16",
        "cross_entropy_loss_fusion",
    ),
)


def stock_parts(config: Any, optimizer: str) -> dict[str, str]:
    """The parts that stay Megatron's, each with the option that is the reason."""
    experts = [option for option in _NEEDS_STOCK_EXPERTS if getattr(config, option)]
    if not (config.gated_linear_unit and config.activation_func is F.silu):
        experts.append("an activation other than SwiGLU")
    if optimizer not in ("adam", "sgd"):
        experts.append(f"optimizer {optimizer}")  # it would treat a stack of experts as one matrix
    if config.expert_gtp_weight_remat_size > 1:
        experts.append("expert weight sharding")
    dispatcher = experts + [option for option in _NEEDS_STOCK_DISPATCHER if getattr(config, option)]
    if config.moe_token_dispatcher_type == "flex":
        dispatcher.append("the flex (DeepEP) dispatcher")
    if config.expert_tensor_parallel_size > 1:
        dispatcher.append("expert_tensor_parallel_size")
    loss = [option for option in _NEEDS_STOCK_LOSS if getattr(config, option, None)]
    if config.tensor_model_parallel_size > 1 or config.gtp_weight_remat_size > 1:
        loss.append("tensor parallelism")
    return {
        part: reasons[0] for part, reasons in zip(PARTS, (dispatcher, experts, loss), strict=True) if reasons
    }
