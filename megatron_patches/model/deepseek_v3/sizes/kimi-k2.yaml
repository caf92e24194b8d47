# Kimi K2 before its context is extended with YaRN: 8 of 384 experts. Laid out for 1,024 GPUs.
extends: deepseek-v3
megatron:
  padded_vocab_size: 163_840
  num_attention_heads: 64
  rotary_base: 50_000
  moe_layer_freq: "[0]+[1]*60"
  num_experts: 384
  moe_router_num_groups: null
  moe_router_group_topk: null
  moe_router_topk_scaling_factor: 2.827
  mtp_num_layers: null
