# GLM-4.5: 8 of 160 experts. Laid out for 512 GPUs.
extends: glm-4.5-air
megatron:
  num_layers: 92
  hidden_size: 5120
  qk_layernorm: true
  moe_layer_freq: "[0]*3+[1]*89"
  ffn_hidden_size: 12_288
  num_experts: 160
  moe_ffn_hidden_size: 1536
  moe_shared_expert_intermediate_size: 1536
  moe_router_topk_scaling_factor: 2.5

  pipeline_model_parallel_size: 16
  decoder_last_pipeline_num_layers: 2
