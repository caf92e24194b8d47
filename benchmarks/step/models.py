"""The benchmark's models, each a config with overrides. They must also be valid in release 0.2.0."""


def flags(**values):
    return [f"megatron.{name}={value}" for name, value in values.items()]


MODELS = {
    "small-top3": ["small-top3"],
    "small-top10": ["small-top10"],
    "medium": ["medium"],
    # The defaults of transformers' Qwen3_5MoeTextConfig, and the model's one MTP module. Its heads and
    # vocabulary are Small's. With 8 expert-parallel ranks it would not fit.
    "qwen3.5-35b-a3b": [
        *("small-top3", "architecture=qwen3-next"),
        *flags(num_layers=40, hidden_size=2048, linear_num_key_heads=16, num_experts=256, moe_router_topk=8),
        *flags(moe_ffn_hidden_size=512, moe_shared_expert_intermediate_size=512, mtp_num_layers=1),
        *flags(micro_batch_size=1, expert_model_parallel_size=16),
    ],
}
#: Four layers with all 768 experts, for one real rank. Adam's state would not fit beside them.
SLICE = [
    "small-top3",
    *flags(num_layers=4, micro_batch_size=1, expert_model_parallel_size=1, use_distributed_optimizer="false"),
    *flags(overlap_param_gather="false", optimizer="sgd", sgd_momentum=0, weight_decay=0),
]
#: One layer of each kind a pipeline stage: all that a model compiles.
SHALLOW = flags(num_layers=4, linear_attention_freq=2, decoder_last_pipeline_num_layers="null")
#: For a rehearsal on a CPU. The layout and the number of experts stay.
SHRUNK = [
    *SHALLOW,
    *flags(hidden_size=32, num_attention_heads=2, kv_channels=16, seq_length=32, padded_vocab_size=256),
    *flags(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8),
    *flags(moe_ffn_hidden_size=8, moe_shared_expert_intermediate_size=8),
]
