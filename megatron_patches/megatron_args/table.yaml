# Every flag of megatron-core 0.21.0, and every argument or model option that Megatron derives, named once.
# A group's keys hold for all of its `flags`. docs/flags.md says what a user sees of each.
#
#   role       model: what the backbone computes. mtp: the MTP modules' size. training: how and on what it
#              learns. execution: how that work is laid out and computed. operation: logs, saves and faults.
#   resume     fixed: part of the run's identity. free: may change between jobs. balancer: follows from it,
#              and is fixed too, but listed only where the user or a checkpoint has given it another value.
#   refuse     why `idbal train` and `plan` refuse it; refuse_in_families: the same for every architecture
#              but `megatron`, unless its family.yaml fixes the flag.
#   library    transformer_engine: nothing else reads it, so it is refused without. any: Megatron checks it
#              against a GPU library. `plan` can check neither, and leaves them out.
#   needs      it has an effect only if one of these conditions holds; the job says so if none does.
#   stock      the part of our model that gives way to Megatron's own; all: the dispatcher, experts and loss.
#   export     refuse: transformers has no equivalent. family: the family's huggingface.py decides.
#   optimizer  what a saved optimizer state shares with the job that loads it: kind, settings or order.
#              A rate may differ, if the job overrides the saved schedule.
#   derived    true: no flag sets it.
#
# `stock` and `export` apply when a flag is on: neither null nor false, or, if it is written `name=a|b`,
# neither a nor b. `refuse` applies to any value but the default, or but a and b. A missing key means
# that the flag is honoured.

# The model.
- {role: model, resume: fixed,
   flags: num_layers hidden_size ffn_hidden_size num_attention_heads group_query_attention
     num_experts moe_layer_freq moe_ffn_hidden_size moe_router_topk moe_router_topk_scaling_factor
     moe_router_num_groups moe_router_group_topk
     moe_shared_expert_intermediate_size layernorm_epsilon max_position_embeddings
     seq_length add_position_embedding use_rotary_position_embeddings fp32_residual_connection
     apply_query_key_layer_scaling squared_relu quick_geglu dataloader_inter_document_masking
     reset_attention_mask reset_position_ids vocab_size padded_vocab_size}
- {role: model, resume: fixed, needs: [multi_latent_attention!=true], flags: kv_channels}
- {role: model, resume: fixed, needs: [group_query_attention], flags: num_query_groups}
- {role: model, resume: fixed,
   needs: [position_embedding_type=rope|yarn|mrope, use_rotary_position_embeddings, multi_latent_attention],
   flags: rotary_base}
- {role: model, resume: fixed, needs: [position_embedding_type=rope|mrope, use_rotary_position_embeddings],
   flags: rotary_percent rotary_seq_len_interpolation_factor}
- {role: model, resume: fixed, needs: [use_rope_scaling], flags: rope_scaling_factor}
- {role: model, resume: fixed, needs: [position_embedding_type=yarn],
   flags: yarn_original_max_position_embeddings yarn_correction_range_round_to_int}
- {role: model, resume: fixed, needs: [position_embedding_type=yarn, architecture=deepseek-v3],
   flags: yarn_beta_fast yarn_beta_slow}
- {role: model, resume: fixed, needs: [position_embedding_type=yarn, multi_latent_attention],
   flags: rotary_scaling_factor mscale mscale_all_dim}
# Fused attention always has an fp32 softmax.
- {role: model, resume: fixed,
   needs: [attn_logit_softcapping, window_size, softmax_type!=vanilla, architecture=megatron],
   flags: attention_softmax_in_fp32}
- {role: model, resume: fixed, needs: [window_size], flags: window_attn_skip_freq}
- {role: model, resume: fixed, needs: [experimental_attention_variant, architecture!=megatron],
   flags: linear_attention_freq}
- {role: model, resume: fixed, needs: [linear_attention_freq],
   flags: linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
     linear_num_value_heads}
- {role: model, resume: fixed, needs: [use_mup], flags: mup_base_head_dim mup_attn_scale_power}
- {role: model, resume: fixed, optimizer: settings, needs: [use_mup], flags: mup_base_hidden_size}
- {role: model, resume: fixed, optimizer: kind, flags: bf16}
- {role: model, resume: fixed, optimizer: kind, stock: loss, flags: fp16}
- {role: model, resume: fixed, flags: untie_embeddings_and_output_weights}
- {role: model, resume: fixed, stock: router, flags: moe_router_dtype=fp32|null}
- {role: model, resume: balancer,
   flags: moe_router_score_function moe_router_load_balancing_type moe_aux_loss_coeff
     moe_router_enable_expert_bias}
- {role: model, resume: balancer, needs: [moe_router_load_balancing_type=quantile_balancing],
   flags: moe_router_qb_num_bins moe_router_quantile_balancing_estimation_scope
     moe_router_quantile_balancing_ema}
- {role: model, resume: fixed, stock: router, needs: [moe_router_score_function=softmax],
   flags: moe_router_pre_softmax}

# Where the families differ.
- {role: model, resume: fixed, export: family,
   flags: layernorm_zero_centered_gamma attention_output_gate qk_layernorm position_embedding_type add_qkv_bias}
- {role: model, resume: fixed, export: family, needs: [moe_shared_expert_intermediate_size],
   flags: moe_shared_expert_gate}
- {role: model, resume: fixed, export: family,
   refuse_in_families: add architecture=deepseek-v3 or architecture=megatron, flags: multi_latent_attention}

# Models that transformers' classes cannot express.
- {role: model, resume: fixed, export: refuse,
   flags: normalization=RMSNorm no_rope_freq use_rope_scaling rotary_interleaved}
