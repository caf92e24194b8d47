# What makes a public size small enough to train in a second, on one rank.
data: builtin
run: {loads_every: 1}
megatron:
  num_layers: 2
  hidden_size: 32
  ffn_hidden_size: 48
  padded_vocab_size: null
  num_attention_heads: 4
  num_experts: 16
  moe_router_topk: 4
  moe_ffn_hidden_size: 16
  init_method_std: 0.1
  seq_length: 32
  micro_batch_size: 2
  global_batch_size: 4
  train_iters: 2
  lr: 1e-3
  lr_warmup_iters: 0
  eval_iters: 0
  expert_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  decoder_last_pipeline_num_layers: null
  recompute_granularity: null
  moe_permute_fusion: false   # these two are Triton kernels, which are slow to interpret
  apply_rope_fusion: false
