# GLM-4.5-Air: 8 of 128 experts. Laid out for 128 GPUs.
extends: public-base
architecture: glm-4.5
megatron:
  num_layers: 46
  hidden_size: 4096
  padded_vocab_size: 151_552
  num_attention_heads: 96
  num_query_groups: 8
  kv_channels: 128
  moe_layer_freq: "[0]+[1]*45"
  ffn_hidden_size: 10_944
  num_experts: 128
  moe_ffn_hidden_size: 1408
  moe_shared_expert_intermediate_size: 1408
  moe_router_score_function: sigmoid
  moe_router_topk: 8
  mtp_num_layers: 1

  pipeline_model_parallel_size: 4
  decoder_last_pipeline_num_layers: 10
  recompute_granularity: full
