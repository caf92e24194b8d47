# DeepSeek-V3, shrunk: YaRN, a dense first layer, groups of experts, a shared expert and MTP.
extends: [deepseek-v3, shrunk.yaml]
megatron:
  q_lora_rank: 24
  kv_lora_rank: 16
  qk_head_dim: 8
  qk_pos_emb_head_dim: 4
  v_head_dim: 16
  rotary_scaling_factor: 4
  original_max_position_embeddings: 8
  mscale_all_dim: 1
  moe_layer_freq: [0, 1]
  moe_shared_expert_intermediate_size: 16
  moe_router_num_groups: 4
  moe_router_group_topk: 2
