# Qwen3-MoE, shrunk.
extends: [qwen3-30b-a3b, shrunk.yaml]
megatron: {num_query_groups: 2, kv_channels: 16}
