# What the paper's models share, laid out for 64 H100s. It has no depth or width: extend it.
# A value is the paper's unless it is marked "inferred" or "not given".
extends: qwen-next
megatron:
  padded_vocab_size: 248_320
  num_attention_heads: 16
  num_query_groups: 2
  kv_channels: 256
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  seq_length: 4096                 # inferred: 120B tokens / 30,000 steps / 1,024 sequences

  # Not given: the layout, and what is saved.
  expert_model_parallel_size: 8    # one node, so that tokens travel over NVLink only
  use_distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
  moe_token_dispatcher_type: alltoall   # this and the next apply to kernels=megatron
  moe_grouped_gemm: true
  # Megatron's check waits for the GPU in every micro-batch. Ours, once a step, also stops the run.
  check_for_nan_in_loss_and_grad: false
  log_interval: 10
  save_interval: 1000
  save_retain_interval: 10_000     # these stay, and the last two
