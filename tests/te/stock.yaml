# A small MoE of Megatron's own layers.
architecture: megatron
data: builtin
run: {loads_every: 1}
megatron:
  num_layers: 2
  hidden_size: 32
  ffn_hidden_size: 48
  num_attention_heads: 4
  qk_layernorm: true
  normalization: RMSNorm
  position_embedding_type: rope
  swiglu: true
  disable_bias_linear: true
  untie_embeddings_and_output_weights: true
  hidden_dropout: 0
  attention_dropout: 0
  init_method_std: 0.1
  num_experts: 8
  moe_router_topk: 2
  moe_ffn_hidden_size: 16
  moe_token_dispatcher_type: alltoall
  moe_grouped_gemm: true
  moe_permute_fusion: false   # these two are Triton kernels, which are slow to interpret
  apply_rope_fusion: false
  seq_length: 32
  micro_batch_size: 2
  global_batch_size: 4
  train_iters: 4
  lr: 1e-3
  eval_iters: 0
