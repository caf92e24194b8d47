architecture: deepseek-v3
fixed:
  multi_latent_attention: true
  qk_layernorm: true   # the norms of the latents
  experimental_attention_variant: null
  linear_attention_freq: null
  mla_down_proj_fusion: null
defaults:
  layernorm_epsilon: 1.0e-6
  position_embedding_type: rope
  normalization: RMSNorm
  swiglu: true
  add_bias_linear: false
  untie_embeddings_and_output_weights: true
  hidden_dropout: 0
  attention_dropout: 0
