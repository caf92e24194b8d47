"""A resumed run is the unbroken run, and what cannot resume is refused before anything is lost."""

import shutil

import numpy as np
import pytest

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import CP, EP, PP, TP
from tests.training.nano import train, trained

SHARDED = "megatron.use_distributed_optimizer=true"
RESHARDABLE = "megatron.dist_ckpt_optim_fully_reshardable=true"
BF16, STOCK = "megatron.bf16=true", "kernels=megatron"
OVERLAP = ("megatron.overlap_grad_reduce=true", "megatron.overlap_param_gather=true")
EP4 = "megatron.expert_model_parallel_size=4"
matrix = pytest.mark.matrix


def killed_before_the_last_save(folder):
    shutil.rmtree(oracles.checkpoint(folder, 4))
    (folder / "finished").unlink()
    return folder


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and not {"lock", "logs", "data-cache"} & set(path.relative_to(folder).parts)
    }


def assert_resumes_exactly(shared, copy, *flags, ranks=1):
    unbroken = shared(*flags, ranks=ranks)
    folder = killed_before_the_last_save(copy(unbroken))
    assert "resuming after step 2" in train(folder, *flags, ranks=ranks).ok().output
    oracles.assert_same_records(folder, unbroken)
    oracles.assert_same_checkpoint(folder, unbroken, 4)


@pytest.mark.parametrize("balancer", [*oracles.BALANCERS, "smebu", pytest.param("rms", marks=matrix)])
def test_resume_is_bit_exact_with_the_distributed_optimizer(shared, copy, balancer):
    assert_resumes_exactly(shared, copy, f"balancer={balancer}", SHARDED)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, []),
        (1, [BF16, "megatron.hidden_dropout=0.1", "architecture=qwen3-next"]),
        (2, [BF16, SHARDED, EP, *OVERLAP]),
        (2, [PP, "balancer=quantile", "balancer.rho=0.5", SHARDED, RESHARDABLE]),
        (2, ["balancer=adaptive", "megatron.micro_batch_size=1", BF16, SHARDED, EP, *OVERLAP]),
        pytest.param(2, ["balancer=adaptive", PP, "megatron.recompute_granularity=full"], marks=matrix),
        pytest.param(2, [TP, SHARDED], marks=matrix),
        pytest.param(2, [CP, BF16], marks=matrix),
        pytest.param(
            2,
            [PP, "megatron.num_layers=4", "megatron.num_layers_per_virtual_pipeline_stage=1", SHARDED],
            marks=matrix,
        ),
    ],
    ids=[
        "plain",
        "bf16-dropout",
        "bf16-ep",
        "pp-quantile",
        "adaptive",
        "pp-adaptive",
        "tp",
        "cp",
        "interleaved",
    ],
)
def test_resume_is_bit_exact(shared, copy, ranks, flags):
    assert_resumes_exactly(shared, copy, *flags, ranks=ranks)


def test_resume_is_bit_exact_after_a_skipped_step(shared, copy):
    assert_resumes_exactly(shared, copy, "megatron.iterations_to_skip=1", "megatron.lr_decay_iters=4")


@pytest.mark.gpu
def test_resume_on_a_gpu_restores_the_balancer_and_the_optimizer(shared, copy):
    """GPU kernels add in any order, so only the first step after the checkpoint is exact."""
    unbroken = shared(SHARDED)
    run, before = trained(killed_before_the_last_save(copy(unbroken)), SHARDED), load_run(unbroken)
    np.testing.assert_array_equal(run.counts[:3], before.counts[:3])
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)
    np.testing.assert_allclose(run.lm_loss, before.lm_loss, rtol=2e-3)


#: Saved with (ranks, flags), resumed with (ranks, flags), and the words of the refusal, if any.
CHANGES = {
    "dp": ((1, []), (2, []), None),
    "pp": ((1, []), (2, [PP]), None),
    "kernels": ((1, []), (1, [STOCK]), None),
    "ep": ((1, []), (2, [EP]), "expert_model_parallel_size: 1 -> 2"),
    "tp": ((1, []), (2, [TP]), "an optimizer of their own"),
    "optimizer": ((1, []), (1, [SHARDED]), "use_distributed_optimizer: False -> True"),
    "flat-dp": ((1, [SHARDED]), (2, [SHARDED]), None),
    "flat-cp": ((1, [SHARDED]), (2, [SHARDED, CP]), None),
    "flat-pp": ((1, [SHARDED]), (2, [SHARDED, PP]), "dist_ckpt_optim_fully_reshardable=true"),
    "flat-kernels": ((1, [SHARDED]), (1, [SHARDED, STOCK]), "kernels: ours -> Megatron's"),
    "flat-buckets": ((1, [SHARDED]), (1, [SHARDED, OVERLAP[0], "megatron.ddp_bucket_size=9999"]), "buckets"),
    "flat-to-reshardable": ((1, [SHARDED]), (1, [SHARDED, RESHARDABLE]), None),
    "reshardable-kernels": ((1, [SHARDED, RESHARDABLE, STOCK]), (2, [SHARDED, RESHARDABLE, PP]), None),
    "reshardable-ep": ((2, [SHARDED, RESHARDABLE, EP]), (4, [SHARDED, EP4]), None),
    "matrix-reshardable-tp": ((2, [SHARDED, RESHARDABLE, EP]), (2, [SHARDED, TP]), None),
    "matrix-reshardable-one": ((2, [SHARDED, RESHARDABLE, EP]), (1, [SHARDED]), "an optimizer of their own"),
    "matrix-flat-ep-dp": ((2, [SHARDED, EP]), (4, [SHARDED, EP]), None),
    "matrix-flat-fewer": ((2, [SHARDED]), (1, [SHARDED]), None),
    "matrix-ep-tp": ((2, [EP]), (2, [TP]), None),
    "matrix-sliced-tp": ((1, []), (2, [TP, "megatron.expert_tensor_parallel_size=2"]), None),
    "matrix-kernels-back": ((1, [STOCK]), (1, []), None),
}  # fmt: skip


