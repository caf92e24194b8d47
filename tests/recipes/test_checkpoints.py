"""A checkpoint's routers go on as they were trained, whichever way it is loaded."""

import json
import shutil
import sys

import numpy as np
import pytest

from megatron_patches import load_run
from tests.checkpoint.test_checkpoints import SAME_MODEL
from tests.hooks.stock_models import DEEPSEEK, MIXTRAL
from tests.hooks.test_drop_in import with_callback, wrap
from tests.support.ranks import on_ranks
from tests.support.training import as_callback, train
from tests.training import nano

SOFTMAX = "megatron.moe_router_score_function=softmax"
RECIPE = """
    --moe-router-pre-softmax --moe-router-topk-scaling-factor 3 --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-2
""".split()  # noqa: SIM905
#: MIXTRAL, with no word on balancing.
SILENT = [*MIXTRAL[: MIXTRAL.index("--moe-router-load-balancing-type")], "--eval-iters=0"]


class Losses:
    def __init__(self):
        self.result = []

    def on_train_step_end(self, context):
        self.result.append(float(context.loss_dict["lm loss"]))


def stock_losses(*flags):
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(Hardware())
    from tests.hooks import pretrain_gpt

    sys.argv[1:], probe = flags, Losses()
    pretrain_gpt.main([as_callback(probe)])
    return probe.result


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A softmax run of stock Megatron with checkpoints at steps 2 and 4, and its losses."""
    folder = tmp_path_factory.mktemp("stock")
    (folder / "model.yaml").write_text(SAME_MODEL)
    saving = (f"--save={folder}", "--save-interval=2")
    return folder, on_ranks(stock_losses, *SILENT, *RECIPE, *saving).ok().results[0]


def go_on(stock, folder, *overrides):
    start = (f"megatron.load={stock}", "megatron.ckpt_step=2", "megatron.train_iters=4")
    return train(folder, *start, *overrides, config=stock / "model.yaml")


def assert_own_losses(folder, losses, moves=True):
    """With a bias that stays zero, the step after the first is the same too: no gradient has changed."""
    run = load_run(folder)
    assert run.steps[0] == 3 and run.lm_loss[0] == np.float32(losses[2])
    assert run.bias[-1].any() if moves else run.lm_loss[1] == np.float32(losses[3])


@pytest.mark.parametrize(
    "balancer",
    ["frozen", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("id", "sign", "smebu", "rms"))],
)
def test_train_starts_at_the_checkpoints_own_loss(tmp_path, stock, balancer):
    output = go_on(stock[0], tmp_path, f"balancer={balancer}").ok().output
    assert "go on as they were trained" in output and "moe_router_topk_scaling_factor=3.0" in output
    assert_own_losses(tmp_path, stock[1], moves=balancer != "frozen")


def test_bf16_logits_are_kept_also_on_a_resume_unless_the_user_says_otherwise(tmp_path):
    (source := tmp_path / "stock").mkdir()
    (source / "model.yaml").write_text(SAME_MODEL)
    saving = ("--bf16", f"--save={source}", "--save-interval=2")
    (losses,) = on_ranks(stock_losses, *SILENT, *RECIPE, *saving).ok().results
    flags = ("megatron.bf16=true", "balancer=frozen", "kernels=megatron")
    other = go_on(source, tmp_path / "fp32", *flags, "megatron.moe_router_dtype=fp32").ok()
    assert "moe_router_dtype bf16 -> fp32" in other.output
    assert "dtype=null" in go_on(source, tmp_path / "run", *flags, "megatron.exit_interval=3").ok().output
    go_on(source, tmp_path / "run", *flags).ok()
    assert_own_losses(tmp_path / "run", losses, moves=False)


def test_the_callback_starts_at_its_own_loss_with_a_script_that_has_its_flags(tmp_path, stock):
    on_ranks(with_callback, tmp_path, *SILENT, *RECIPE, f"--load={stock[0]}", "--ckpt-step=2").ok()
    assert_own_losses(tmp_path, stock[1])


def test_wrap_starts_at_its_own_loss_with_a_script_that_lacks_them_and_resumes(tmp_path, stock):
    saves = shutil.copytree(stock[0], tmp_path / "saves", ignore=shutil.ignore_patterns("*4", "latest*"))
    (saves / "latest_checkpointed_iteration.txt").write_text("2")
    flags = (*SILENT, f"--load={saves}", f"--save={saves}", "--save-interval=1")
    assert "moe_router_pre_softmax=True" in wrap(tmp_path / "run", *flags, "--exit-interval=3").ok().output
    wrap(tmp_path / "run", *flags, "--moe-router-score-function=sigmoid").refused("softmax -> sigmoid")
    wrap(tmp_path / "run", *flags).ok()
    assert_own_losses(tmp_path / "run", stock[1])


def test_a_change_is_said_and_a_rule_that_cannot_keep_the_routing_is_refused(tmp_path, stock):
    changes = ("megatron.moe_router_topk_scaling_factor=null", "megatron.moe_router_load_balancing_type=none")
    output = go_on(stock[0], tmp_path / "changed", *changes).ok().output
    assert "checkpoint's: moe_router_topk_scaling_factor 3.0 -> 1.0" in output
    assert "seq_aux_loss 0.01 -> 0.0" in output
    go_on(stock[0], tmp_path / "quantile", "balancer=quantile").refused("moe_router_num_groups")


def test_both_kernels_go_on_alike_and_a_run_outlives_its_source(tmp_path, shared, copy):
    groups = ("megatron.moe_router_num_groups=2", "megatron.moe_router_group_topk=1")
    whole = shared(SOFTMAX, *groups, "balancer.ki=0.05")
    source = copy(whole, "source")
    start = (f"megatron.load={source}", "megatron.ckpt_step=2", "megatron.no_load_optim=true")
    runs = {"auto": ["balancer=frozen", "megatron.exit_interval=3"], "megatron": ["balancer=none"]}
    for kernels, flags in runs.items():
        nano.train(tmp_path / kernels, *start, f"kernels={kernels}", *flags).ok()
    shutil.rmtree(source)
    nano.train(tmp_path / "auto", *start, "balancer=frozen").ok()
    first, auto, stock = map(load_run, (whole, tmp_path / "auto", tmp_path / "megatron"))
    assert auto.lm_loss[0] == first.lm_loss[2] and first.bias[1].any()
    np.testing.assert_allclose(stock.lm_loss, auto.lm_loss, rtol=1e-6)
    np.testing.assert_array_equal(stock.counts, auto.counts)
    np.testing.assert_array_equal(stock.bias[-1], first.bias[1])
    nano.train(copy(whole), *groups, "balancer.ki=0.05").refused("score_function: softmax -> sigmoid")


@pytest.mark.parametrize("model", [MIXTRAL, pytest.param(DEEPSEEK, marks=pytest.mark.matrix)])
def test_a_scripts_run_from_when_the_balancer_set_sigmoid_scores_resumes_with_them(tmp_path, model):
    saving = (f"--load={tmp_path / 'saves'}", f"--save={tmp_path / 'saves'}", "--save-interval=1")
    as_it_was = ("--moe-router-score-function=sigmoid", "--moe-router-load-balancing-type=none")
    wrap(tmp_path / "run", *model, *saving, *as_it_was, "--exit-interval=1").ok()
    info = json.loads((file := tmp_path / "run" / "run.json").read_text())
    del info["script_router_flags"]
    file.write_text(json.dumps(info))
    for end in ("--exit-interval=2", "--exit-interval=3"):
        output = (
            wrap(tmp_path / "run", *model, "--moe-router-score-function=softmax", *saving, end).ok().output
        )
        assert "it sets moe_router_score_function=sigmoid" in output
    assert load_run(tmp_path / "run").steps.tolist() == [1, 2, 3]
