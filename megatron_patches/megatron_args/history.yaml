# Where table.yaml differs from how release 0.2.0 treated a flag. `compare` and `study` take runs for equal
# if run.json lists the same settings, so a run at its defaults lists just what that release did.

# Fixed flags that it did not record. Add each new one: it is then listed only when it is set.
unrecorded: >
  mscale mscale_all_dim dsa_reset_indexer_on_load logits_load_directory te_precision_config_file
  kitchen_attention_backend dynamic_context_parallel rl_inference_logprobs_is_correction moe_router_pre_softmax
# Free flags that it recorded. They are still listed, and not compared on a resume.
recorded: >
  keep_fp8_transpose_cache layer_wise_param_layout skip_sync_grad_norm_across_mp
  create_separate_param_all_gather_groups batch_invariant_mode batch_invariant_collective
  batch_invariant_peer_tp_size moe_ep_invariant_combine clone_scatter_output_in_embedding enable_experimental
  mtp_loss_early_backward te_rng_tracker moe_use_grouped_tensor moe_single_grouped_bias
  moe_single_grouped_weight use_transformer_engine_op_fuser moe_paged_stash use_te_activation_func
  moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_buffer_size_factor_cpu
  test_mode lazy_mpu_init rmsnorm_impl gdp_cutedsl_kernel gdn_conv_pad_alignment rl_prompts_per_eval
  rl_max_inflight_requests rl_durable_rollout_bank rl_rollout_bank_max_bytes refit_method
  refit_execution_batch_bytes rl_verify_model_weights_swap max_tokens_to_oom output_bert_embeddings
  bert_embedder_type use_legacy_static_engine kv_cache_management_mode enable_chunked_prefill
  num_speculative_tokens mamba_replay_ssm mamba_replay_buffer_len offset_sampling_seed_by_dp_rank
  mamba_inference_conv_states_dtype mamba_inference_ssm_states_dtype host coordinator_host flash_decode
  cache_mla_latents onnx_safe fp8_interval deprecated_use_mcore_models reuse_grad_buf_for_mxfp8_param_ag
  enable_full_sharding_in_hsdp
# Flags that it ignored without Transformer Engine, and that act now: in any architecture, and in Qwen's.
ignored: rmsnorm_weight_decay_mult
ignored_in_qwen: attn_logit_softcapping softmax_type
