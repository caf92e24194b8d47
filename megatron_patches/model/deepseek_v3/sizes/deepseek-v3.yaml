# DeepSeek-V3 before its context is extended with YaRN: 8 of 256 experts. Laid out for 1,024 GPUs.
extends: public-base
architecture: deepseek-v3
megatron:
  num_layers: 61
  hidden_size: 7168
  padded_vocab_size: 129_280
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_head_dim: 128
  qk_pos_emb_head_dim: 64
  v_head_dim: 128
  moe_layer_freq: "[0]*3+[1]*58"
  ffn_hidden_size: 18_432
  num_experts: 256
  moe_ffn_hidden_size: 2048
  moe_shared_expert_intermediate_size: 2048
  moe_router_score_function: sigmoid
  moe_router_topk: 8
  moe_router_num_groups: 8
  moe_router_group_topk: 4
  moe_router_topk_scaling_factor: 2.5
  mtp_num_layers: 1
  init_method_std: 0.006

  expert_model_parallel_size: 32
  pipeline_model_parallel_size: 16
  decoder_last_pipeline_num_layers: 1
  recompute_granularity: full
