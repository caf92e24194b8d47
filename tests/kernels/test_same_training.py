"""`kernels: auto` against `kernels: megatron`, through the real loop, from one checkpoint."""

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.support.training import CP, EP, PP, TP, routers, start, trained

SHORT = ("megatron.train_iters=2", "megatron.eval_iters=0", "megatron.global_batch_size=4")
TIED = "megatron.untie_embeddings_and_output_weights=false"
OVERLAPS = tuple(
    f"megatron.{flag}=true"
    for flag in ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
)
NO_MTP, SELECTIVE = "megatron.mtp_num_layers=null", "megatron.recompute_granularity=selective"


class Gradients:
    """The first step's gradients, by checkpoint key, with Megatron's separate experts stacked."""

    def on_train_step_end(self, context):
        if context.train_state.iteration > 0:
            return
        groups = {}
        for chunk, model in enumerate(context.model):
            for name, parameter in model.named_parameters():
                layer, separate, rest = name.partition("local_experts.")
                key = f"{layer}fc{rest[-len('1.weight')]}" if separate else name
                groups.setdefault((chunk, key), []).append(parameter.main_grad.flatten().cpu())
        self.result = {key: torch.cat(parts).numpy() for key, parts in groups.items()}


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seed")
    trained(folder, *SHORT)
    return f"megatron.pretrained_checkpoint={folder}"


def both(folder, *overrides, ranks=1, probe=Gradients):
    # With an epsilon of 1e-8, rounding in a gradient of that size moves its weight by the whole rate.
    overrides = (*overrides, "megatron.adam_eps=1e-5")
    started = {
        kernels: start(folder / kernels, *SHORT, *overrides, f"kernels={kernels}", probe=probe(), ranks=ranks)
        for kernels in ("auto", "megatron")
    }
    return [(running.wait().ok(), load_run(folder / kernels)) for kernels, running in started.items()]


def assert_same_gradients(mine, theirs):
    assert mine.keys() == theirs.keys()
    for key in mine:
        assert np.linalg.norm(mine[key] - theirs[key]) <= 2e-4 * np.linalg.norm(theirs[key]) + 1e-7, key


def assert_same(folder, *overrides, **options):
    (ours, our_run), (stock, stock_run) = both(folder, *overrides, **options)
    np.testing.assert_array_equal(our_run.counts[0], stock_run.counts[0])
    np.testing.assert_allclose(our_run.lm_loss, stock_run.lm_loss, rtol=2e-6)
    np.testing.assert_allclose(our_run.grad_norm, stock_run.grad_norm, rtol=1e-4)
    if OVERLAPS[0] in overrides:  # a rank has the sum of only its slice, and the slices differ
        return ours.output
    for mine, theirs in zip(ours.results, stock.results, strict=True):
        assert_same_gradients(mine, theirs)
    return ours.output


LAYOUTS = {"one rank": (), "EP": (EP,), "TP": (TP,), "PP": (PP,), "CP": (CP,)}
QUICK = {("id", "EP"), ("aux_loss", "one rank"), ("quantile", "CP")}


@pytest.mark.parametrize(
    ("balancer", "layout"),
    [
        pytest.param(balancer, layout, marks=() if (balancer, layout) in QUICK else pytest.mark.matrix)
        for balancer in ("id", "sign", "quantile", "aux_loss", "frozen", "none")
        for layout in LAYOUTS
    ],
)
def test_same_routing_loss_and_gradients(tmp_path, seed, balancer, layout):
    assert_same(tmp_path, seed, f"balancer={balancer}", *LAYOUTS[layout], ranks=1 + bool(LAYOUTS[layout]))


def test_masked_tokens_and_overlapped_reduction(tmp_path, seed):
    flags = ("eod_mask_loss", "overlap_grad_reduce")
    every_tenth_word_ends_a_document = ("data=[]", "megatron.mock_data=true", "megatron.vocab_size=10")
    mock = (
        *every_tenth_word_ends_a_document,
        "megatron.tokenizer_type=NullTokenizer",
        "megatron.padded_vocab_size=1024",
    )
    assert_same(tmp_path, seed, *mock, *(f"megatron.{flag}=true" for flag in flags), ranks=2)


def test_overlapped_parameter_gather(tmp_path, seed):
    """Stale weights in a fused kernel would show from the second step on."""
    (_, ours), (_, stock) = both(tmp_path, seed, *OVERLAPS, "megatron.train_iters=3", EP, ranks=2)
    np.testing.assert_allclose(ours.lm_loss, stock.lm_loss, rtol=2e-6)
    np.testing.assert_allclose(ours.grad_norm, stock.grad_norm, rtol=1e-4)


def case(name, *overrides, model=(), ranks=2, quick=False):
    return pytest.param(model, overrides, ranks, id=name, marks=() if quick else pytest.mark.matrix)


