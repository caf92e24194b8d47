# Qwen3-30B-A3B: 8 of 128 experts. Laid out for 64 GPUs.
extends: public-base
architecture: qwen3-moe
megatron:
  num_layers: 48
  hidden_size: 2048
  padded_vocab_size: 151_936
  num_attention_heads: 32
  num_query_groups: 4
  kv_channels: 128
  num_experts: 128
  moe_ffn_hidden_size: 768
  moe_router_score_function: softmax
  moe_router_topk: 8
