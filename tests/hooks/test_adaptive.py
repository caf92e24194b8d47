"""`adaptive` through Megatron's real loop: its arithmetic, its causality, and its calibration."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.support import oracles
from tests.support.routing import Tape, assert_adaptive_replays
from tests.support.training import EP, PP, routers
from tests.training.nano import NANO, train, trained
from tests.training.test_documents import MASKING, PER_TOKEN

ADAPTIVE = ("balancer=adaptive", "megatron.lr=1e-2")
SHARDED = ("megatron.use_distributed_optimizer=true", "megatron.overlap_grad_reduce=true")
OVERLAP = (*SHARDED, "megatron.overlap_param_gather=true")
FOUR_BATCHES = "megatron.micro_batch_size=1"
matrix = pytest.mark.matrix


#: The probe is 16 of a step's sequences: they end inside the first rank's second micro-batch.
UNEVEN = ("megatron.global_batch_size=36", "megatron.micro_batch_size=6")
ONE_BATCH = ("megatron.global_batch_size=24", "megatron.micro_batch_size=24")
REPLAYS = {
    "ep": (2, [*UNEVEN, EP]),
    "overlap": (2, [*OVERLAP, "megatron.global_batch_size=8", "megatron.ddp_bucket_size=1"]),
    "one-micro-batch": (1, [*ONE_BATCH, "kernels=megatron"]),
    "bf16-recompute": (1, ["megatron.bf16=true", "megatron.recompute_granularity=full"]),
    "matrix-two-optimizers": (
        4,
        [*OVERLAP, "megatron.global_batch_size=16", "megatron.num_distributed_optimizer_instances=2"],
    ),
    "matrix-capacity": (
        1,
        ["megatron.moe_expert_capacity_factor=1", "megatron.moe_token_dispatcher_type=alltoall"],
    ),
    "matrix-muon": (2, [*OVERLAP, "megatron.optimizer=muon"]),
    "matrix-fused": (2, [*UNEVEN, EP, "kernels=fused"]),
    "gpu": (1, ["megatron.bf16=true"]),
}
MARKS = {"matrix": [matrix], "gpu": [pytest.mark.gpu]}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n.split("-")[0], [])) for n in REPLAYS])
def test_every_bias_follows_a_float64_replay(tmp_path, name):
    ranks, flags = REPLAYS[name]
    tapes = train(tmp_path, *ADAPTIVE, *flags, probe=Tape(), ranks=ranks).ok().results
    rounding = 0.05 if "megatron.bf16=true" in flags else 1e-5
    assert assert_adaptive_replays(load_run(tmp_path), tapes, topk=3, rounding=rounding)[0]


def test_it_looks_only_when_the_bias_has_moved_and_resumes_between_looks(tmp_path):
    flags = (*ADAPTIVE, "megatron.train_iters=12", "megatron.save_interval=12", *OVERLAP)
    tapes = train(tmp_path / "whole", *flags, probe=Tape(), ranks=2).ok().results
    looked = assert_adaptive_replays(load_run(tmp_path / "whole"), tapes, topk=3)
    assert 2 <= sum(looked) <= 10
    for stop in ([f"megatron.exit_interval={looked.index(False) + 1}"], []):
        train(tmp_path / "parts", *flags, *stop, ranks=2).ok()
    oracles.assert_same_records(tmp_path / "parts", tmp_path / "whole")


class Choices:
    """Notes the first router's choices in training and in the look-ahead."""

    def on_train_start(self, context):
        self.result = []
        routers(context)[0].register_forward_hook(lambda _, x, out: self.result.append(out[1].tolist()))


def test_the_second_pass_sends_tokens_where_the_step_sent_them(tmp_path):
    flags = (*ADAPTIVE, "megatron.micro_batch_size=4", "megatron.train_iters=1", "megatron.eval_iters=0")
    ((step, before, after),) = train(tmp_path, *flags, "megatron.lr=1", probe=Choices()).ok().results
    assert step == before == after


def test_a_look_changes_nothing_but_the_bias_even_with_dropout(tmp_path):
    flags = (*OVERLAP, "megatron.hidden_dropout=0.1", "megatron.attention_dropout=0.1")
    ours = trained(tmp_path / "ours", *flags, "balancer={name: adaptive, gain: 0, threshold: 0}", ranks=2)
    theirs = trained(tmp_path / "frozen", *flags, "balancer=frozen", ranks=2)
    assert (ours.look_ahead_seconds > 0).all() and np.isnan(theirs.look_ahead_seconds).all()
    assert ours.lm_loss.tolist() == theirs.lm_loss.tolist() and np.array_equal(ours.counts, theirs.counts)


class LeftOpen:
    """Profiles, and keeps the frames of a look, as a cycle of references does until it is collected."""

    def on_train_start(self, context):
        from megatron.core.utils import configure_nvtx_profiling

        self.ranges, self.frames, self.result = [], [], []
        torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = self.ranges.append, self.ranges.pop
        configure_nvtx_profiling(True)
        routers(context)[0].register_forward_pre_hook(self.hold)

    def hold(self, router, args):
        self.frames += [sys._getframe()] * (not router.training)

    def on_train_step_end(self, context):
        reduces = all(group.is_last_microbatch for group in context.model[0].bucket_groups)
        self.result.append((len(self.ranges), reduces, bool(self.frames)))