- {role: model, resume: fixed, export: refuse, needs: [use_mup],
   flags: mup_embedding_mult=1 mup_output_mult=1}
- {role: model, resume: fixed, export: refuse, needs: [position_embedding_type=mrope], flags: mrope_section}
- {role: model, resume: fixed, export: refuse, stock: attention,
   flags: softmax_type=vanilla attn_logit_softcapping window_size}
- {role: model, resume: fixed, export: refuse, stock: router,
   flags: moe_router_force_load_balancing moe_router_force_biased}
- {role: model, resume: fixed, export: refuse, stock: experts,
   flags: swiglu=true add_bias_linear moe_apply_probs_on_input activation_func_clamp_value
     activation_func_tanh_clamp_scale}
- {role: model, resume: fixed, export: refuse, stock: experts, needs: [activation_func_tanh_clamp_scale],
   flags: activation_func_tanh_clamp_scale_linear}
- {role: model, resume: fixed, export: refuse, stock: experts, needs: [bias_swiglu_fusion=false, quick_geglu],
   flags: glu_linear_offset=0}
- {role: model, resume: fixed, export: refuse, stock: loss, optimizer: settings, flags: use_mup}
- {role: model, resume: fixed, export: refuse, stock: experts, library: transformer_engine,
   flags: moe_mlp_glu_interleave_size}
- {role: model, resume: fixed, export: refuse,
   library: transformer_engine, needs: [use_grouped_gemm_for_shared_expert],
   flags: moe_shared_expert_glu_interleave_size}
- {role: model, resume: fixed, export: refuse, stock: experts, flags: moe_latent_size}
- {role: model, resume: fixed, export: refuse, stock: experts, needs: [moe_latent_size],
   flags: moe_use_norm_before_up_proj}

# Only in Megatron's own architecture.
- {role: model, resume: fixed, export: refuse, refuse_in_families: &other add architecture=megatron,
   flags: qk_l2_norm experimental_attention_variant=gdn|gated_delta_net|null}
- {role: model, resume: fixed, export: refuse, refuse_in_families: *other, stock: all,
   flags: spec enable_mhc_connections wide_residual_num_streams heterogeneous_layers_config_encoded_json}
- {role: model, resume: free, refuse_in_families: *other, stock: all, flags: heterogeneous_layers_config_path}
- {role: training, resume: fixed, refuse_in_families: *other, stock: all, flags: moe_use_upcycling}
- {role: training, resume: fixed, needs: [moe_use_upcycling], flags: moe_upcycling_granularity}
- {role: model, resume: fixed, needs: [multi_latent_attention],
   flags: q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim original_max_position_embeddings
     rope_type}
- {role: model, resume: fixed, needs: [architecture=deepseek-v3, experimental_attention_variant=dsv4_hybrid],
   flags: attention_latent_norm_epsilon}
- {role: model, resume: fixed, needs: [enable_mhc_connections],
   flags: mhc_num_residual_streams mhc_sinkhorn_iterations mhc_init_gating_factor mhc_norm_eps_inside_sqrt
     mhc_keep_mappings_in_fp32 mhc_learned_output_contract}
- {role: execution, resume: free, needs: [enable_mhc_connections],
   flags: use_fused_mhc mhc_fused_backend mhc_recompute_layer_num}
- {role: model, resume: fixed, needs: [wide_residual_num_streams],
   flags: wide_residual_streamwise_sigmoid_init_scale wide_residual_learned_retention
     wide_residual_retention_init wide_residual_retention_max_forget}
- {role: execution, resume: free, needs: [wide_residual_num_streams],
   flags: residual_stream_recompute_num_layers}
- {role: model, resume: fixed, needs: [experimental_attention_variant=dsa|dsv4_hybrid],
   flags: dsa_indexer_mode dsa_indexer_n_heads dsa_indexer_head_dim dsa_indexer_topk dsa_indexer_topk_freq
     dsa_indexer_skip_topk_offset dsa_fwd_use_dense_attn dsa_reset_indexer_on_load dsa_indexer_loss_coeff
     dsa_indexer_use_sparse_loss dsa_indexer_rope_interleaved dsa_indexer_rotate_activation
     dsa_indexer_scoring_relu dsa_indexer_qk_proj_use_quantization dsa_indexer_k_norm_epsilon
     dsa_indexer_k_norm_fp32 dsa_indexer_weights_proj_use_quantization dsa_indexer_weights_proj_output_dtype
     dsa_indexer_kpool dsa_indexer_kpool_use_quantization dsa_indexer_kpool_always_select_tail csa_window_size
     csa_compress_rotary_base csa_dense_mode csa_compress_ratios output_projection_groups
     output_projection_lora_rank}
- {role: execution, resume: free, needs: [experimental_attention_variant=dsa|dsv4_hybrid],
   flags: dsa_kernel_backend}
- {role: execution, resume: free, refuse_in_families: *other, stock: all,
   flags: use_torch_fsdp2 use_megatron_fsdp}
- {role: execution, resume: free, needs: [use_torch_fsdp2, use_megatron_fsdp],
   flags: init_model_with_meta_device torch_fsdp2_reshard_after_forward}
- {role: execution, resume: free, needs: [use_megatron_fsdp],
   flags: megatron_fsdp_version overlap_outer_communication fsdp_manual_registration
     data_parallel_sharding_strategy expert_data_parallel_sharding_strategy outer_dp_sharding_strategy
     expert_outer_dp_sharding_strategy hfsdp_param_gather_overlap gradient_reduce_div_fusion
     fsdp_double_buffer suggested_communication_unit_size keep_fp8_transpose_cache megatron_fsdp_padded_shards
     megatron_fsdp_enable_fine_grained_param_gather megatron_fsdp_max_pool_double_buffer
     fsdp_db_use_persist_buf_on_alloc_fail strict_fsdp_dtensor_load megatron_fsdp_main_params_dtype
     megatron_fsdp_main_grads_dtype megatron_fsdp_grad_comm_dtype}

