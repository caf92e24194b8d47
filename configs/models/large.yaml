# The Large model: Medium with 10 of 768 experts.
extends: medium
megatron:
  num_experts: 768
  moe_router_topk: 10

  # Not given.
  pipeline_model_parallel_size: 4
  decoder_last_pipeline_num_layers: 8/8/8/4
  recompute_granularity: selective
  recompute_modules: [moe]
