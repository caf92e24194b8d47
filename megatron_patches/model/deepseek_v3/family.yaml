architecture: deepseek-v3
fixed:
  multi_latent_attention: true
  qk_layernorm: true   # the norms of the latents
  position_embedding_type: rope   # YaRN is rotary_scaling_factor
  # Latent attention reads none of these.
  group_query_attention: null
  add_qkv_bias: null
  rotary_percent: null
  rotary_interleaved: null
  rotary_seq_len_interpolation_factor: null
  use_rope_scaling: null
  no_rope_freq: null
  mla_down_proj_fusion: null
  experimental_attention_variant: null
  linear_attention_freq: null
defaults:
  layernorm_epsilon: 1.0e-6
  attention_latent_norm_epsilon: 1.0e-6
  normalization: RMSNorm
  swiglu: true
  add_bias_linear: false
  untie_embeddings_and_output_weights: true
  hidden_dropout: 0
  attention_dropout: 0