@pytest.mark.parametrize(
    ("model", "overrides", "ranks"),
    [
        case("TP", TP, quick=True),
        case("TP, CP", TP, CP, ranks=4),
        case("tied", model=[TIED], ranks=1, quick=True),
        case("tied, overlaps", *OVERLAPS, model=[TIED]),
        case("tied, TP, EP, overlaps", TP, EP, *OVERLAPS, model=[TIED], ranks=4),
        case("tied, PP, overlaps, no MTP", PP, *OVERLAPS, model=[TIED, NO_MTP], ranks=4),
        case("EP, overlaps", EP, *OVERLAPS),
        case("EP, recomputed layer", EP, SELECTIVE, "megatron.recompute_modules=[moe]"),
        case("EP, recomputed shared expert", EP, SELECTIVE, "megatron.recompute_modules=[shared_experts]"),
        case("EP, full recompute", EP, "megatron.recompute_granularity=full"),
        case(
            "EP, no gate, top-1",
            EP,
            model=["megatron.moe_shared_expert_gate=false", "megatron.moe_router_topk=1"],
        ),
    ],
)
def test_our_parts_stay_and_agree(tmp_path, seed, model, overrides, ranks):
    """Three steps, as the overlaps begin in the second."""
    if model:
        trained(tmp_path / "seed", *SHORT, *model)
        seed = f"megatron.pretrained_checkpoint={tmp_path / 'seed'}"
    overrides = (*model, *overrides, "megatron.train_iters=3")
    assert "keeps Megatron's" not in assert_same(tmp_path, seed, *overrides, ranks=ranks)


class Unsaved(Gradients):
    """Its job saves nothing, and uses the fused loss or not."""

    def __init__(self, fused):
        self.fused = fused

    def __setstate__(self, state):
        """This runs in the rank, before the job is made."""
        from megatron_patches.hooks import callback, save_check
        from megatron_patches.train import job

        self.fused, job.refuse_unsupported = state["fused"], lambda *args: None
        callback.balancer_flags.refuse_unsupported = save_check.require_can_save = job.refuse_unsupported

    def on_train_start(self, context):
        from megatron.training import get_run_config

        get_run_config().checkpoint.save = None
        model = context.model[0].module
        assert model.fused_loss == model.post_process
        model.fused_loss &= self.fused


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [((), 2), pytest.param(OVERLAPS, 4, marks=pytest.mark.matrix)],
    ids=["", "overlaps"],
)
def test_tied_embeddings_with_mtp_on_two_stages(tmp_path, overrides, ranks):
    """The last stage's one weight has two heads and a lookup. Megatron can neither save nor load that."""
    overrides = (*SHORT, TIED, PP, *overrides, "megatron.train_iters=3")
    ours, stock = (
        start(tmp_path / str(fused), *overrides, probe=Unsaved(fused), ranks=ranks).wait().ok()
        for fused in (True, False)
    )
    for mine, theirs in zip(ours.results, stock.results, strict=True):
        assert_same_gradients(mine, theirs)
    np.testing.assert_allclose(*(load_run(tmp_path / name).lm_loss for name in ("True", "False")), rtol=2e-6)


class RecordsSharedExperts:
    """Hooks their layers, as `save_activations_interval` does."""

    result = 0

    def on_train_start(self, context):
        def count(*_):
            self.result += 1

        for name, module in context.model[0].named_modules():
            if name.endswith("layers.1.mlp.shared_experts.linear_fc2"):
                module.register_forward_hook(count)


def test_a_shared_expert_that_is_recorded_runs_its_layers(tmp_path):
    steps, micro_batches = 2, 2
    assert start(tmp_path, *SHORT, probe=RecordsSharedExperts()).wait().ok().results == [
        steps * micro_batches
    ]


def test_an_unsupported_option_keeps_megatrons_part_and_says_so(tmp_path, seed):
    output = assert_same(tmp_path, seed, "megatron.moe_expert_capacity_factor=1")
    assert "keeps Megatron's dispatcher, because of moe_expert_capacity_factor" in output
    assert "Megatron's experts" not in output


class GradientsWithPinnedRouting(Gradients):
    """In bf16, rounding flips near ties, and each flip moves a token's whole gradient to another expert.

    So every router scores fixed inputs, while its gradient still reaches the real ones.
    """

    def on_train_start(self, context):
        def pin(router, args):
            fixed = torch.randn(args[0].shape, generator=torch.Generator().manual_seed(router.layer_number))
            return (fixed.to(args[0]) + (args[0] - args[0].detach()), *args[1:])

        for router in routers(context):
            router.register_forward_pre_hook(pin)


def assert_same_in_bf16(folder, *overrides):
    runs = both(folder, *overrides, "megatron.bf16=true", probe=GradientsWithPinnedRouting)
    (ours, our_run), (stock, stock_run) = runs
    np.testing.assert_array_equal(our_run.counts[0], stock_run.counts[0])
    np.testing.assert_array_equal(our_run.counts.sum(-1), 4 * 32 * 3)
    np.testing.assert_allclose(our_run.lm_loss, stock_run.lm_loss, rtol=2e-3)
    mine, theirs = (np.concatenate([run.results[0][key] for key in ours.results[0]]) for run in (ours, stock))
    assert np.linalg.norm(mine - theirs) <= 0.05 * np.linalg.norm(theirs)


def test_bf16_kernels(tmp_path, seed):
    assert_same_in_bf16(tmp_path, seed, "balancer=aux_loss")


@pytest.mark.gpu
@pytest.mark.parametrize("balancer", ["id", "quantile", "aux_loss"])
def test_bf16_kernels_on_a_gpu(tmp_path, seed, balancer):
    assert_same_in_bf16(tmp_path, seed, f"balancer={balancer}")
