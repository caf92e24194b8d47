# The Medium model: 8 of 256 experts, 560B tokens.
extends: paper-base
megatron:
  num_layers: 28
  hidden_size: 2048
  linear_num_key_heads: 16
  num_experts: 256
  moe_router_topk: 8
  moe_ffn_hidden_size: 512
  moe_shared_expert_intermediate_size: 512   # inferred: as wide as a routed expert

  # Not given, except that steps x batch x sequence length makes 560B tokens.
  global_batch_size: 1024
  train_iters: 133_500
  lr: 1e-3
  min_lr: 3e-5
  lr_decay_style: cosine
  lr_warmup_iters: 2000
  micro_batch_size: 1
  pipeline_model_parallel_size: 2
  decoder_last_pipeline_num_layers: 17/11   # the output layer costs about seven layers
  save_retain_interval: 50_000
