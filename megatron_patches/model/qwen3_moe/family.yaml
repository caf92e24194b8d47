architecture: qwen3-moe
fixed: {experimental_attention_variant: null, linear_attention_freq: null}
defaults:
  group_query_attention: true
  qk_layernorm: true
  rotary_base: 1_000_000
  layernorm_epsilon: 1.0e-6
  position_embedding_type: rope
  normalization: RMSNorm
  swiglu: true
  add_bias_linear: false
  untie_embeddings_and_output_weights: true
  hidden_dropout: 0
  attention_dropout: 0
