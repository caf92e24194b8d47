# `tiny` with fewer experts and tokens: 256 tokens a step in four micro-batches.
extends: tiny
run: {signals_every: 2, window: 2}
megatron:
  num_experts: 16
  seq_length: 32
  micro_batch_size: 2
  global_batch_size: 8
  train_iters: 4
  lr_warmup_iters: 0
  lr: 1e-3
  min_lr: 1e-4
  eval_interval: 2