# Initialisation, regularisation and the loss.
- {role: training, resume: fixed,
   flags: seed data_parallel_random_init perform_initialization init_method_std embedding_init_method_std
     is_hybrid_model hidden_dropout attention_dropout calculate_per_token_loss freeze_all_layers}
- {role: training, resume: fixed, stock: router,
   flags: moe_z_loss_coeff=0|null moe_input_jitter_eps moe_enable_routing_replay}
- {role: training, resume: fixed, stock: dispatcher, flags: moe_expert_capacity_factor}
- {role: training, resume: fixed, needs: [moe_expert_capacity_factor],
   flags: moe_token_drop_policy moe_pad_expert_input_to_capacity}
- {role: training, resume: fixed, stock: experts, flags: moe_expert_rank_capacity_factor}
- {role: training, resume: fixed, stock: loss, flags: logits_load_directory}
- {role: training, resume: fixed, stock: loss, library: transformer_engine, flags: logit_dtype}
- {role: training, resume: fixed, needs: [logits_load_directory], flags: logits_load_loss_alpha}
- {role: operation, resume: free, needs: [logits_load_directory],
   flags: logits_load_decode_threads logits_load_msc_prefetch_depth logits_load_ignore_errors
     logits_load_ignore_hash}
- {role: operation, resume: free, stock: loss, flags: logits_save_directory}
- {role: operation, resume: free, needs: [logits_save_directory],
   flags: logits_save_top_k logits_save_top_p logits_save_min_k logits_save_dtype}
- {role: training, resume: fixed, library: transformer_engine, flags: qk_clip}
- {role: training, resume: fixed, needs: [qk_clip], flags: qk_clip_alpha qk_clip_threshold}
- {role: mtp, resume: fixed, flags: mtp_num_layers}
- {role: mtp, resume: fixed, needs: [mtp_num_layers], flags: mtp_use_repeated_layer}
- {role: training, resume: fixed, needs: [mtp_num_layers],
   flags: mtp_loss_scaling_factor mtp_ce_loss_weight mtp_normalize_loss_by_main_tokens mtp_hsm
     freeze_base_model_for_mtp}
- {role: training, resume: fixed, stock: loss, needs: [mtp_num_layers],
   flags: mtp_kl_loss_weight=0 mtp_detach_heads}
- {role: training, resume: fixed, needs: [mtp_kl_loss_weight!=0],
   flags: mtp_kd_logit_temperature mtp_kd_loss_scale}

# The optimizer and its schedule.
# The others take no stack of experts. megatron_args/muon.py has what Muon refuses.
- {role: training, resume: fixed, optimizer: kind, stock: experts, flags: optimizer=adam|sgd|lion|muon}
- {role: training, resume: fixed, optimizer: rate, flags: lr min_lr decoupled_lr}
- {role: training, resume: fixed, optimizer: rate, needs: [decoupled_lr], flags: decoupled_min_lr}
- {role: training, resume: fixed, optimizer: settings, needs: [optimizer!=sgd], flags: adam_beta1 adam_beta2}
- {role: training, resume: fixed, optimizer: settings, needs: [optimizer!=sgd|lion], flags: adam_eps}
- {role: training, resume: fixed, optimizer: settings, needs: [optimizer=sgd], flags: sgd_momentum}
# optimizer=lion takes Adam's betas.
- {role: training, resume: fixed, optimizer: settings, needs: [muon_scalar_optimizer=lion],
   flags: lion_beta1 lion_beta2}
- {role: training, resume: fixed, optimizer: settings, needs: [&muon optimizer=muon|dist_muon|adaptive_muon],
   flags: muon_momentum muon_scalar_optimizer moe_router_skip_muon}
- {role: training, resume: fixed, needs: [*muon],
   flags: muon_split_qkv muon_split_qkv_per_head muon_split_mla_qkv muon_nesterov muon_scale_mode
     muon_fp32_matmul_prec muon_coefficient_type muon_num_ns_steps muon_tp_mode muon_ns_batch_size
     muon_use_syrk muon_concurrent_groups muon_extra_scale_factor}
- {role: training, resume: fixed,
   flags: weight_decay weight_decay_incr_style start_weight_decay end_weight_decay apply_wd_to_qk_layernorm
     rmsnorm_weight_decay_mult clip_grad embedding_min_norm lr_decay_style lr_decay_iters lr_decay_samples
     max_steps lr_warmup_fraction lr_warmup_iters lr_warmup_samples lr_warmup_init step_lr_rescale_schedule
     accumulate_allreduce_grads_in_fp32 loss_scale}
- {role: training, resume: fixed, needs: [lr_decay_style=WSD],
   flags: lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples}
- {role: training, resume: fixed, needs: [step_lr_rescale_schedule], flags: step_lr_rescale_warmup_samples}
- {role: training, resume: fixed, needs: [fp16],
   flags: initial_loss_scale min_loss_scale loss_scale_window hysteresis}
- {role: training, resume: fixed, needs: [bf16],
   flags: grad_reduce_in_bf16 disable_bf16_reduced_precision_matmul}
- {role: training, resume: fixed, library: any, optimizer: kind, flags: use_precision_aware_optimizer}
- {role: training, resume: fixed, library: any, needs: [use_precision_aware_optimizer],
   flags: main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype}
