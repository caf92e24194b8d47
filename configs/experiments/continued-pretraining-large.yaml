# `continued-pretraining` with the Large model.
extends: large
balancer: {name: id, ki: 6e-6, kd: 6e-6}
megatron:
  pretrained_checkpoint: ???   # required: a run folder, or a folder of Megatron checkpoints
  lr: 3e-5
  lr_decay_style: constant
  lr_warmup_iters: 0           # not given
  train_iters: 10_000          # not given
