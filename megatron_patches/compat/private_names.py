"""Every name of Megatron, torch and transformers that we rely on, and that they need not keep.

Nothing complains when a base class stops calling a method that we override, or stops reading an attribute
that we set. So tests/compat/test_private_names.py checks each entry against the installed source, and checks
that our source uses no private name that is missing here. Start an upgrade by running it.
"""

_CORE, _LAYERS = "megatron.core", "megatron.core.transformer"

#: Private names that we call or patch, by their owner.
USED = {
    "argparse:ArgumentParser": ("_actions",),
    "torch": ("_C", "_assert_async", "_foreach_copy_", "_foreach_zero_"),
    "torch._C": ("_current_graph_task_id", "_distributed_c10d"),
    "torch._C._distributed_c10d": ("_dump_nccl_trace_json",),
    "sys": ("_current_frames",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.testing": ("_internal",),
    "torch.utils": ("_python_dispatch",),
    "torch.utils._python_dispatch": ("_disable_current_modes",),
    f"{_CORE}.optimizer.emerging_optimizers": ("_EMERGING_OPTIMIZERS",),
    f"{_CORE}.pipeline_parallel.schedules": ("_get_pipeline_hidden_size",),
    f"{_CORE}.ssm.gated_delta_net:GatedDeltaNet": ("_compute_gates",),
    f"{_CORE}.tensor_parallel.layers": ("_grad_accum_fusion_available",),
    f"{_CORE}.tensor_parallel.random": ("_set_cuda_rng_state",),
    f"{_CORE}.utils": ("_nvtx_enabled",),
    f"{_LAYERS}.moe.router:TopKRouter": ("_maintain_float32_expert_bias",),
    "megatron.training.checkpointing": ("_should_delete_previous_checkpoint",),
    "megatron.training.global_vars": ("_GLOBAL_WANDB_WRITER",),
    "transformers:Qwen3NextModel": ("_can_record_outputs",),
}

#: Methods that we override or wrap, and that their owner must go on calling.
OVERRIDDEN = {
    "emerging_optimizers.orthogonalized_optimizers:OrthogonalizedOptimizer": ("_init_group", "orthogonalize"),
    f"{_CORE}.datasets.gpt_dataset:GPTDataset": ("_query_document_sample_shuffle_indices",),
    f"{_CORE}.models.gpt:GPTModel": ("_preprocess", "_postprocess", "compute_language_model_loss"),
    f"{_CORE}.optimizer.distrib_optimizer:DistributedOptimizer": (
        *("get_parameter_state_dp_reshardable", "load_parameter_state_from_dp_reshardable"),
    ),
    f"{_CORE}.ssm.gated_delta_net:GatedDeltaNet": (
        *(
            "_setup_variant_attrs",
            "_apply_gated_norm",
            "forward_pre_attn_and_core_attn",
            "pre_gated_delta_rule",
            "_prepare_input_for_gated_delta_rule",
            "forward_post_core_attn",
        ),
    ),
    f"{_LAYERS}.attention:SelfAttention": (
        *("forward_pre_attn_and_core_attn", "get_query_key_value_tensors"),
        *("_apply_output_gate", "forward_post_core_attn"),
    ),
    f"{_LAYERS}.moe.router:TopKRouter": ("_dense_route_indices_dtype", "_apply_seq_aux_loss", "routing"),
    f"{_LAYERS}.multi_latent_attention:MLASelfAttention": ("_resolve_qk_norm_config",),
    f"{_LAYERS}.multi_token_prediction:MultiTokenPredictionLayer": ("_concat_embeddings", "_postprocess"),
    f"{_LAYERS}.residual_connection:ResidualConnection": ("_eager_read", "_eager_write"),
    "torch.nn:Module": ("_apply",),
    "transformers.tokenization_utils_sentencepiece:SentencePieceBackend": ("_tokenize",),
}

#: Attributes of instances that we set, or read with a default, and that their owner must go on reading.
ATTRIBUTES = {
    "transformers:PreTrainedModel": ("_keys_to_ignore_on_load_unexpected",),
    f"{_LAYERS}.attention:SelfAttention": ("_yarn_concentration_factor",),
    f"{_CORE}.datasets.gpt_dataset:GPTDataset": (
        "_pad_token_id",
        "document_index",
        "sample_index",
        "shuffle_index",
    ),
    f"{_CORE}.distributed:DistributedDataParallel": ("remove_forward_pre_hook_handles",),
    f"{_CORE}.optimizer.optimizer:ChainedOptimizer": ("chained_optimizers",),
    f"{_CORE}.ssm.gated_delta_net:GatedDeltaNet": ("gated_delta_rule",),
    f"{_LAYERS}.moe.router:TopKRouter": (
        "frozen_expert_bias",
        "enable_expert_bias",
        "routing_type",
        "qb_histogram",
        "qb_bin_bounds",
    ),
    f"{_LAYERS}.multi_token_prediction:MultiTokenPredictionLayer": ("hnorm", "mhc_enabled"),
    "torch.nn:Module": ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks"),
    f"{_LAYERS}.transformer_layer:TransformerLayer": (
        *("residual_read_self_attn", "residual_write_self_attn", "residual_read_mlp", "residual_write_mlp"),
        "bias_dropout_add_exec_handler",
    ),
}