- {role: operation, resume: free,
   flags: train_iters train_samples override_opt_param_scheduler use_checkpoint_opt_param_scheduler}

# FP8 and FP4.
- {role: training, resume: fixed, library: transformer_engine, stock: experts, flags: fp8 fp4}
- {role: training, resume: fixed, library: transformer_engine, flags: te_precision_config_file}
- {role: training, resume: fixed, library: transformer_engine, needs: [fp8, fp4],
   flags: fp8_recipe fp8_quantizer_factory fp8_margin fp8_amax_history_len fp8_amax_compute_algo fp8_wgrad
     fp8_output_proj fp8_param_gather fp4_recipe fp4_quantizer_factory fp4_param_gather first_last_layers_bf16
     num_layers_at_start_in_bf16 num_layers_at_end_in_bf16 keep_mtp_in_bf16 cross_entropy_mxfp8_grad
     moe_router_padding_for_quantization moe_router_padding_for_fp8 moe_dispatch_fwd_dtype
     moe_combine_bwd_dtype}
- {role: training, resume: fixed, library: transformer_engine,
   flags: use_kitchen_attention kitchen_attention_backend}

# The data. A run knows its training data by content, so paths may change.
- {role: training, resume: fixed,
   flags: global_batch_size step_batch_size_schedule decrease_batch_size_if_needed iterations_to_skip
     phase_transition_iterations split mock_data eod_mask_loss mid_level_dataset_surplus fim_data
     tokenizer_type null_tokenizer_eod_id null_tokenizer_pad_id allow_ambiguous_pad_tokens
     make_vocab_size_divisible_by pad_vocab_size}
- {role: training, resume: fixed,
   refuse: &script needs a training script of your own; run that with `idbal wrap`,
   flags: dataloader_type=single|cyclic|null}
- {role: training, resume: fixed, needs: [dataloader_type=cyclic], flags: data_sharding}
- {role: training, resume: fixed, needs: [fim_data],
   flags: fim_rate fim_spm_rate fim_split_sample fim_fragment_rate fim_no_prefix fim_prefix_token
     fim_middle_token fim_suffix_token fim_pad_token fim_eod_token}
- {role: training, resume: fixed, needs: [&tokenizer tokenizer_type!=NullTokenizer],
   flags: special_tokens tiktoken_pattern tiktoken_num_special_tokens tokenizer_sentencepiece_legacy
     tokenizer_sentencepiece_ignore_extra_whitespaces tokenizer_hf_no_use_fast
     tokenizer_hf_no_include_special_tokens trust_remote_code use_gigatoken}
- {role: operation, resume: free, needs: [*tokenizer],
   flags: tokenizer_model vocab_file merge_file metadata_path}
- {role: operation, resume: free,
   flags: data_path train_data_path valid_data_path test_data_path data_args_path per_split_data_args_path
     per_dataset_sequences_path data_cache_path object_storage_cache_path mmap_bin_files
     num_dataset_builder_threads num_workers pin_memory persistent_workers enable_msc}
- {role: operation, resume: free,
   refuse: "reads sample indices without checking that they fit the data; the job builds them once, and keeps
     them in megatron.data_cache_path",
   flags: dataloader_fast_cache_load dataloader_defer_npy_index_mmap}

# The layout.
- {role: execution, resume: free, optimizer: order, flags: tensor_model_parallel_size=1}
- {role: execution, resume: free, optimizer: order, stock: dispatcher,
   flags: expert_tensor_parallel_size=1|null}
- {role: execution, resume: free, optimizer: order,
   flags: expert_model_parallel_size pipeline_model_parallel_size pipeline_model_parallel_layout
     decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers
     account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split}
- {role: execution, resume: free, optimizer: kind, flags: use_distributed_optimizer}
- {role: execution, resume: free,
   flags: micro_batch_size context_parallel_size sequence_parallel num_layers_per_virtual_pipeline_stage
     num_virtual_stages_per_pipeline_rank microbatch_group_size_per_vp_stage mtp_standalone
     tensor_parallel_num_weight_shards tensor_parallel_num_sequence_shards
     expert_tensor_parallel_num_weight_shards linear_cp_mode linear_cp_layout attention_cp_layout
     num_distributed_optimizer_instances expert_num_distributed_optimizer_instances layer_wise_param_layout
     use_tp_pp_dp_mapping}

# Communication.
- {role: execution, resume: free,
   flags: overlap_grad_reduce overlap_param_gather overlap_param_gather_with_optimizer_step align_grad_reduce
     align_param_gather ddp_num_buckets ddp_bucket_size ddp_pad_buckets_for_high_nccl_busbw
     ddp_reduce_scatter_with_fp32_accumulation ddp_param_name_patterns_for_fp32_local_accumulation
     ddp_average_in_collective overlap_p2p_comm overlap_p2p_comm_warmup_flush use_ring_exchange_p2p
     check_optimizer_step_success skip_sync_grad_norm_across_mp gtp_remat_opt_in_modules
     gtp_remat_reduce_scatter_with_fp32_accumulation}
- {role: operation, resume: free,
   flags: distributed_backend pipeline_model_parallel_comm_backend distributed_timeout_minutes
     distributed_timeout_seconds_after_init local_rank external_gpu_device_mapping
     nccl_communicator_config_path nccl_ub gtp_remat_nccl_ub gtp_expert_remat_nccl_ub
     disable_symmetric_registration use_gloo_process_groups create_separate_param_all_gather_groups use_sharp
     sharp_enabled_group high_priority_stream_groups}