def test_a_look_leaves_no_range_of_a_profile_open_and_gradient_reduction_on(tmp_path):
    flags = (*ADAPTIVE, *SHARDED, PP, "megatron.train_iters=1", "megatron.eval_iters=0")
    assert train(tmp_path, *flags, probe=LeftOpen(), ranks=2).ok().results == [[(0, True, True)]] * 2


def test_weights_that_stand_still_show_no_drift_even_with_dropout(tmp_path):
    flags = ("megatron.lr=0", "megatron.min_lr=0", "megatron.hidden_dropout=0.1")
    run = trained(tmp_path, *flags, "balancer={name: adaptive, rate: 0, threshold: 0, calibration: 0}")
    assert (run.look_ahead_seconds > 0).all() and np.abs(run.bias).max() < 1e-7


def test_a_trained_model_starts_with_its_own_routing(shared, tmp_path):
    start = (f"megatron.pretrained_checkpoint={shared()}", "megatron.train_iters=1")
    ours, theirs = trained(tmp_path, *start, "balancer=adaptive"), load_run(shared(*start, "balancer=frozen"))
    assert ours.lm_loss[0] == theirs.lm_loss[0] and np.array_equal(ours.counts, theirs.counts)


class Tampered(Tape):
    """Replaces the tokens of the last rank's first micro-batch of step 2, from its 17th token on."""

    def on_train_start(self, context):
        super().on_train_start(context)
        context.model[0].register_forward_pre_hook(self.tamper)

    def tamper(self, model, args):
        if self.step == 2 and not self.result[2, 0] and torch.distributed.get_rank() == 1:
            return (torch.cat((args[0][:, :16], torch.full_like(args[0][:, 16:], 7)), dim=1), *args[1:])


def test_no_routing_depends_on_its_own_step(tmp_path):
    flags = (*ADAPTIVE, FOUR_BATCHES, "megatron.train_iters=3", "balancer.threshold=0")
    plain, tampered = (
        train(tmp_path / name, *flags, probe=probe, ranks=2).ok().results
        for name, probe in (("plain", Tape()), ("tampered", Tampered()))
    )
    for rank, row in np.ndindex(2, 3):
        for step, is_same in ((2, True), (3, False)):
            pairs = zip(plain[rank][step, row], tampered[rank][step, row], strict=True)
            assert [np.array_equal(ours[1], theirs[1]) for ours, theirs in pairs] == [is_same] * 2
        (ours, *_), (theirs, *_) = plain[rank][2, row][0], tampered[rank][2, row][0]
        assert np.array_equal(ours, theirs) == (rank == 0)
        np.testing.assert_allclose(ours[:15], theirs[:15], atol=1e-5)


class Reader:
    """Notes the sequences that the model reads, by what it is doing, and the generator's state."""

    def __init__(self):
        self.phase, self.result = "calibration", {"calibration": [], "training": [], "validation": []}

    def on_data_init_start(self, context):
        context.model[0].register_forward_pre_hook(self.note)

    def note(self, model, args):
        self.result[self.phase] += map(tuple, args[0].tolist())

    def on_train_step_start(self, context):
        self.phase = "training"
        self.result.setdefault("generator", torch.get_rng_state().tolist())

    def on_eval_start(self, context):
        self.phase = "validation"

    def on_train_end(self, context):
        state = context.train_state
        self.result["consumed"] = state.consumed_train_samples, state.consumed_valid_samples


def test_calibration_reads_samples_of_its_own_and_leaves_no_trace_but_the_bias(tmp_path):
    wide = ("megatron.num_experts=128", "megatron.global_batch_size=64", "megatron.micro_batch_size=64")
    flags = (*wide, "megatron.train_iters=2", "megatron.hidden_dropout=0.1")
    (ours,) = train(tmp_path / "ours", *flags, "balancer=adaptive", probe=Reader()).ok().results
    (theirs,) = train(tmp_path / "id", *flags, probe=Reader()).ok().results
    assert len(ours["calibration"]) == 8 * 64 and theirs["calibration"] == []
    assert not set(ours["calibration"]) & set(ours["training"] + ours["validation"])
    assert ours | {"calibration": []} == theirs
    assert load_run(tmp_path / "ours").maxvio[0].max() < load_run(tmp_path / "id").maxvio[0].min() / 2


@pytest.mark.parametrize(("split", "passes"), [("97,3,0", 2), ("100,0,0", 0)])
def test_a_blend_has_no_spare_samples_so_calibration_takes_validation_samples_or_says_so(
    tmp_path, split, passes
):
    flags = (*ADAPTIVE, "data=[0.5,builtin,0.5,builtin]", f"megatron.split={split}", "megatron.train_iters=2")
    outcome = train(tmp_path, *flags, f"megatron.eval_iters={passes // 2}", probe=Reader()).ok()
    (seen,) = outcome.results
    assert f"Calibrating on {passes} of 8 batches" in outcome.output
    assert len(seen["calibration"]) == 4 * passes and not set(seen["calibration"]) & set(seen["training"])


