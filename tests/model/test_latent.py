"""Multi-latent attention and latent experts without Transformer Engine. tests/te holds them against its."""

import numpy as np

from tests.cluster.support import ROOT
from tests.plan.planning import plan
from tests.support.training import TP, trained

LATENT = str(ROOT / "tests/te/latent_attention.yaml")
EXPERTS = ("megatron.moe_latent_size=8", "megatron.moe_use_norm_before_up_proj=true")


def test_tensor_parallel_ranks_give_the_result_of_one(tmp_path):
    trained(tmp_path / "seed", *EXPERTS, "megatron.train_iters=1", config=LATENT)
    flags = (*EXPERTS, "megatron.train_iters=2", f"megatron.pretrained_checkpoint={tmp_path / 'seed'}")
    one = trained(tmp_path / "one", *flags, config=LATENT)
    two = trained(tmp_path / "two", *flags, TP, config=LATENT, ranks=2)
    assert (two.counts.sum(-1) == 4 * 32 * 2).all()
    np.testing.assert_allclose(two.lm_loss, one.lm_loss, rtol=1e-5)
    np.testing.assert_allclose(two.grad_norm, one.grad_norm, rtol=1e-4)


def test_plan_counts_the_weights():
    hidden, heads, experts = 32, 4, 8
    queries = hidden * 24 + 24 + 24 * heads * (8 + 4)
    keys_and_values = hidden * (16 + 4) + 16 + 16 * heads * (8 + 16)
    attention = 2 * hidden + queries + keys_and_values + heads * 16 * hidden
    blocks = 3 * hidden * 48 + experts * hidden + (experts + 1) * 3 * hidden * 16
    made = plan(LATENT, "megatron.padded_vocab_size=1024", gpus=2)
    assert made["total"] == 2 * attention + blocks + 2 * 1024 * hidden + hidden