- {role: execution, resume: free, library: transformer_engine,
   flags: tp_comm_overlap cp_comm_type hierarchical_context_parallel_sizes symmetric_ar_type}
- {role: execution, resume: free, library: transformer_engine, needs: [tp_comm_overlap],
   flags: tp_comm_bulk_wgrad tp_comm_bulk_dgrad tp_comm_overlap_ag tp_comm_overlap_rs tp_comm_overlap_rs_dgrad
     tp_comm_split_ag tp_comm_split_rs tp_comm_bootstrap_backend tp_comm_overlap_cfg}
- {role: execution, resume: free, stock: dispatcher,
   flags: moe_token_dispatcher_type=alltoall|allgather moe_enable_deepep moe_shared_expert_overlap
     batch_invariant_mode}
- {role: execution, resume: free, needs: [moe_token_dispatcher_type=flex, moe_enable_deepep],
   flags: moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_deepep_num_sms
     moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_num_sms moe_hybridep_num_blocks_permute
     moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms_preprocessing moe_hybridep_routing_map_mode
     moe_ncclep_zero_copy moe_permute_fusion_into_hybridep}
- {role: execution, resume: free, needs: [batch_invariant_mode],
   flags: batch_invariant_backend batch_invariant_collective batch_invariant_peer_tp_size
     moe_ep_invariant_combine}

# Kernels, recompute and offloading.
- {role: execution, resume: free,
   flags: recompute_granularity recompute_activations moe_layer_recompute distribute_saved_activations
     mlp_chunks_for_training clone_scatter_output_in_embedding deterministic_mode disable_jit_fuser
     enable_experimental moe_grouped_gemm no_persist_layer_norm bias_gelu_fusion bias_swiglu_fusion
     bias_dropout_fusion use_fused_weighted_squared_relu create_attention_mask_in_dataloader}
- {role: execution, resume: free, needs: [recompute_granularity, recompute_activations],
   flags: recompute_method recompute_num_layers recompute_modules}
- {role: execution, resume: free, stock: loss, flags: defer_embedding_wgrad_compute mtp_loss_early_backward}
- {role: execution, resume: free, needs: [defer_embedding_wgrad_compute], flags: wgrad_deferral_limit}
- {role: execution, resume: free, stock: experts, flags: use_cpu_initialization}
- {role: execution, resume: free, library: any,
   flags: apply_rope_fusion masked_softmax_fusion gradient_accumulation_fusion moe_permute_fusion
     gdn_kernel_backend gdn_pre_gated_delta_rule_fusion gdn_gated_output_norm_fusion optimizer_cpu_offload}
- {role: execution, resume: free,
   library: any, optimizer: order, refuse: &inference "is for inference, which `idbal train` does not run",
   flags: transformer_impl=local|transformer_engine}
- {role: execution, resume: free, library: any, stock: loss, flags: cross_entropy_loss_fusion}
- {role: execution, resume: free, library: any, needs: [cross_entropy_loss_fusion],
   flags: cross_entropy_fusion_impl}
- {role: execution, resume: free, library: any, needs: [optimizer_cpu_offload],
   flags: optimizer_offload_fraction use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d
     pin_cpu_grads pin_cpu_params}
- {role: execution, resume: free, library: transformer_engine,
   flags: attention_backend flash_attention_version log_max_attention_logit te_rng_tracker
     fused_residual_rmsnorm moe_router_fusion moe_router_aux_loss_fusion moe_use_grouped_tensor
     moe_single_grouped_bias use_grouped_gemm_for_shared_expert mla_down_proj_fusion}
- {role: execution, resume: free, library: transformer_engine, refuse_in_families: *other,
   flags: use_grouped_gemm_for_dense_mlp}
- {role: execution, resume: free, library: transformer_engine, optimizer: order,
   flags: moe_single_grouped_weight use_transformer_engine_op_fuser}
- {role: execution, resume: free, library: transformer_engine, stock: experts,
   flags: delay_wgrad_compute overlap_dispatch_backward_with_experts_wgrad cpu_offloading_num_layers=0
     fine_grained_activation_offloading moe_paged_stash moe_megakernel_backend moe_virtual_expert_load_balance
     use_te_activation_func}
- {role: execution, resume: free, library: transformer_engine, needs: [cpu_offloading_num_layers!=0],
   flags: cpu_offloading_retain_pinned_cpu_buffers}
- {role: execution, resume: free, library: transformer_engine, needs: [fine_grained_activation_offloading],
   flags: offload_modules min_offloaded_tensor_size delta_offload_bytes_across_pp_ranks
     activation_offload_fraction fine_grained_offloading_max_inflight_offloads
     fine_grained_offloading_buffer_size_gib}
- {role: execution, resume: free, library: transformer_engine, needs: [moe_paged_stash],
   flags: moe_paged_stash_page_size moe_paged_stash_buffer_size_factor_cuda
     moe_paged_stash_buffer_size_factor_cpu}
- {role: execution, resume: free, library: transformer_engine, needs: [moe_megakernel_backend],
   flags: moe_megakernel_backend_config}
- {role: operation, resume: free,
   flags: triton_autotune_mode triton_autotune_modules triton_autotune_config_invariant
     triton_autotune_table_path triton_autotune_record_path triton_autotune_on_miss
     triton_autotune_verify_every triton_autotune_verify_strict triton_autotune_enumerate_autotuners
     triton_autotune_chaos triton_autotune_block_sizes manual_gc manual_gc_interval manual_gc_eval
     empty_unused_memory_level train_sync_interval}