@pytest.mark.parametrize("change", [pytest.param(c, marks=[matrix] * ("matrix" in c)) for c in CHANGES])
def test_another_layout_resumes_with_the_whole_optimizer_or_is_refused(shared, copy, change):
    (saved_ranks, saved_flags), (ranks, flags), refusal = CHANGES[change]
    unbroken = shared(*saved_flags, ranks=saved_ranks)
    folder = killed_before_the_last_save(copy(unbroken))
    outcome = train(folder, *flags, f"megatron.micro_batch_size={1 if ranks == 4 else 2}", ranks=ranks)
    run, before = load_run(folder), load_run(unbroken)
    if refusal:
        outcome.refused("cannot load the optimizer state", refusal, "megatron.no_load_optim=true")
        return oracles.assert_same_records(folder, unbroken)
    outcome.ok()
    np.testing.assert_array_equal(run.bias[:3], before.bias[:3])
    np.testing.assert_allclose(run.lm_loss, before.lm_loss, rtol=1e-5)
    # Lost or misplaced moments would move the weights by about the learning rate, 1e-3.
    ours, theirs = (oracles.saved_tensors(oracles.checkpoint(f, 4), "decoder.") for f in (folder, unbroken))
    assert ours.keys() >= {key for key in theirs if not key.startswith("optimizer")}
    assert (
        max(float((ours[key] - theirs[key]).abs().mean()) for key in ours if key.startswith("decoder")) < 1e-5
    )


def test_a_new_run_can_continue_another_and_is_checked_the_same_way(shared, tmp_path):
    source = shared(SHARDED)
    start = (f"megatron.load={source}", "megatron.ckpt_step=2", SHARDED)
    run = trained(tmp_path / "same", *start)
    assert run.steps.tolist() == [3, 4] and run.bias.tobytes() == load_run(source).bias[2:].tobytes()
    train(tmp_path / "other", *start, STOCK).refused("cannot load the optimizer state", "no_load_optim")

    way_out = (*start, STOCK, "megatron.no_load_optim=true", "megatron.exit_interval=1")
    assert trained(tmp_path / "other", *way_out).steps.tolist() == [3]
    run = trained(tmp_path / "other", *way_out)  # a resume ignores how the run began
    np.testing.assert_allclose(
        run.bias, oracles.replay_id(np.r_[load_run(source).counts[:2], run.counts])[2:], atol=1e-8
    )


def test_a_checkpoint_without_an_optimizer_is_refused(tmp_path):
    flags = ("megatron.no_save_optim=true", "megatron.exit_interval=1")
    train(tmp_path, *flags).ok()
    train(tmp_path, *flags).refused("saved without one")


def test_a_run_can_be_extended_with_other_logging(shared, copy):
    folder = copy(shared())
    logging = ("run.window=3", "run.signals_every=5", "megatron.log_interval=1", "megatron.eval_interval=5")
    run = trained(folder, "megatron.train_iters=6", "megatron.save_interval=5", *logging)
    assert run.steps.tolist() == [1, 2, 3, 4, 5, 6] and (folder / "finished").read_text() == "6\n"
    longer = load_run(shared("megatron.train_iters=6"))
    assert run.lm_loss.tobytes() == longer.lm_loss.tobytes() and run.bias.tobytes() == longer.bias.tobytes()


def test_a_schedule_that_stretches_with_the_run_is_pointed_out(tmp_path):
    train(tmp_path, "megatron.lr_decay_iters=null", "megatron.train_iters=1").ok()
    output = train(tmp_path, "megatron.lr_decay_iters=null", "megatron.train_iters=2").ok().output
    assert "schedule for the new length" in output


def test_a_finished_run_is_left_as_it_is(shared, copy):
    folder = copy(shared())
    train(folder).ok()  # a copy notes its new place
    before = contents(folder)
    assert "Finished at step 4" in train(folder).ok().output
    assert contents(folder) == before
    oracles.assert_same_records(folder, shared())
    oracles.assert_same_checkpoint(folder, shared(), 4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["balancer=sign", "megatron.hidden_size=64"], ["balancer: id -> sign", "hidden_size: 32 -> 64"]),
        (["balancer.kd=0", "megatron.seed=7", "megatron.lr=2e-3"], ["balancer.kd", "seed", "megatron.lr"]),
        (["architecture=qwen3-next", "megatron.dataloader_type=cyclic"], ["qwen3-next", "dataloader_type"]),
        (
            ["megatron.pretrained_checkpoint=elsewhere"],
            ["started_from: None -> pretrained_checkpoint=elsewhere"],
        ),
        (["megatron.train_iters=3"], ["already at step 4"]),
        (["megatron.ckpt_step=2"], ["needs megatron.load"]),
    ],
    ids=["model", "gains", "data", "start", "shorter", "earlier"],
)
def test_another_run_in_the_same_folder_is_refused(shared, copy, flags, words):
    folder = copy(shared())
    before = contents(folder)
    train(folder, *flags).refused(*words)
    assert contents(folder) == before


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(shared, copy):
    folder = copy(shared())
    shutil.rmtree(folder / "checkpoints")
    train(folder).refused("finished at step 4")
    oracles.assert_same_records(folder, shared())


def test_a_run_without_a_global_batch_size_takes_one_micro_batch(tmp_path):
    run = trained(tmp_path, "megatron.global_batch_size=null", "megatron.train_iters=1")
    assert run.tokens.tolist() == [2 * 32]
