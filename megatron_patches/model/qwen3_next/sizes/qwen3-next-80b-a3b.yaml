# Qwen3-Next-80B-A3B: 10 of 512 experts. Laid out for 128 GPUs.
extends: [qwen-next, public-base]
architecture: qwen3-next
megatron:
  num_layers: 48
  hidden_size: 2048
  padded_vocab_size: 151_936
  num_attention_heads: 16
  num_query_groups: 2
  kv_channels: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  num_experts: 512
  moe_ffn_hidden_size: 512
  moe_shared_expert_intermediate_size: 512
  moe_router_score_function: softmax
  moe_router_topk: 10
  mtp_num_layers: 1

  pipeline_model_parallel_size: 4
  decoder_last_pipeline_num_layers: 9
