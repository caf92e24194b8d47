# The paper's main run: the Small model, 3 of 768 experts, 120B tokens.
extends: paper-base
megatron:
  num_layers: 20
  hidden_size: 1024
  linear_num_key_heads: 8
  num_experts: 768
  moe_router_topk: 3
  moe_ffn_hidden_size: 384
  moe_shared_expert_intermediate_size: 384   # inferred: as wide as a routed expert
  mtp_num_layers: 1

  global_batch_size: 1024
  train_iters: 30_000
  lr: 2.54e-3
  min_lr: 3e-5
  lr_decay_style: cosine
  lr_warmup_iters: 1000   # not given
  micro_batch_size: 2     # not given
