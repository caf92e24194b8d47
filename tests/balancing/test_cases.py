"""Cases that have broken MoE balancers, each forced through Megatron's real loop.

F is four experts, top-1, and the counts [5, 1, 1, 1].
"""

import functools

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import CP, PP, TP, routers, train

F, G = [0, 0, 0, 0, 0, 1, 2, 3], [0, 0, 0, 0, 0, 0, 1, 2]
PAD, LOGIT = -1, 4.0
MODEL = (
    *("megatron.num_experts=4", "megatron.moe_router_topk=1", "megatron.num_layers=2"),
    *("megatron.linear_attention_freq=2", "megatron.micro_batch_size=1", "megatron.eval_iters=0"),
)
ONE_BATCH = ("megatron.seq_length=8", "megatron.global_batch_size=1")
FOUR_BATCHES = ("megatron.seq_length=2", "megatron.global_batch_size=4")
#: How far a token's chosen score is above its others.
GAP = 1 / (1 + np.exp(-LOGIT)) - 0.5
AFTER_F = {
    "id": [-0.009, 0.003, 0.003, 0.003],
    "sign": [-0.001, 0.001, 0.001, 0.001],
    "quantile": 0.5 * GAP * np.array([-0.75, 0.25, 0.25, 0.25]),
} | dict.fromkeys(("aux_loss", "frozen", "none"), (0, 0, 0, 0))


class Force:
    """Sends each token of each step to a given expert; in the MTP module, to that expert's mirror image."""

    def __init__(self, *steps):
        self.steps = steps

    def on_train_start(self, context):
        from megatron.core import parallel_state

        self.routers, self.model = routers(context), context.model[0]
        self.group = parallel_state.get_tensor_and_context_parallel_group()
        self.model.register_forward_pre_hook(self.next_micro_batch, with_kwargs=True)
        for router in self.routers:
            router.register_forward_pre_hook(self.steer)

    def on_train_step_start(self, context):
        self.step, self.position = context.train_state.iteration + 1, 0
        for router in self.routers:
            router.weight.data.copy_(LOGIT * torch.eye(*router.weight.shape))

    def next_micro_batch(self, model, args, kwargs):
        from megatron.training import get_args

        tokens = torch.tensor(self.steps[self.step - 1]).view(-1, get_args().seq_length)
        self.experts = tokens[self.position % len(tokens)].chunk(self.group.size())[self.group.rank()]
        self.position += 1
        if (self.experts == PAD).any():
            return args, kwargs | {"padding_mask": (self.experts == PAD)[None]}

    def steer(self, router, args):
        experts = 3 - self.experts % 4 if router.is_mtp_layer else self.experts % 4
        chosen = torch.nn.functional.one_hot(experts, args[0].shape[-1]).view_as(args[0])
        return (0 * args[0] + chosen, *args[1:])


def forced(folder, balancer, probe, *flags, ranks=1):
    # Smoothing keeps the forced choices winning, and Megatron's top-1 softmax must come first.
    own = {"quantile": ["balancer.rho=0.5"], "aux_loss": ["megatron.moe_router_pre_softmax=true"]}
    steps = f"megatron.train_iters={len(probe.steps)}"
    train(
        folder,
        *MODEL,
        f"balancer={balancer}",
        *own.get(balancer, []),
        steps,
        *flags,
        probe=probe,
        ranks=ranks,
    ).ok()
    return load_run(folder)


def assert_f(run, balancer, rows=slice(None)):
    """The first step was F, and was one update."""
    for row in np.arange(len(run.is_mtp))[rows]:
        order = slice(None, None, -1 if run.is_mtp[row] else 1)
        assert run.counts[0, row, order].tolist() == [5, 1, 1, 1] and run.assignments[0, row] == 8
        assert (run.maxvio[0, row], run.minvio[0, row]) == (1.5, 0.5)
        tolerance = 1e-3 if balancer == "quantile" else 1e-9
        np.testing.assert_allclose(run.bias[0, row, order], AFTER_F[balancer], atol=tolerance)


def each(*quick, of=oracles.BALANCERS):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.matrix) for name in of]


BIASED = ("id", "sign", "quantile", "frozen")
#: Megatron's quantile router refuses a capacity.
BUT_QUANTILE = [name for name in oracles.BALANCERS if name != "quantile"]


