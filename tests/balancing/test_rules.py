"""Real runs against independent computations from the routers' own inputs."""

import collections
import contextlib
import functools
import re
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import EP, MICRO, routers, train

TOP_K, STEPS, BINS = 3, 4, 20_000


class Watch:
    """Notes each router's logits in float64, and who calls an all-reduce, step by step."""

    def on_train_start(self, context):
        self.result = {"logits": collections.defaultdict(list), "reductions": collections.defaultdict(list)}
        for row, router in enumerate(routers(context)):
            router.register_forward_pre_hook(functools.partial(self.note, row))
        all_reduce = dist.all_reduce

        def noted(*args, **kwargs):
            if self.step:
                caller = traceback.extract_stack(limit=2)[0]
                self.result["reductions"][self.step].append((caller.filename, caller.name))
            return all_reduce(*args, **kwargs)

        dist.all_reduce = noted

    def note(self, row, router, inputs):
        if self.step and router.training:
            logits = inputs[0].detach().flatten(0, -2).double() @ router.weight.detach().double().T
            self.result["logits"][self.step, row].append(logits.cpu().numpy())

    def on_train_step_start(self, context):
        self.step = context.train_state.iteration + 1

    def on_train_step_end(self, context):
        self.step = None


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    @functools.cache
    def run(balancer):
        folder = tmp_path_factory.mktemp(balancer)
        flags = [f"balancer={balancer}", "megatron.eval_iters=0"] + [f"balancer.bins={BINS}"] * (
            balancer == "quantile"
        )
        ranks = train(folder, *flags, probe=Watch(), ranks=2).ok().results
        run = load_run(folder)
        logits_SRTE = [
            [
                np.concatenate([part for rank in ranks for part in rank["logits"][step, row]])
                for row in range(5)
            ]
            for step in run.steps
        ]
        bias_before_SRE = np.concatenate([np.zeros_like(run.bias[:1]), run.bias[:-1]]).astype(float)
        return run, 1 / (1 + np.exp(-np.array(logits_SRTE))), bias_before_SRE, ranks

    return run


@pytest.mark.parametrize("balancer", oracles.BALANCERS)
def test_counts_are_the_top_k_of_score_plus_bias(watched, balancer):
    run, scores_SRTE, bias_SRE, _ = watched(balancer)
    assert run.steps.tolist() == [1, 2, 3, 4] and run.is_mtp.tolist() == [False] * 4 + [True]
    for at in np.ndindex(run.maxvio.shape):
        counts = oracles.top_counts(scores_SRTE[at] + bias_SRE[at], TOP_K)
        assert run.counts[at].tolist() == counts.tolist()
        assert run.maxvio[at] == pytest.approx(counts.max() / counts.mean() - 1)
        assert run.minvio[at] == pytest.approx(1 - counts.min() / counts.mean())


def test_id_follows_a_float64_replay_of_its_counts(watched):
    run = watched("id")[0]
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)
    assert np.abs(run.bias - oracles.replay_id(run.counts, kd=0)).max() > 1e-4  # the D term took part


def test_sign_follows_a_float64_replay_of_its_counts(watched):
    run = watched("sign")[0]
    np.testing.assert_allclose(run.bias, oracles.replay_sign(run.counts), atol=1e-8)


def test_quantile_is_the_exact_quantile_to_within_a_bin(watched):
    run, scores_SRTE, bias_SRE, _ = watched("quantile")
    for at in np.ndindex(run.maxvio.shape):
        exact, width = oracles.exact_quantile(scores_SRTE[at], bias_SRE[at], TOP_K), np.ptp(bias_SRE[at]) + 2
        # Each error is at most a bin either way, and centring adds the same amount to all.
        assert np.ptp(run.bias[at] - exact) <= 2 * width / BINS + 1e-6 < np.ptp(exact) / 20
        assert abs(run.bias[at].mean()) < 1e-6


@pytest.mark.parametrize("balancer", ["aux_loss", "frozen", "none"])
def test_the_baselines_move_no_bias(watched, balancer):
    assert not watched(balancer)[0].bias.any()


def test_the_gain_schedule_changes_the_gains_at_its_step(tmp_path):
    train(tmp_path, "balancer=sign", "balancer.schedule=[{step: 3, scale: 0.1}]").ok()
    run = load_run(tmp_path)
    early = oracles.replay_sign(run.counts[:2])
    late = oracles.replay_sign(run.counts[2:], early[-1], rate=1e-4)
    np.testing.assert_allclose(run.bias, np.concatenate([early, late]), atol=1e-8)


