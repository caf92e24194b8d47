# What the presets of public models share. It has no architecture or sizes: extend it.
# The sizes are the public models'. This schedule is ours, and is not tuned.
megatron:
  seq_length: 4096
  micro_batch_size: 1
  global_batch_size: 4096
  train_iters: 60_000   # 1T tokens
  lr: 2.2e-4
  min_lr: 2.2e-5
  lr_decay_style: cosine
  lr_warmup_iters: 2000
  adam_beta2: 0.95
  weight_decay: 0.1

  expert_model_parallel_size: 8
  use_distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
  moe_token_dispatcher_type: alltoall   # this and the next apply to kernels=megatron
  moe_grouped_gemm: true
  check_for_nan_in_loss_and_grad: false   # ours, once a step, also stops the run
  log_interval: 10
  save_retain_interval: 20_000
