# Qwen3-235B-A22B: 8 of 128 experts. Laid out for 256 GPUs.
extends: qwen3-30b-a3b
megatron:
  num_layers: 94
  hidden_size: 4096
  num_attention_heads: 64
  moe_ffn_hidden_size: 1536

  pipeline_model_parallel_size: 8
  decoder_last_pipeline_num_layers: 10
  recompute_granularity: full
