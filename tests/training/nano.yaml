# One layer of each kind and the MTP module; two micro-batches a step, and a checkpoint at steps 2 and 4.
extends: ../support/micro.yaml
megatron:
  num_layers: 2
  linear_attention_freq: 2
  num_experts: 8
  global_batch_size: 4
  save_interval: 2
