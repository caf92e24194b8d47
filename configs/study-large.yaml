# The study on a GPU: four times as wide, with twice the tokens a step.
extends: study
megatron:
  hidden_size: 128
  kv_channels: 64
  linear_key_head_dim: 32
  linear_value_head_dim: 32
  moe_ffn_hidden_size: 48
  moe_shared_expert_intermediate_size: 128
  init_method_std: 0.055   # router logits as wide as in `study`
  seq_length: 256          # 16,384 tokens a step
