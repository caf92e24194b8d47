# The size at which `idbal study` compares the balancers: about five minutes a run on one core.
extends: tiny
megatron:
  micro_batch_size: 16
  global_batch_size: 64   # 8,192 tokens a step, in four micro-batches
  train_iters: 200
  lr: 3e-3
  min_lr: 3e-4
  lr_warmup_iters: 80
  lr_decay_iters: 200
  eval_iters: 2
  num_workers: 0          # each run has one core