# Checkpoints and validation.
- {role: operation, resume: free,
   flags: save_interval save_retain_interval load pretrained_checkpoint finetune ckpt_step
     override_ckpt_iteration no_load_optim no_load_rng no_save_optim no_save_rng load_main_params_from_ckpt
     use_checkpoint_args use_mp_args_from_checkpoint_args use_tokenizer_model_from_checkpoint_args
     exit_on_missing_checkpoint ckpt_format auto_detect_ckpt_format ckpt_fully_parallel_save
     ckpt_fully_parallel_save_process_group ckpt_fully_parallel_load ckpt_fully_parallel_load_exchange_algo
     ckpt_fully_parallel_load_per_rank_objects ckpt_fully_parallel_load_process_group
     ckpt_assume_constant_structure ckpt_pg_tensors_cache_path ckpt_pg_tensors_cache_create
     ckpt_load_validate_sharding_integrity ckpt_drop_redundant_extra_state dist_ckpt_strictness
     dist_ckpt_workers dist_ckpt_optim_fully_reshardable distrib_optim_fully_reshardable_mem_efficient
     save_tokenizer_assets verify_integrity stream_ckpt_dequant async_save eval_iters eval_interval
     start_eval_at_iter eval_global_batch_size eval_micro_batch_size eval_empty_cuda_cache skip_train
     full_validation multiple_validation_sets validation_set_names}
- {role: operation, resume: free, needs: [async_save],
   flags: async_strategy use_persistent_ckpt_worker async_write_results_mp_mode async_ckpt_cpu_priority
     async_ckpt_io_priority async_ckpt_use_cpu_shm}

# Logs, profiles, checks and faults.
- {role: operation, resume: free,
   flags: log_interval logging_level log_params_norm log_num_zeros_in_grad log_throughput log_progress
     log_energy log_memory_interval log_device_memory_used log_timers_to_tensorboard
     log_loss_scale_to_tensorboard log_validation_ppl_to_tensorboard log_memory_to_tensorboard
     log_world_size_to_tensorboard tensorboard_dir tensorboard_log_interval tensorboard_queue_size
     timing_log_level timing_log_option barrier_with_L1_time tensor_metrics moe_per_layer_logging
     moe_routing_trace_path moe_routing_trace_max_training_iters moe_routing_trace_capture_logits
     moe_routing_trace_capture_hidden_states moe_routing_trace_dump_weights save_params_interval
     save_activations_interval save_tokens_per_expert_interval save_wgrads_interval save_dgrads_interval
     dump_param_to_param_group_map config_logger_dir enable_one_logger one_logger_project one_logger_run_name
     one_logger_async app_tag_run_name app_tag_run_version otel_enabled otel_service_name otel_span_groups
     profile profile_step_start profile_step_end profile_ranks use_pytorch_profiler
     pytorch_profiler_collect_shapes pytorch_profiler_collect_callstack pytorch_profiler_collect_chakra
     record_memory_history memory_snapshot_path record_shapes nvtx_ranges flight_recorder_dump_path
     flight_recorder_trace_buffer_size flight_recorder_dump_on_timeout flight_recorder_include_stack_trace
     flight_recorder_include_only_active flight_recorder_extra_dump_on_exec log_straggler straggler_ctrlr_port
     straggler_minmax_count disable_straggler_on_startup run_workload_inspector_server test_mode
     gpu_sniff_test_interval check_weight_hash_across_dp_replicas_interval check_for_nan_in_loss_and_grad
     check_for_large_grads check_for_spiky_loss spiky_loss_factor rerun_mode result_rejected_tracker_filename
     error_injection_rate error_injection_type fault_injector_ranks fault_injector_num_ranks
     fault_injector_fault_types fault_injector_fault_probabilities fault_injector_fault_delay
     fault_injector_delay_start_iteration fault_injector_mtti_seconds fault_injector_offset_seconds
     fault_injector_seed exit_interval exit_duration_in_mins exit_signal_handler exit_signal
     exit_signal_handler_for_training adlr_autoresume adlr_autoresume_interval enable_ft_package
     calc_ft_timeouts ft_num_warmup_iters}

# Refused: another setting owns them.
- {role: operation, resume: free, refuse: is set for you; use run.dir,
   flags: save wandb_save_dir wandb_run_id}
- {role: operation, resume: free, refuse: "is set for you; use wandb.project, wandb.entity and wandb.name",
   flags: wandb_project wandb_entity wandb_exp_name}
- {role: training, resume: fixed, refuse: is set for you; use balancer.rate,
   flags: moe_router_bias_update_rate=null}
- {role: operation, resume: fixed, refuse: is set for you; use extends, flags: yaml_cfg}

# Refused: they would break the counts or the saved state.
- {role: execution, resume: free,
   refuse: "is for CUDA graphs, and CUDA graphs are not supported: a replayed router cannot be counted",
   flags: cuda_graph_impl enable_cuda_graph external_cuda_graph cuda_graph_modules cuda_graph_scope_deprecated
     cuda_graph_warmup_steps cuda_graph_pair_hybrid_layers cuda_graph_thd_max_packed_sequences
     mhc_recompute_attn_cuda_graph_split delay_offload_until_cuda_graph}
- {role: execution, resume: free, library: any, flags: optimizer_cuda_graph}
- {role: operation, resume: free,
   refuse: "is for non-persistent checkpoints, which are not supported; use megatron.save_retain_interval",
   flags: non_persistent_save_interval non_persistent_ckpt_type non_persistent_global_ckpt_dir
     non_persistent_local_ckpt_dir non_persistent_local_ckpt_algo replication replication_jump
     replication_factor}
