# GLM-4.5, shrunk.
extends: [glm-4.5, shrunk.yaml]
megatron: {num_query_groups: 2, kv_channels: 16, moe_layer_freq: [0, 1], moe_shared_expert_intermediate_size: 32}