def test_a_repeated_step_is_the_same_step(shared, tmp_path):
    train(tmp_path, *ADAPTIVE, "megatron.rerun_mode=report_stats").ok()
    oracles.assert_same_records(tmp_path, shared(*ADAPTIVE))


class Interrupted(Tape):
    """Step 2 is skipped, and in step 3 the first router is frozen."""

    def on_train_step_start(self, context):
        super().on_train_step_start(context)
        for optimizer in context.optimizer.chained_optimizers:
            optimizer.config.grad_norm_skip_threshold = 0 if self.step == 2 else np.inf
        routers(context)[0].frozen_expert_bias = self.step == 3


def test_a_skipped_step_a_frozen_router_and_a_gain_of_zero_move_nothing(tmp_path):
    flags = (*ADAPTIVE, FOUR_BATCHES, "balancer.schedule=[{step: 4, scale: 0}]", "megatron.save_interval=1")
    run = trained(tmp_path, *flags, probe=Interrupted())
    moved = (run.bias[1:] != run.bias[:-1]).any(-1).tolist()
    assert moved == [[False, False, False], [False, True, True], [False, False, False]]
    before, after = (
        oracles.saved_tensors(oracles.checkpoint(tmp_path, step), ".adaptive.") for step in (1, 2)
    )
    assert len(before) == 6 and all(torch.equal(before[key], after[key]) for key in before)


def test_an_overflow_in_fp16_leaves_the_calibrated_bias(tmp_path):
    run = trained(tmp_path, *ADAPTIVE, "megatron.fp16=true", f"megatron.initial_loss_scale={2**40}")
    assert run.skipped.all() and np.isfinite(run.bias).all() and run.bias.any()
    assert (run.bias == run.bias[0]).all()


class Padded(Tape):
    """Pads the second half of each sequence, with tokens that depend on `filler`."""

    def __init__(self, filler):
        self.filler = filler

    def on_train_start(self, context):
        context.model[0].register_forward_pre_hook(self.pad, with_kwargs=True)

    def pad(self, model, args, kwargs):
        padding = (torch.arange(32) >= 16).expand_as(args[0])
        kwargs |= {"padding_mask": padding, "loss_mask": (~padding).float()}
        return (args[0].masked_fill(padding, self.filler), *args[1:]), kwargs

    def on_train_end(self, context): ...


def test_padding_moves_no_bias(tmp_path):
    flags = (*ADAPTIVE, "balancer.calibration=0", "megatron.mtp_num_layers=null", "megatron.lr=0")
    one, other = (trained(tmp_path / str(n), *flags, "megatron.min_lr=0", probe=Padded(n)) for n in (3, 500))
    assert (one.assignments == 4 * 16 * 3).all() and one.bias.any()
    np.testing.assert_allclose(one.bias, other.bias, atol=1e-6)


def test_the_job_ends_with_loader_workers_as_on_a_gpu(tmp_path):
    flags = ("balancer=adaptive", "megatron.num_workers=1", "device=cpu", f"run.dir={tmp_path}")
    command = [sys.executable, "-m", "megatron_patches", "train", NANO, *flags]
    assert b"Finished" in subprocess.run(command, capture_output=True, timeout=200, check=True).stdout


class Bypass:
    def on_train_start(self, context):
        context.model[0].forward = context.model[0].module.forward


def test_a_script_that_bypasses_the_models_hooks_is_refused(tmp_path):
    train(tmp_path, *ADAPTIVE, probe=Bypass()).refused("did not see the micro-batches")


class OutOfTime:
    def on_data_init_start(self, context):
        from megatron.training import get_run_config

        get_run_config().train.exit_duration_in_mins = 1e-6


def test_a_time_limit_that_ends_during_calibration_changes_no_step(shared, tmp_path):
    unbroken = load_run(shared(*ADAPTIVE))
    run = trained(tmp_path, *ADAPTIVE, probe=OutOfTime())
    assert run.steps.tolist() == [1] and np.array_equal(run.bias[0], unbroken.bias[0])


def test_a_first_stage_without_routers_takes_part(tmp_path):
    run = trained(tmp_path, *ADAPTIVE, PP, "megatron.moe_layer_freq=[0,1]", ranks=2)
    assert run.router_names == ["layer 2", "MTP 1"] and run.bias[0].any(-1).all()


@pytest.mark.parametrize("masking", [False, True])
def test_it_does_not_depend_on_the_micro_batches(shared, tmp_path, masking):
    flags = (*ADAPTIVE, f"megatron.pretrained_checkpoint={shared()}", "megatron.global_batch_size=24")
    flags = (*flags, "megatron.train_iters=2", *[MASKING, *PER_TOKEN] * masking)
    one, four = (trained(tmp_path / str(n), *flags, f"megatron.micro_batch_size={n}") for n in (24, 6))
    assert np.abs(one.counts - four.counts).sum(-1).max() <= 2  # rounding may flip a tie
    np.testing.assert_allclose(one.bias[0], four.bias[0], atol=1e-5)