@pytest.mark.parametrize("balancer", oracles.BALANCERS)
def test_balancing_costs_one_all_reduce_a_step(watched, balancer):
    for rank in watched(balancer)[3]:
        for step in range(1, STEPS + 1):
            calls = rank["reductions"][step]
            assert [name for file, name in calls if "megatron_patches" in file] == ["_all_reduce"]
            assert not [name for _, name in calls if re.search("expert_bias|qb_|quantile", name)]


def test_adaptive_adds_seven_all_reduces_in_a_step_that_looks(watched):
    run, *_, ranks = watched("adaptive")
    for rank in ranks:
        for step, seconds in zip(run.steps, run.look_ahead_seconds, strict=True):
            calls = [name for file, name in rank["reductions"][step] if "megatron_patches" in file]
            assert calls == ["_all_reduce"] + ["_total"] * 7 * int(seconds > 0)


def test_maxvio_agrees_with_megatrons_routing_balance_metric(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = (
        "megatron.tensor_metrics=layer-router-routing-balance:1",
        f"megatron.tensorboard_dir={tmp_path}/tb",
    )
    train(tmp_path / "run", *flags, "balancer.ki=0.05", "megatron.log_interval=1", ranks=2).ok()
    board, run = events.EventAccumulator(str(tmp_path / "tb")).Reload(), load_run(tmp_path / "run")
    tags = sorted(tag for tag in board.Tags()["scalars"] if "global-actual-max-over-mean" in tag)
    tags = [tag for tag in tags if "layers" in tag]
    theirs_SR = np.array([[event.value for event in board.Scalars(tag)] for tag in tags]).T
    np.testing.assert_allclose(run.maxvio + 1, theirs_SR, rtol=1e-5, err_msg=str(board.Tags()["scalars"]))


class Syncs(TorchDispatchMode):
    """Notes the operations that would make a GPU's host wait, when our balancing code calls them."""

    WAITING = re.compile("_local_scalar_dense|nonzero|masked_select|bincount|unique|equal|repeat_interleave")

    def __init__(self):
        super().__init__()
        self.result = {"ours": 0, "waiting": []}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        frame = sys._getframe()
        while frame and frame.f_code.co_filename.startswith((*torch.__path__, __file__)):
            frame = frame.f_back
        if frame and re.search(
            "megatron_patches/(hooks|balancers|balancing|integrations|loggers)/", frame.f_code.co_filename
        ):
            self.result["ours"] += 1
            if self.WAITING.search(str(operation)):
                self.result["waiting"].append(f"{operation} in {frame.f_code.co_name}")
        return operation(*args, **kwargs or {})


class UnderSyncWatch:
    def on_train_step_start(self, context):
        if context.train_state.iteration == 1:  # a step that also computes the costly signals
            self.stack = contextlib.ExitStack()
            self.result = self.stack.enter_context(Syncs()).result

    def on_train_step_end(self, context):
        if context.train_state.iteration == 1:
            self.stack.close()


@pytest.mark.parametrize(
    "flags",
    [["balancer=quantile"], ["megatron.moe_expert_capacity_factor=1"]],
    ids=str,
)
def test_the_hooks_never_wait_for_the_device(tmp_path, flags):
    (seen,) = train(tmp_path, *flags, "megatron.train_iters=2", probe=UnderSyncWatch()).ok().results
    assert seen["ours"] > 100 and seen["waiting"] == []


class UntilStepThree(UnderSyncWatch):
    """Also sees the start of a step, which the balancer gets before this callback."""

    def on_train_step_end(self, context):
        if context.train_state.iteration == 2:
            self.stack.close()


def test_adaptive_waits_for_the_device_once_a_step(tmp_path):
    flags = ("balancer=adaptive", "balancer.threshold=0", "megatron.train_iters=3", "megatron.eval_iters=0")
    (seen,) = train(tmp_path, *flags, probe=UntilStepThree()).ok().results
    assert seen["waiting"] == ["aten._local_scalar_dense.default in begin_step"]


def test_torchrun_trains_on_two_ranks(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", "-m", "megatron_patches", "train", MICRO, "balancer=id", EP]
    done = subprocess.run(
        [*command, "device=cpu", f"run.dir={tmp_path}"], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert "2 x CPU, gloo" in done.stdout and "Finished at step 4" in done.stdout
    assert len(done.stdout.splitlines()) < 10
    run = load_run(tmp_path)
    assert (run.counts.sum(-1) == 256 * TOP_K).all()
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)
