architecture: glm-4.5
fixed: {experimental_attention_variant: null, linear_attention_freq: null}
defaults:
  group_query_attention: true
  add_qkv_bias: true
  rotary_base: 1_000_000
  rotary_percent: 0.5
  layernorm_epsilon: 1.0e-5
  position_embedding_type: rope
  normalization: RMSNorm
  swiglu: true
  add_bias_linear: false
  untie_embeddings_and_output_weights: true
  hidden_dropout: 0
  attention_dropout: 0
