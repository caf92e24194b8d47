"""With and without Transformer Engine: IDBAL_TEST_GPU=1 pytest tests/cluster/test_transformer_engine.py"""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

from megatron_patches import load_run
from tests.support.ranks import on_ranks
from tests.support.training import DEVICE, MICRO, as_callback

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine"),
]
TE_AND_APEX = ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")


class Layers:
    def on_train_start(self, context):
        kinds = {kind for module in context.model[0].modules() for kind in type(module).__mro__}
        self.result = {kind.__name__ for kind in kinds if kind.__module__.startswith("transformer_engine")}


def _train(overrides, hidden):
    sys.modules.update(dict.fromkeys(hidden))  # as if they were not installed
    from megatron_patches.config import load_config
    from megatron_patches.train.launch import train

    probe = Layers()
    train(load_config(MICRO, overrides), lambda: [as_callback(probe)])
    return probe.result


def train(folder, *overrides, te):
    overrides = [f"run.dir={folder}", f"device={DEVICE}", *overrides]
    (layers,) = (
        on_ranks(_train, overrides, () if te else TE_AND_APEX, env={"NVIDIA_TF32_OVERRIDE": "0"}).ok().results
    )
    assert layers >= {"Linear", "RMSNorm", "DotProductAttention"} if te else not layers
    return load_run(folder)


def saved_shapes(folder):
    (checkpoint,) = folder.glob("checkpoints/iter_*")
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {key: getattr(entry, "size", None) for key, entry in entries.items()}


@pytest.mark.parametrize(
    "model", [("architecture=qwen3.8-next",), ("architecture=qwen3-next", "kernels=megatron")], ids="-".join
)
def test_the_same_checkpoint_and_the_same_steps_with_and_without(tmp_path, model):
    model = (*model, "megatron.bf16=false", "megatron.no_save_optim=true", "megatron.train_iters=2")
    train(tmp_path / "seed", *model, te=True)
    start = f"megatron.pretrained_checkpoint={tmp_path / 'seed'}"
    with_te, without = (train(tmp_path / str(te), *model, start, te=te) for te in (True, False))
    assert saved_shapes(tmp_path / "True") == saved_shapes(tmp_path / "False")
    np.testing.assert_allclose(with_te.lm_loss, without.lm_loss, rtol=1e-3)
    assert np.abs(with_te.counts - without.counts).sum() <= 0.01 * without.counts.sum()  # near ties


def test_a_bf16_run_resumes_with_the_distributed_optimizer(tmp_path):
    optimizer = "megatron.use_distributed_optimizer=true"
    whole = train(tmp_path / "whole", optimizer, te=True)
    train(tmp_path / "parts", optimizer, "megatron.train_iters=2", te=True)
    parts = train(tmp_path / "parts", optimizer, te=True)
    assert (whole.counts.sum(-1) == 256 * 3).all()
    assert parts.steps.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(parts.lm_loss, whole.lm_loss, rtol=1e-3)
