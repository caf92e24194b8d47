# What the sweep tries. Without an entry it flips a switch, takes each other choice, or doubles a number.
# An entry is the value, and then any settings that both runs need for it to show.
values:
  ffn_hidden_size: 48 moe_layer_freq=[0,1]
  moe_layer_freq: "[0,1]"
  moe_latent_size: 8
  moe_router_topk: 3
  moe_router_topk_scaling_factor: 2.5
  moe_router_num_groups: 2 num_experts=8 moe_router_num_groups=4 moe_router_group_topk=1
  moe_router_group_topk: 1 moe_router_num_groups=2 moe_router_group_topk=2
  max_position_embeddings: 16 position_embedding_type=learned_absolute mtp_num_layers=null
  position_embedding_type: none
  use_rotary_position_embeddings: true position_embedding_type=none mtp_num_layers=null
  add_position_embedding: false
  fp32_residual_connection: true bf16=true
  attention_softmax_in_fp32: true bf16=true
  swiglu: false linear_attention_freq=1
  squared_relu: true linear_attention_freq=1 swiglu=false
  quick_geglu: true linear_attention_freq=1 swiglu=false moe_shared_expert_intermediate_size=null
  add_bias_linear: true bias_swiglu_fusion=false moe_shared_expert_intermediate_size=null
  normalization: LayerNorm layernorm_zero_centered_gamma=false
  layernorm_epsilon: 1e-2
  vocab_size: 200 padded_vocab_size=null
  padded_vocab_size: 256
  make_vocab_size_divisible_by: 96 padded_vocab_size=null
  pad_vocab_size: false padded_vocab_size=null
  rotary_base: 100
  rotary_seq_len_interpolation_factor: 2
  use_rope_scaling: true rotary_base=10000 rotary_percent=1
  rope_scaling_factor: 2
  yarn_original_max_position_embeddings: 4 rotary_base=100 rotary_scaling_factor=4
  yarn_beta_fast: 2000 rotary_base=10000 rotary_scaling_factor=4 rotary_percent=1
  yarn_beta_slow: 20 rotary_base=10000 rotary_scaling_factor=4 rotary_percent=1
  yarn_correction_range_round_to_int: false rotary_base=10000 rotary_scaling_factor=4 rotary_percent=1
  mscale: 2 rotary_scaling_factor=4 mscale_all_dim=1
  mscale_all_dim: 2 rotary_scaling_factor=4
  mrope_section: "[1,1,0]"
  no_rope_freq: 2
  window_size: 2,0
  window_attn_skip_freq: 2
  attn_logit_softcapping: 0.5
  linear_attention_freq: 1
  linear_num_key_heads: 2
  use_mup: true mup_base_hidden_size=16
  mup_base_hidden_size: 8
  mup_base_head_dim: 4
  mup_attn_scale_power: 0.5
  moe_router_force_biased: 0.5
  moe_apply_probs_on_input: true moe_router_topk=1
  activation_func_clamp_value: 0.1
  activation_func_tanh_clamp_scale: 0.5
  activation_func_tanh_clamp_scale_linear: 0.5
  spec: "[megatron.core.models.gpt.gpt_layer_specs,get_gpt_layer_local_spec]"
  wide_residual_num_streams: 2
  heterogeneous_layers_config_path: layers.json
  heterogeneous_layers_config_encoded_json: none
  embedding_init_method_std: 0.5
  attention_dropout: 0.3
  moe_z_loss_coeff: 0.1
  moe_input_jitter_eps: 0.1
  moe_expert_capacity_factor: 0.5
  moe_expert_rank_capacity_factor: 1.5
  logits_load_directory: no-such-folder
  calculate_per_token_loss: true eod_mask_loss=true global_batch_size=4
  mtp_hsm: true mtp_num_layers=2
  mtp_use_repeated_layer: true mtp_num_layers=2
  mtp_normalize_loss_by_main_tokens: true calculate_per_token_loss=true
  mtp_kd_loss_scale: 3
  decoupled_lr: 1e-2
  decoupled_min_lr: 5e-3 lr_decay_iters=2
  min_lr: 5e-4 lr_decay_iters=2
  adam_beta1: 0.5
  adam_beta2: 0.5
  adam_eps: 1e-3
  sgd_momentum: 0.5
  clip_grad: 1e-9
  rmsnorm_weight_decay_mult: 100
  weight_decay_incr_style: linear weight_decay_incr_style=cosine start_weight_decay=0 end_weight_decay=10
  start_weight_decay: 0 weight_decay_incr_style=linear start_weight_decay=0.1 end_weight_decay=0.2
  end_weight_decay: 1 weight_decay_incr_style=linear start_weight_decay=0.1 end_weight_decay=0.2
  embedding_min_norm: 2 use_distributed_optimizer=true
  lr_decay_style: linear
  lr_decay_iters: 2
  lr_decay_samples: 4 train_iters=null train_samples=8 lr_decay_iters=null
  lr_warmup_samples: 4 train_iters=null train_samples=8 lr_decay_iters=null
  lr_wsd_decay_samples: 8 train_iters=null train_samples=8 lr_decay_iters=null lr_wsd_decay_iters=null lr_wsd_decay_samples=1
  lr_wsd_decay_iters: 1
  max_steps: 5
  lr_warmup_fraction: 0.5
  lr_warmup_iters: 2
  lr_warmup_init: 5e-4 lr_warmup_iters=2
  step_lr_rescale_schedule: "0:1,2:0.5"
  loss_scale: 1e-3 fp16=true loss_scale=128
  fp16: true loss_scale=128
  initial_loss_scale: 1e-3 loss_scale=null initial_loss_scale=128 min_loss_scale=1e-4
  step_batch_size_schedule: "0:4 global_batch_size=null"
  iterations_to_skip: "[1]"
  phase_transition_iterations: 1 train_iters=null train_samples=8 lr_decay_iters=null
  moe_router_dtype: "null bf16=true"
  split: 60,40,0
  mock_data: true
  tokenizer_type: SentencePieceTokenizer
  null_tokenizer_eod_id: 5 eod_mask_loss=true
  null_tokenizer_pad_id: 5
  allow_ambiguous_pad_tokens: true null_tokenizer_pad_id=5
  recompute_granularity: full
  recompute_method: block
  recompute_num_layers: 2
  recompute_modules: "[moe,layernorm,shared_experts] recompute_granularity=selective"
  ddp_num_buckets: 2 overlap_grad_reduce=true
  ddp_bucket_size: 1000 overlap_grad_reduce=true
  overlap_param_gather: true overlap_grad_reduce=true use_distributed_optimizer=true
  ddp_param_name_patterns_for_fp32_local_accumulation: "[all]"
  # Under Muon, the defaults are Qwen's recipe.
  muon_momentum: 0.5
  muon_nesterov: false
  moe_router_skip_muon: false
  muon_split_qkv_per_head: false
  muon_coefficient_type: quintic
  muon_fp32_matmul_prec: medium