- {role: operation, resume: free,
   refuse: "is for in-process restart, which is not supported; let torchrun or Slurm restart the job",
   flags: inprocess_restart inprocess_max_iterations inprocess_monitor_thread_interval
     inprocess_monitor_process_interval inprocess_progress_watchdog_interval inprocess_heartbeat_interval
     inprocess_soft_timeout inprocess_hard_timeout inprocess_heartbeat_timeout inprocess_barrier_timeout
     inprocess_completion_timeout inprocess_last_call_wait inprocess_termination_grace_time
     inprocess_granularity inprocess_active_world_size inprocess_empty_cuda_cache}

# Refused: they belong to another forward step, model or program.
- {role: training, resume: fixed, refuse: *script,
   flags: sft sft_mock_dataset_config_json sft_tokenizer_prompt_format chat_template use_varlen_dataset
     varlen_mock_dataset_config_json max_seq_length_per_sample sequence_packing_scheduler
     pad_packed_seq_alignment dynamic_context_parallel train_full_dataset fake_process_group}
- {role: execution, resume: free, refuse: *script,
   flags: sft_loss_log_mode varlen_sbhd_validation max_seqlen_per_dp_cp_rank min_dynamic_context_parallel_size
     overlap_moe_expert_parallel_comm ep_overlap_early_attn_memory_release high_priority_a2a_comm_stream
     lazy_mpu_init ckpt_convert_format ckpt_convert_save ckpt_convert_update_legacy_dist_opt_format}
- {role: training, resume: fixed, export: refuse,
   refuse: &hybrid "is for Megatron's hybrid (Mamba) model, which needs a script of your own; run that with
     `idbal wrap`",
   flags: moe_shortcut_connection moe_num_hash_layers=0}
- {role: training, resume: fixed, refuse: *hybrid,
   flags: hybrid_layer_pattern hybrid_override_pattern mtp_hybrid_override_pattern moe_shortcut_post_norm
     moe_shortcut_disable_mtp mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads
     mamba_training_ssm_states_dtype gdp_num_householder gdp_g_clamp_value}
- {role: execution, resume: free, refuse: *hybrid,
   flags: moe_shortcut_parallel rmsnorm_impl use_mamba_mem_eff_path mamba_kernel_backend gdp_cutedsl_kernel
     gdp_num_chunk_states_to_recompute gdn_conv_pad_alignment}
- {role: training, resume: fixed, refuse: "is for BERT or T5, and `idbal train` trains a GPT",
   flags: encoder_num_layers decoder_num_layers encoder_seq_length decoder_seq_length
     relative_attention_num_buckets relative_attention_max_distance bert_binary_head mask_prob short_seq_prob
     sample_rate vocab_extra_ids}
- {role: training, resume: fixed, refuse: "is for vision models, and `idbal train` trains a GPT",
   flags: num_classes img_h img_w num_channels patch_dim classes_fraction data_per_class_fraction head_lr_mult
     vision_pretraining vision_pretraining_type vision_backbone_type swin_backbone_type mask_type mask_factor
     iter_per_epoch dino_local_img_size dino_local_crops_number dino_head_hidden_size dino_bottleneck_size
     dino_freeze_last_layer dino_norm_last_layer dino_warmup_teacher_temp dino_teacher_temp
     dino_warmup_teacher_temp_epochs}
- {role: training, resume: fixed,
   refuse: &rl "is for reinforcement learning, which `idbal train` does not run",
   flags: perform_rl_step rl_rollout_only grpo_prompts_per_step grpo_group_size grpo_iterations
     grpo_clamp_eps_lower grpo_clamp_eps_upper grpo_kl_beta grpo_entropy_term_weight
     grpo_filter_groups_with_same_reward langrl_env_config rl_default_temperature rl_default_top_p
     rl_default_top_k rl_generation_lag rl_submission_granularity rl_consumption_granularity
     rl_partial_rollouts rl_inference_logprobs_is_correction rl_importance_sampling_truncation_coef
     rl_use_sequence_packing rl_sequence_packing_max_sequences_per_bin rl_sequence_packing_algo
     rl_skip_bos_token rl_inference_parsers moe_training_matches_inference}
- {role: operation, resume: free, refuse: *rl,
   flags: rl_prompts_per_eval rl_max_inflight_requests rl_durable_rollout_bank rl_rollout_bank_dir
     rl_rollout_bank_max_bytes rl_offload_optimizer_during_inference rl_training_cuda_graphs
     rl_inference_tensor_model_parallel_size rl_inference_pipeline_model_parallel_size
     rl_inference_expert_model_parallel_size rl_inference_expert_tensor_model_parallel_size
     rl_inference_model_unified_memory_level rl_offload_inference_model_weights refit_method
     refit_execution_batch_bytes rl_verify_model_weights_swap rl_profile rl_profile_dir}
