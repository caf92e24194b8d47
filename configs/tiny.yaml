# The paper's model made small enough for a laptop, still top-3 of 768 experts.
extends: qwen-next
data: builtin
run:
  loads_every: 1
  signals_every: 10
  window: 25
megatron:
  num_layers: 4
  hidden_size: 32
  num_attention_heads: 4
  num_query_groups: 2
  kv_channels: 16
  linear_num_key_heads: 4
  linear_num_value_heads: 4
  linear_key_head_dim: 8
  linear_value_head_dim: 8
  gdn_kernel_backend: torch   # on a GPU, fla's kernels take longer to compile than this takes to train
  num_experts: 768
  moe_router_topk: 3
  moe_ffn_hidden_size: 16
  moe_shared_expert_intermediate_size: 32
  mtp_num_layers: 1
  init_method_std: 0.11   # router logits as wide as the Small model's: 0.11 * sqrt(32) is about 0.02 * sqrt(1024)

  seq_length: 128
  micro_batch_size: 8
  global_batch_size: 32   # 4,096 tokens a step, in four micro-batches
  train_iters: 100
  lr: 4e-3
  min_lr: 4e-4
  lr_decay_style: cosine
  lr_warmup_iters: 40
  lr_decay_iters: 100
  split: 97,3,0
  eval_interval: 25
  eval_iters: 1
  log_interval: 10