# How to meet a condition under `needs`, where its flag's own entry does not do.
needs:
  position_embedding_type=yarn: position_embedding_type=yarn mtp_num_layers=null
  position_embedding_type=mrope: position_embedding_type=mrope mtp_num_layers=null mrope_section=[0,1,1]
  lr_decay_style=WSD: lr_decay_style=WSD lr_wsd_decay_iters=100
  muon_scalar_optimizer=lion: optimizer=muon muon_scalar_optimizer=lion
  mtp_kl_loss_weight!=0: mtp_kl_loss_weight=0.5
  tokenizer_type!=NullTokenizer: tokenizer_type=SentencePieceTokenizer
# Flags that only mean something on several ranks; tests/training/test_layouts.py tries layouts.
several_ranks: >
  tensor_model_parallel_size expert_tensor_parallel_size expert_model_parallel_size context_parallel_size
  pipeline_model_parallel_size pipeline_model_parallel_layout decoder_first_pipeline_num_layers
  decoder_last_pipeline_num_layers num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
  microbatch_group_size_per_vp_stage tensor_parallel_num_weight_shards tensor_parallel_num_sequence_shards
  expert_tensor_parallel_num_weight_shards num_distributed_optimizer_instances
  expert_num_distributed_optimizer_instances gtp_remat_opt_in_modules data_parallel_random_init
# Fixed flags that change nothing here, in Megatron's own model either. They are aliases, only round
# differently, or act later, on a GPU, on other data, on several ranks or in latent attention.
no_effect_here: >
  add_position_embedding experimental_attention_variant apply_query_key_layer_scaling moe_enable_routing_replay
  moe_pad_expert_input_to_capacity accumulate_allreduce_grads_in_fp32 min_loss_scale loss_scale_window
  hysteresis disable_bf16_reduced_precision_matmul decrease_batch_size_if_needed mid_level_dataset_surplus
  allow_ambiguous_pad_tokens dataloader_type data_sharding muon_split_mla_qkv muon_tp_mode
# Free flags under which other initial weights are drawn. A resume replaces those.
initialisation: use_cpu_initialization micro_batch_size
