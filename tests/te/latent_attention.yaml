# DeepSeek-V3's shape: multi-latent attention, a dense first layer, groups of experts, and MTP.
extends: stock.yaml
megatron:
  multi_latent_attention: true
  q_lora_rank: 24
  kv_lora_rank: 16
  qk_head_dim: 8
  qk_pos_emb_head_dim: 4
  v_head_dim: 16
  moe_layer_freq: [0, 1]
  moe_shared_expert_intermediate_size: 16
  moe_router_num_groups: 4
  moe_router_group_topk: 2
  moe_router_topk_scaling_factor: 2.5
  mtp_num_layers: 1
