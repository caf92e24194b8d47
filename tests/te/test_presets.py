"""The shrunk presets train through Transformer Engine's Python as they do on our own layers."""

import numpy as np
import pytest

from tests.plan.test_presets import shrunk
from tests.support import oracles
from tests.support.training import EP, PP, TP, trained
from tests.te.support import compare_with_own_layers

pytestmark = pytest.mark.te

ONE_RANK = [f"{size[:-1]}1" for size in (EP, PP, TP)]


@pytest.mark.parametrize(("name", "ranks"), [("small-top3", 4), ("medium", 2), ("large", 4)])
def test_a_preset_in_its_layout(tmp_path, name, ranks):
    flags = (*shrunk(name), "megatron.global_batch_size=8")
    used = compare_with_own_layers(tmp_path, *flags, config=name, ranks=ranks, one_rank=ONE_RANK)
    assert used >= {"Linear", "RMSNorm", "DotProductAttention", "FusedAdam"}


def test_bf16_as_on_a_cluster(tmp_path):
    flags = (*shrunk("small-top3"), "megatron.bf16=true")
    run = trained(tmp_path / "te", *flags, config="small-top3", ranks=2, te=True)
    assert (run.counts.sum(-1) == 4 * 32 * 3).all()
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)