- {role: operation, resume: free, refuse: *inference,
   flags: inference_shortcut_moe_overlap inference_batch_times_seqlen_threshold max_tokens_to_oom
     output_bert_embeddings bert_embedder_type use_legacy_static_engine inference_max_requests
     inference_max_seq_length inference_dynamic_batching inference_dynamic_batching_buffer_size_gb
     inference_dynamic_batching_paused_buffer_size_gb inference_dynamic_batching_mamba_memory_ratio
     inference_dynamic_batching_block_size inference_dynamic_batching_max_requests
     inference_dynamic_batching_max_tokens inference_dynamic_batching_num_cuda_graphs
     inference_dynamic_batching_track_paused_request_events
     inference_dynamic_batching_track_generated_token_events decode_only_cuda_graphs
     inference_cuda_graph_all_prefills inference_cuda_graph_max_tokens
     inference_dynamic_batching_unified_memory_level kv_cache_management_mode static_kv_memory_pointers
     enable_chunked_prefill num_speculative_tokens mamba_replay_ssm mamba_replay_buffer_len
     inference_dynamic_batching_enable_prefix_caching
     inference_dynamic_batching_prefix_caching_eviction_policy
     inference_dynamic_batching_prefix_caching_coordinator_policy
     inference_dynamic_batching_prefix_caching_routing_alpha
     inference_dynamic_batching_prefix_cache_ttl_seconds
     inference_dynamic_batching_media_cache_coordinator_policy
     inference_dynamic_batching_media_cache_routing_weight
     inference_dynamic_batching_vision_embedding_cache_max_bytes
     inference_dynamic_batching_allow_stale_multimodal_embeddings
     inference_dynamic_batching_prefix_caching_mamba_gb
     inference_dynamic_batching_cuda_graph_mixed_prefill_count
     inference_dynamic_batching_cuda_graph_sizing_distribution inference_dynamic_batching_sampling_backend
     offset_sampling_seed_by_dp_rank inference_dynamic_batching_async_sched_mode inference_gc_mode
     inference_dynamic_batching_logprobs_mode inference_logging_step_interval
     inference_text_gen_server_logging inference_wandb_logging inference_coordinator_port
     mamba_inference_conv_states_dtype mamba_inference_ssm_states_dtype host coordinator_host
     inference_use_synchronous_zmq_collectives inference_shards disagg_kv_transport_backend
     inference_cuda_graph_scope inference_fuse_tp_communication inference_disable_triton_nvls_kernels
     inference_grouped_gemm_backend inference_moe_disable_fused_quant_kernels inference_moe_router_backend
     inference_flashinfer_mxfp8_token_capacity inference_moe_nvfp4_recipe inference_moe_token_dispatcher_type
     inference_rng_tracker flash_decode nccl_all_reduce_for_prefill mlp_chunks_for_prefill cache_mla_latents
     moe_pad_experts_for_cuda_graph_inference}
- {role: training, resume: fixed, refuse: &unused is deprecated or unused in this Megatron,
   flags: apply_residual_connection_post_layernorm openai_gelu fp16_lm_cross_entropy mup_width_mult batch_size
     warmup}
- {role: training, resume: fixed, refuse: fails in this Megatron, flags: init_method_xavier_uniform}
- {role: training, resume: fixed,
   refuse: is deprecated and has no effect; use megatron.step_batch_size_schedule,
   flags: rampup_batch_size}
- {role: operation, resume: free, refuse: *unused,
   flags: onnx_safe use_flash_attn fp8_interval model_parallel_size checkpoint_activations
     deprecated_use_mcore_models use_dist_ckpt_deprecated dist_ckpt_format_deprecated
     ckpt_fully_parallel_save_deprecated disable_msc_deprecated dist_ckpt_save_pre_mcore_014
     reuse_grad_buf_for_mxfp8_param_ag enable_full_sharding_in_hsdp exit_signal_handler_for_dataloader}

# What Megatron derives: among its arguments, or only in the model's config, which the export reads.
- {role: model, resume: fixed, derived: true, flags: params_dtype}
- {role: model, resume: free, derived: true,
   flags: num_moe_experts hash_moe_vocab_size seq_len_interpolation_factor share_embeddings_and_output_weights
     should_pad_vocab init_method embedding_init_method output_layer_init_method
     moe_router_topk_limited_devices moe_token_dropping mtp_layer_spec use_arbitrary_attention_mask}
- {role: model, resume: free, derived: true, export: refuse,
   flags: gated_linear_unit=true activation_func=torch.nn.functional.silu softmax_scale rope_scaling
     wide_residual heterogeneous_block_specs transformer_layer_spec transformations restore_modelopt_state}
- {role: execution, resume: free, derived: true, optimizer: order,
   flags: virtual_pipeline_model_parallel_size}
- {role: execution, resume: free, derived: true, optimizer: order, stock: loss,
   flags: gtp_weight_remat_size=1}
- {role: execution, resume: free, derived: true, optimizer: order, stock: experts,
   flags: expert_gtp_weight_remat_size=1}
- {role: execution, resume: free, derived: true, stock: experts, flags: use_kitchen}
- {role: execution, resume: free, derived: true,
   flags: rank world_size data_parallel_size batch_parallel_size transformer_pipeline_model_parallel_size
     gtp_remat_num_sequence_shards variable_seq_lengths use_custom_fsdp use_dist_ckpt model_type
     curr_iteration cpu_offloading cpu_offloading_activations cpu_offloading_double_buffering
     cpu_offloading_weights activation_func_fp8_input_store autocast_dtype enable_autocast pipeline_dtype
     batch_p2p_comm batch_p2p_sync deallocate_pipeline_outputs bias_activation_fusion
     cuda_graph_retain_backward_graph cuda_graph_scope cuda_graph_use_single_mempool
     disable_parameter_transpose_cache fp4_param fp4_recipe_attrs fp8_param fp8_recipe_attrs
     fp8_dot_product_attention fp8_multi_head_attention tp_only_amax_red quant_recipe fused_single_qkv_rope
     hetereogenous_dist_checkpoint inference_sampling_seed memory_efficient_layer_norm persist_layer_norm
     num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
     num_microbatches_with_partial_activation_checkpoints tp_comm_atomic_ag tp_comm_atomic_rs
     tp_comm_overlap_disable_fc1 tp_comm_overlap_disable_qkv use_inference_optimized_layers use_te_rng_tracker
     extra_checkpoint_metadata parallel_output scatter_embedding_sequence_parallel}
