"""A Muon run resumes exactly, under every balancer and in other layouts, or is refused by name."""

import shutil

import numpy as np
import pytest

from megatron_patches import load_run
from tests.optimizer.support import BF16, COMPACT, MUON, OVERLAP, SHARDED, above
from tests.optimizer.test_layouts import differences, moved
from tests.plan.planning import plan
from tests.support import oracles
from tests.support.training import EP, PP, TP
from tests.training.nano import NANO, train, trained
from tests.training.test_resume import (
    RESHARDABLE,
    assert_resumes_exactly,
    contents,
    killed_before_the_last_save,
)

ONE_SEQUENCE = "megatron.micro_batch_size=1"
matrix = pytest.mark.matrix


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, []),
        (2, [BF16, SHARDED, *OVERLAP, "balancer=quantile"]),
        pytest.param(4, [BF16, SHARDED, *OVERLAP, EP, ONE_SEQUENCE], marks=matrix),
        pytest.param(2, [SHARDED, COMPACT], marks=matrix),
        pytest.param(2, [SHARDED, RESHARDABLE, PP], marks=matrix),
        pytest.param(2, [BF16, TP, "megatron.expert_tensor_parallel_size=2"], marks=matrix),
        pytest.param(2, [SHARDED, EP, "kernels=megatron"], marks=matrix),
    ],
    ids=["one rank", "sharded", "cluster", "compact", "pp", "tp", "stock"],
)
def test_resume_is_bit_exact(shared, copy, ranks, flags):
    assert_resumes_exactly(shared, copy, MUON, *flags, ranks=ranks)


@matrix
@pytest.mark.parametrize("balancer", [*oracles.BALANCERS, "smebu", "rms", "adaptive"])
def test_every_balancer_trains_and_resumes_exactly(shared, copy, balancer):
    flags = (MUON, SHARDED, f"balancer={balancer}")
    assert_resumes_exactly(shared, copy, *flags)
    run = load_run(shared(*flags, ranks=1))
    assert np.isfinite(run.lm_loss).all() and (run.counts.sum(-1) == 128 * 3).all()
    assert run.bias.any() == (balancer not in ("aux_loss", "frozen", "none"))


def test_id_follows_its_equation_under_muon(shared):
    run = load_run(shared(MUON, ranks=1))
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        ([SHARDED, *OVERLAP], (2, []), (1, [])),
        pytest.param([SHARDED, *OVERLAP, EP], (2, []), (4, []), marks=matrix),
        pytest.param([SHARDED], (2, []), (2, [COMPACT]), marks=matrix),
        pytest.param([], (1, []), (2, [PP]), marks=matrix),
        pytest.param([SHARDED, RESHARDABLE], (2, [EP]), (4, [EP, TP]), marks=matrix),
    ],
    ids=["fewer ranks", "more ranks", "compact", "pp", "tp"],
)
def test_another_layout_goes_on_with_the_saved_state(shared, copy, flags, before, after):
    common = (MUON, ONE_SEQUENCE, *flags)
    unbroken = shared(*common, *before[1], ranks=before[0])
    folder, halfway = (killed_before_the_last_save(copy(unbroken, name)) for name in ("run", "halfway"))
    run = trained(folder, *common, *after[1], ranks=after[0])
    np.testing.assert_allclose(run.lm_loss, load_run(unbroken).lm_loss, rtol=1e-5)
    assert above(differences(folder, unbroken, halfway), 1e-3) == {}


@matrix
def test_a_state_that_cannot_load_is_refused_before_the_queue(shared):
    muon, adam = shared(MUON, ranks=1), shared()
    before, longer = contents(muon), "megatron.train_iters=6"
    for overrides, gpus, words in [
        ([f"run.dir={muon}", SHARDED], 2, "megatron.use_distributed_optimizer: False -> True"),
        ([f"run.dir={muon}", "megatron.muon_num_ns_steps=5"], 1, "megatron.muon_num_ns_steps: 8 -> 5"),
        ([f"megatron.load={adam}", "megatron.bf16=false"], 1, "megatron.optimizer: adam -> muon"),
    ]:
        assert words in plan(NANO, MUON, longer, *overrides, gpus=gpus)
    assert contents(muon) == before


@matrix
def test_muon_takes_over_an_adamw_run_at_its_step_and_loss(shared, tmp_path):
    start = (MUON, f"megatron.load={shared()}", "megatron.ckpt_step=2", SHARDED)
    train(tmp_path / "refused", *start).refused("megatron.optimizer: adam -> muon", "no_load_optim=true")
    run, adam = trained(tmp_path / "run", *start, "megatron.no_load_optim=true"), load_run(shared())
    assert run.steps.tolist() == [3, 4]
    assert run.lm_loss[0] == adam.lm_loss[2] and run.lm_loss[1] != adam.lm_loss[3]


@matrix
def test_going_back_with_half_the_rate_keeps_the_momentum_and_halves_the_step(shared, tmp_path):
    flags = (MUON, SHARDED, "megatron.lr_decay_style=constant", "megatron.save_interval=1")
    source = shared(*flags, ranks=2)
    back = (f"megatron.load={source}", "megatron.ckpt_step=3", "megatron.lr=5e-4")
    train(tmp_path / "back", *flags, *back, ranks=2).ok()
    before = killed_before_the_last_save(shutil.copytree(source, tmp_path / "before"))
    half, whole = moved(tmp_path / "back", before), moved(source, before)
    errors = {key: float((2 * half[key] - step).norm() / step.norm()) for key, step in whole.items()}
    assert above(errors, 1e-2) == {}


class PlainMuon:
    """Saves as Megatron's own Muon does, without our format's version."""

    def on_train_start(self, context):
        for group in context.optimizer.param_groups:
            group.pop("format", None)


@matrix
def test_the_state_of_megatrons_plain_muon_is_refused_with_a_way_on(tmp_path):
    train(tmp_path / "old", MUON, "megatron.train_iters=2", probe=PlainMuon()).ok()
    train(tmp_path / "old", MUON).refused("from another Muon", "megatron.no_load_optim=true")
    assert "from another Muon" in plan(NANO, MUON, f"run.dir={tmp_path}/old", gpus=1)
    run = trained(tmp_path / "new", MUON, f"megatron.load={tmp_path}/old", "megatron.no_load_optim=true")
    assert run.steps.tolist() == [3, 4]


@matrix
@pytest.mark.parametrize("flags", [[], [SHARDED]], ids=["plain", "sharded"])
@pytest.mark.parametrize("optimizer", ["lion", "adaptive_muon"])
def test_megatrons_other_optimizers_of_that_library_train_and_resume(shared, copy, optimizer, flags):
    assert_resumes_exactly(shared, copy, f"megatron.optimizer={optimizer}", *flags)
