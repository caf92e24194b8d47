# What every Qwen-Next model shares. It has no sizes: extend it.
architecture: qwen3.8-next   # or qwen3-next: ordinary residuals, and a SiLU gate in Gated DeltaNet
megatron:
  experimental_attention_variant: gdn
  linear_attention_freq: 4   # full attention in every fourth layer, Gated DeltaNet in the others
  group_query_attention: true
  attention_output_gate: true
  qk_layernorm: true
  position_embedding_type: rope
  rotary_percent: 0.25
  rotary_base: 10_000_000
  normalization: RMSNorm
  layernorm_zero_centered_gamma: true
  layernorm_epsilon: 1e-6
  swiglu: true
  disable_bias_linear: true
  untie_embeddings_and_output_weights: true
  moe_shared_expert_gate: true
  hidden_dropout: 0
  attention_dropout: 0

  # Not given in the paper: the optimizer, the initialisation and the MTP loss weight.
  # clip_grad follows the optimizer: 1.0, or 0.5 under Muon.
  optimizer: adam
  adam_beta1: 0.9
  adam_beta2: 0.95
  weight_decay: 0.1
  init_method_std: 0.02
  mtp_loss_scaling_factor: 0.1