class Eventful(Force):
    """F; F skipped; G; F with frozen routers, in three ways; F with a bias that swamps the scores."""

    SKIPPED, FROZEN, SWAMPED = 2, 4, 5

    def __init__(self):
        super().__init__(F, F, G, F, F)

    def on_train_step_start(self, context):
        super().on_train_step_start(context)
        for optimizer in context.optimizer.chained_optimizers:
            optimizer.config.grad_norm_skip_threshold = 0 if self.step == self.SKIPPED else np.inf
        first, second, third = self.routers
        first.frozen_expert_bias = self.step == self.FROZEN
        second.weight.requires_grad_(self.step != self.FROZEN)
        third.train(self.step != self.FROZEN)
        for router in self.routers:
            if self.step == self.SWAMPED and router.expert_bias is not None:
                router.expert_bias[1] = 5

    def on_train_step_end(self, context):
        """Passes with gradients on, between the steps."""
        tokens = torch.zeros(1, 2, dtype=torch.int64)
        for training in (False, True):
            self.model.train(training)(tokens, tokens, None, labels=tokens, loss_mask=tokens + 1.0)


@pytest.fixture(scope="module", params=oracles.BALANCERS)
def eventful(request, tmp_path_factory):
    validate = ("megatron.eval_iters=1", "megatron.eval_interval=1")
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, forced(folder, request.param, Eventful(), *FOUR_BATCHES, *validate)


def test_f_in_four_micro_batches_and_in_the_mtp_module(eventful):
    balancer, run = eventful
    assert run.is_mtp.tolist() == [False, False, True]
    assert_f(run, balancer)


def test_a_skipped_step_is_logged_and_changes_nothing(eventful):
    _, run = eventful
    assert run.skipped.tolist() == [False, True, False, False, False]
    assert run.counts[1, 0].tolist() == [5, 1, 1, 1] and (run.bias[1] == run.bias[0]).all()


def test_validation_and_other_passes_between_steps_are_not_counted(eventful):
    balancer, run = eventful
    assert run.validation["step"].tolist() == [1, 2, 3, 4, 5] and (run.assignments == 8).all()
    assert run.counts[2, 0].tolist() == [6, 1, 1, 0]
    if balancer == "id":
        np.testing.assert_allclose(run.bias[2, 0], [-0.024, 0.006, 0.006, 0.012], atol=1e-8)
    if balancer == "quantile":
        target = oracles.exact_quantile(0.5 + GAP * np.eye(4)[G], run.bias[1, 0], topk=1)
        np.testing.assert_allclose(run.bias[2, 0], (run.bias[1, 0] + target) / 2, atol=1.5e-3)


def test_a_frozen_router_keeps_its_bias_and_is_still_logged(eventful):
    _, run = eventful
    assert run.bias[3].tobytes() == run.bias[2].tobytes() and (run.maxvio[3] == 1.5).all()


def test_maxvio_measures_the_dispatch(eventful):
    balancer, run = eventful
    assert (run.maxvio[4] == (3 if balancer in BIASED else 1.5)).all()


SETUPS = {
    "recompute": (1, [*FOUR_BATCHES, "megatron.recompute_granularity=full"], ["id", "quantile", "aux_loss"]),
    "repeated": (1, [*FOUR_BATCHES, "megatron.rerun_mode=report_stats"], ["id", "sign", "quantile"]),
    "stock-kernels": (1, [*FOUR_BATCHES, "kernels=megatron"], ["id", "sign"]),
    "tp": (2, [*ONE_BATCH, TP], ["id"]),
    "cp": (2, [*ONE_BATCH, CP], ["id", "quantile"]),
}


@pytest.mark.parametrize(
    ("setup", "balancer"),
    [
        pytest.param(setup, *case.values, marks=case.marks)
        for setup, (_, _, quick) in SETUPS.items()
        for case in each(*quick)
    ],
)
def test_f_is_counted_once(tmp_path, setup, balancer):
    ranks, flags, _ = SETUPS[setup]
    run = forced(tmp_path, balancer, Force(F), *flags, ranks=ranks)
    assert_f(run, balancer)
    if ranks == 2:  # the busiest experts of [4, 0, 0, 0] and [1, 1, 1, 1]
        assert run.maxvio_rank[0, 0] == (4 + 1) / 2 - 1


@pytest.mark.parametrize("balancer", each("id", of=BUT_QUANTILE))
@pytest.mark.parametrize("padded", [False, True])
def test_the_balancer_sees_the_load_before_capacity_drops(tmp_path, balancer, padded):
    capacity = (
        "megatron.moe_expert_capacity_factor=1",
        f"megatron.moe_pad_expert_input_to_capacity={padded}",
    )
    run = forced(
        tmp_path, balancer, Force(F), *ONE_BATCH, *capacity, "megatron.moe_token_dispatcher_type=alltoall"
    )
    assert_f(run, balancer)
    assert (run.dropped_share[0] == 3 / 8).all()


