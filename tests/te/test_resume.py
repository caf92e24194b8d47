"""A run goes on under the other Adam, Transformer Engine's or torch's, as if it had not stopped."""

import pytest
import torch

from tests.plan.test_presets import shrunk
from tests.support import oracles
from tests.support.training import train
from tests.te.support import assert_close, assert_same_steps, classes_used
from tests.training.nano import NANO

pytestmark = pytest.mark.te

FOUR_STEPS = ("megatron.train_iters=4", "megatron.save_interval=2", "megatron.save_retain_interval=null")
SHARDED = "megatron.use_distributed_optimizer=true"
#: The same layers under both Adams, so that bf16's rounding is the same too.
BF16 = ("megatron.bf16=true", "megatron.transformer_impl=local", "megatron.apply_rope_fusion=false")
#: Each is another format of the optimizer's state.
RUNS = {
    "preset": ("small-top3", 2, shrunk("small-top3")),
    "reshardable": (NANO, 2, [SHARDED, "megatron.dist_ckpt_optim_fully_reshardable=true"]),
    "sharded-bf16": (NANO, 1, [SHARDED, *BF16]),
    "whole": (NANO, 1, []),
    "whole-bf16": (NANO, 1, BF16),
}
RARE = ("reshardable", "whole-bf16")


def last_moves(folder, last, together):
    """How far the steps after the stop moved each weight: a wrong step count or a lost moment shows there."""
    before, after = (oracles.saved_tensors(oracles.checkpoint(folder, step), "weight") for step in (2, last))
    moves = {key: after[key].float() - before[key].float() for key in after if not key.startswith("optim")}
    return {"all": torch.cat([moves[key].flatten() for key in sorted(moves)])} if together else moves


@pytest.mark.parametrize("first_te", [True, False], ids=["te-to-torch", "torch-to-te"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.matrix] * (n in RARE)) for n in RUNS])
def test_a_run_resumes_under_the_other_adam(tmp_path, name, first_te):
    config, ranks, flags = RUNS[name]
    # A bf16 weight that rounds the other way is much of its tensor's move, and changes the next step.
    is_bf16, last = (True, 3) if "bf16" in name else (False, 4)
    flags, options = (*flags, *FOUR_STEPS, f"megatron.train_iters={last}"), {"config": config, "ranks": ranks}
    train(tmp_path / "whole", *flags, te=first_te, **options).ok()
    first = classes_used(tmp_path / "parts", *flags, "megatron.exit_interval=2", te=first_te, **options)
    second = classes_used(tmp_path / "parts", *flags, te=not first_te, **options)

    assert ("FusedAdam" in first, "FusedAdam" in second) == (first_te, not first_te)
    assert_same_steps(tmp_path / "parts", tmp_path / "whole")
    moves = (last_moves(tmp_path / run, last, is_bf16) for run in ("parts", "whole"))
    assert_close(*moves, 0.05 if is_bf16 else 0.01)  # a step count that is one too low gives 0.18


def test_a_bf16_preset_resumes_bit_for_bit(tmp_path):
    flags = (*shrunk("small-top3"), *FOUR_STEPS, "megatron.bf16=true")
    for folder, stop in [("whole", []), ("parts", ["megatron.exit_interval=2"]), ("parts", [])]:
        train(tmp_path / folder, *flags, *stop, config="small-top3", ranks=2, te=True).ok()
    oracles.assert_same_records(tmp_path / "parts", tmp_path / "whole")
    oracles.assert_same_checkpoint(tmp_path / "parts", tmp_path / "whole", 4)
