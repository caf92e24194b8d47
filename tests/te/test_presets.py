"""The shrunk presets train through Transformer Engine's Python as they do on our own layers."""

import numpy as np
import pytest

from tests.plan.test_presets import shrunk
from tests.support import oracles
from tests.support.training import trained
from tests.te.support import compare_with_own_layers

pytestmark = pytest.mark.te

FOUR_STAGES = ("megatron.pipeline_model_parallel_size=4", "megatron.expert_model_parallel_size=1")


@pytest.mark.parametrize(
    ("name", "ranks", "sizes"),
    [
        pytest.param("small-top3", 4, (), id="small-top3"),
        pytest.param("medium", 2, (), id="medium"),
        pytest.param("large", 4, (), id="large"),
        pytest.param("large", 4, (*FOUR_STAGES, "megatron.num_layers=8"), id="pp4", marks=pytest.mark.matrix),
    ],
)
def test_a_preset_in_its_layout(tmp_path, name, ranks, sizes):
    flags = (*shrunk(name), "megatron.global_batch_size=8", *sizes)
    used = compare_with_own_layers(tmp_path, *flags, config=name, ranks=ranks)
    assert used >= {"Linear", "RMSNorm", "DotProductAttention", "FusedAdam"}


def test_bf16_as_on_a_cluster(tmp_path):
    flags = (*shrunk("small-top3"), "megatron.bf16=true")
    run = trained(tmp_path / "te", *flags, config="small-top3", ranks=2, te=True)
    assert (run.counts.sum(-1) == 4 * 32 * 3).all()
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)