@pytest.mark.parametrize("balancer", each("id"))
@pytest.mark.parametrize("kernels", ["auto", "megatron"])
def test_padding_is_not_counted_and_an_empty_step_changes_nothing(tmp_path, balancer, kernels):
    probe = Force(F + 4 * [PAD], 12 * [PAD], G + 4 * [PAD])
    flags = ("megatron.seq_length=12", "megatron.global_batch_size=1", "megatron.mtp_num_layers=null")
    run = forced(tmp_path, balancer, probe, *flags, f"kernels={kernels}")
    assert_f(run, balancer)
    assert not run.counts[1].any() and (run.bias[1] == run.bias[0]).all() and not run.maxvio[1].any()
    if balancer == "id":  # the last error has survived too
        np.testing.assert_allclose(run.bias[2, 0], [-0.024, 0.006, 0.006, 0.012], atol=1e-8)


@pytest.mark.parametrize("balancer", each("id", "quantile"))
def test_a_first_stage_without_moe_layers(tmp_path, balancer):
    run = forced(tmp_path, balancer, Force(F), *ONE_BATCH, PP, "megatron.moe_layer_freq=[0,1]", ranks=2)
    assert run.router_names == ["layer 2", "MTP 1"]
    assert_f(run, balancer)


class Preset(Force):
    """Starts from a given bias, and calls each router `repeats` more times in each micro-batch."""

    def __init__(self, bias, *steps, repeats=0):
        super().__init__(*steps)
        self.bias, self.repeats = bias, repeats

    def on_train_start(self, context):
        super().on_train_start(context)
        for router in self.routers:
            router.expert_bias.copy_(torch.tensor(self.bias))

    def next_micro_batch(self, *args):
        super().next_micro_batch(*args)
        for router in self.routers * self.repeats:
            router(router.weight.new_zeros(len(self.experts), 1, router.weight.shape[1]))


@pytest.mark.parametrize("balancer", each("id", "frozen", of=("id", "sign", "frozen")))
def test_bf16_rounds_neither_counts_nor_biases(tmp_path, balancer):
    probe = Preset([7, 7.001, 7.002, 7], 100 * [0], repeats=299)
    flags = ("megatron.seq_length=100", "megatron.global_batch_size=1", "megatron.bf16=true")
    run = forced(tmp_path, balancer, probe, *flags)
    assert run.counts[0, 0].tolist() == [30_000, 0, 0, 0]
    saved = oracles.saved_tensors(oracles.checkpoint(tmp_path, 1), "expert_bias")
    assert len(saved) == 3
    for bias in (*run.bias[0], *saved.values()):
        assert float(bias[2] - bias[1]) == pytest.approx(0.001, abs=2e-6)
    if balancer == "frozen":
        assert (run.bias == np.float32(probe.bias)).all()


def test_a_real_overflow_in_fp16_updates_nothing(tmp_path):
    overflow = ("megatron.fp16=true", f"megatron.initial_loss_scale={2**40}")
    run = forced(tmp_path, "id", Force(F, F), *ONE_BATCH, *overflow)
    assert run.skipped.all() and (run.maxvio == 1.5).all() and not run.bias.any()


def test_f_then_a_resume_keeps_the_last_error(tmp_path):
    resume = functools.partial(forced, tmp_path, "id", Force(F, G), *ONE_BATCH, "megatron.exit_interval=1")
    assert resume().steps.tolist() == [1]
    np.testing.assert_allclose(resume().bias[1, 0], [-0.024, 0.006, 0.006, 0.012], atol=1e-8)


class Flat(Preset):
    def steer(self, router, args):
        return (0 * args[0], *args[1:])  # every score is 0.5


@pytest.mark.parametrize("balancer", each("id", of=("id", "sign", "frozen")))
def test_group_limited_routing_with_negative_biased_scores(tmp_path, balancer):
    groups = (
        "megatron.moe_router_topk=2",
        "megatron.moe_router_num_groups=2",
        "megatron.moe_router_group_topk=1",
    )
    run = forced(tmp_path, balancer, Flat([-0.6, -0.7, -1.0, -1.1], F), *ONE_BATCH, *groups)
    assert (run.counts[0] == [8, 8, 0, 0]).all()
