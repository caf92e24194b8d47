"""Layouts are refused with their cause, and what is suggested in their place is valid."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.config import load_config
from megatron_patches.errors import UserError
from megatron_patches.megatron_args.flags import read_flags
from megatron_patches.megatron_args.layout import check_layout, check_values
from megatron_patches.megatron_args.parallel import CP, EP, ETP, PP, TP

SMALL = read_flags(load_config("small-top3").megatron)


@pytest.mark.parametrize(
    ("change", "ranks", "cause"),
    [
        ({}, 4, "ranks (4) is not a multiple of expert"),
        ({EP: 5}, 40, "num_experts (768)"),
        ({}, 24, "global_batch_size (1024)"),
        ({PP: 8}, 64, "num_layers (20)"),
        ({TP: 3}, 64, "ranks (64) is not a multiple of tensor"),
        ({TP: 32}, 64, "num_attention_heads (16)"),
        ({TP: 4, CP: 4}, 64, "linear_num_key_heads (8)"),
        ({TP: 2, "padded_vocab_size": 50257}, 64, "padded_vocab_size (50257)"),
        ({TP: 4, "num_attention_heads": 24, "num_query_groups": 6}, 64, "num_query_groups (6)"),
        ({PP: 2, "decoder_last_pipeline_num_layers": 30}, 64, "leave -10 layers"),
        ({PP: 4, "decoder_first_pipeline_num_layers": 4}, 64, "16 layers for 3 other"),
        ({CP: 2, "seq_length": 4098}, 64, "seq_length (4098)"),
        ({TP: 2, "sequence_parallel": False}, 64, "sequence_parallel"),
        ({"num_virtual_stages_per_pipeline_rank": 2}, 64, "interleaving"),
        ({PP: 2, "num_virtual_stages_per_pipeline_rank": 2, "global_batch_size": 192}, 64, "(3 a step)"),
    ],
)
def test_the_cause_is_named(change, ranks, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        check_layout(SMALL | change, ranks)


@pytest.mark.parametrize(
    ("ranks", "advice"),
    [
        (1, f"1 rank: megatron.{EP}=1"),
        (2048, f"2048 ranks: megatron.{PP}=4"),
        (40, f"40 ranks: megatron.{PP}=5"),
        (24, "20 ranks"),  # 3 divides neither the batch nor the layers
        (7, "5 ranks"),
        (1_000_003, "ranks"),
    ],
)
def test_unusual_counts(ranks, advice):
    with pytest.raises(UserError, match=re.escape(advice)):
        check_layout(SMALL, ranks)


@given(
    ranks=st.integers(1, 600),
    sizes=st.fixed_dictionaries(
        {name: st.integers(1, 8) for name in (TP, PP, CP, EP, ETP, "micro_batch_size")}
    ),
)
def test_the_advice_is_a_valid_layout(ranks, sizes):
    flags = SMALL | sizes
    try:
        check_layout(flags, ranks)
    except UserError as error:
        usable, words = re.search(r"can work on (\d+) ranks?: (.*)", str(error)).groups()
        assert int(usable) <= ranks
        ranks = int(usable)
        flags |= {name: int(value) for name, value in re.findall(r"megatron\.(\w+)=(\d+)", words)}
    replicas, rest = divmod(ranks, flags[TP] * flags[PP] * flags[CP])
    assert rest == ranks % (flags[EP] * flags[ETP] * flags[PP]) == 0
    assert 1024 % (replicas * flags["micro_batch_size"]) == 768 % flags[EP] == 20 % flags[PP] == 0
    assert 8 % (flags[TP] * flags[CP]) == 384 % flags[ETP] == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_layers": None}, "num_layers is not set"),
        ({"micro_batch_size": 0}, "micro_batch_size must be positive"),
        ({"num_layers_per_virtual_pipeline_stage": -1}, "must be positive"),
        ({"weight_decay": -0.1}, "must not be negative"),
        ({"moe_router_topk": 768}, "less than megatron.num_experts"),
        ({"min_lr": 1.0}, "above megatron.lr"),
        ({"train_iters": 10}, "lr_warmup_iters must be less"),
        ({"load": "???"}, "needs megatron.load"),
    ],
)
def test_impossible_values(change, words):
    with pytest.raises(UserError, match=words):
        check_values(SMALL | change)
