"""The families through Megatron's loop: layouts, `inspect`, and the fast path of Megatron's own model."""

import functools
from pathlib import Path

import numpy as np
import pytest
import yaml

from megatron_patches import load_run
from megatron_patches.checkpoint import checksums
from megatron_patches.config import load_config
from megatron_patches.inspection import inspect_run
from tests.checkpoint.test_checkpoints import SAME_MODEL
from tests.cluster.support import ROOT
from tests.recipes.test_checkpoints import SILENT, stock_losses
from tests.support import oracles
from tests.support.ranks import on_ranks
from tests.support.training import CP, EP, PP, TP, train, trained

CONFIGS = {
    name: str(Path(__file__).with_name(f"{name}.yaml")) for name in ("deepseek-v3", "glm-4.5", "qwen3-moe")
}
CONFIGS["megatron"] = str(ROOT / "tests/te/latent_attention.yaml")
SHORT = ("megatron.train_iters=2",)
SELECTIVE = ("megatron.recompute_granularity=selective", "megatron.recompute_modules=[moe,core_attn]")
#: The ranks, the settings, and the architectures that `make test` covers.
LAYOUTS = {
    "tp": (2, [TP], "deepseek-v3"),
    "pp": (2, [PP], ""),
    "pp-ep": (4, [PP, EP], ""),
    "cp": (2, [CP], ""),
    "tp-sliced-experts": (2, [TP, "megatron.expert_tensor_parallel_size=2"], ""),
    "stock-kernels": (1, ["kernels=megatron"], "megatron"),
    "recompute-full": (1, ["megatron.recompute_granularity=full"], ""),
    "recompute-selective": (1, SELECTIVE, ""),
}


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """A seed run, and the run from its weights that each layout must repeat."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        train(folder / "seed", *SHORT, "balancer.ki=0.1", config=CONFIGS[name]).ok()
        start = (*SHORT, f"megatron.pretrained_checkpoint={folder / 'seed'}")
        return folder / "seed", start, trained(folder / "one", *start, config=CONFIGS[name])

    return make


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=[pytest.mark.matrix] * (name not in quick.split()))
        for layout, (_, _, quick) in LAYOUTS.items()
        for name in CONFIGS
        if (name, layout) != ("megatron", "cp")
    ],
)
def test_a_layout_gives_the_result_of_one_rank(one_rank, tmp_path, name, layout):
    (ranks, flags, _), (_, start, one) = LAYOUTS[layout], one_rank(name)
    run = trained(tmp_path, *start, *flags, config=CONFIGS[name], ranks=ranks)
    np.testing.assert_array_equal(run.counts[0], one.counts[0])
    np.testing.assert_allclose(run.lm_loss, one.lm_loss, rtol=1e-5)
    np.testing.assert_allclose(run.grad_norm, one.grad_norm, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["deepseek-v3", *(pytest.param(n, marks=pytest.mark.matrix) for n in list(CONFIGS)[1:])]
)
def test_inspect_reads_each_moe_layer(one_rank, tmp_path, name):
    seed, _, run = one_rank(name)
    (result,) = on_ranks(inspect_run, seed, None, 64, tmp_path / "plot.png").ok().results
    topk = load_config(CONFIGS[name]).megatron["moe_router_topk"]
    assert len(result.topk_entropy) == (~run.is_mtp).sum()
    assert 0.8 * np.log(topk) < min(result.topk_entropy) <= max(result.topk_entropy) <= np.log(topk)


@pytest.mark.matrix
def test_a_stage_without_experts_resumes_exactly(tmp_path):
    flags = (PP, EP, "megatron.train_iters=3", "megatron.save_interval=2")
    options = {"config": CONFIGS["deepseek-v3"], "ranks": 4}
    whole = trained(tmp_path / "whole", *flags, **options)
    train(tmp_path / "run", *flags, "megatron.exit_interval=2", **options).ok()
    np.testing.assert_array_equal(trained(tmp_path / "run", *flags, **options).lm_loss, whole.lm_loss)
    ours, theirs = (
        oracles.saved_tensors(oracles.checkpoint(tmp_path / run, 3), "linear_fc2.weight")
        for run in ("run", "whole")
    )
    assert ours and all(ours[key].equal(theirs[key]) for key in theirs)


def test_stock_megatron_refuses_a_flat_optimizer_state_of_our_experts(tmp_path):
    """The buffers have the lengths that it expects, with the weights in another order."""
    (config := tmp_path / "model.yaml").write_text(SAME_MODEL)
    flags = ("megatron.use_distributed_optimizer=true", "megatron.train_iters=4", "balancer=none")
    train(tmp_path / "run", *flags, "megatron.exit_interval=2", config=config).ok()
    stock = (*SILENT, "--moe-router-load-balancing-type=none", "--use-distributed-optimizer")
    stock += (f"--load={tmp_path / 'run' / 'checkpoints'}", "--override-opt-param-scheduler")
    assert "the order of stacked experts" in on_ranks(stock_losses, *stock).output
    assert len(on_ranks(stock_losses, *stock, "--no-load-optim").ok().results[0]) == 2
    assert trained(tmp_path / "run", *flags, config=config).steps.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "then", [(), pytest.param(("megatron.dist_ckpt_optim_fully_reshardable=true",), id="now-reshardable")]
)
def test_a_stock_run_with_flat_optimizer_state_goes_on_with_stock_experts(tmp_path, then):
    """Its checkpoint is made like that of a release without a fast path for `architecture: megatron`."""
    config, flags = (
        CONFIGS["megatron"],
        ("megatron.use_distributed_optimizer=true", "megatron.save_interval=2"),
    )
    whole = trained(tmp_path / "whole", *flags, "kernels=megatron", config=config)
    train(tmp_path / "run", *flags, "kernels=megatron", "megatron.exit_interval=2", config=config).ok()
    file = oracles.checkpoint(tmp_path / "run", 2) / "run_config.yaml"
    saved = yaml.safe_load(file.read_bytes())
    del saved["model"]["stock_parts"]
    file.write_text(yaml.safe_dump(saved))
    checksums.write(file.parent)
    note = "keeps Megatron's experts, because of the order of the optimizer's saved state"
    assert note in train(tmp_path / "run", *flags, *then, config=config).ok().output
    np.testing.assert_allclose(load_run(tmp_path / "run").lm_loss, whole.lm_loss, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "setting", "words"),
    [
        (
            "deepseek-v3",
            "multi_latent_attention=false",
            "deepseek-v3 needs megatron.multi_latent_attention=True",
        ),
        ("deepseek-v3", "rotary_percent=0.5", "rotary_percent does not apply to deepseek-v3"),
        ("glm-4.5", "multi_latent_attention=true", "add architecture=deepseek-v3"),
        ("qwen3-moe", "linear_attention_freq=2", "linear_attention_freq does not apply to qwen3-moe"),
        ("megatron", "position_embedding_type=yarn", "rotary_scaling_factor"),
        ("megatron", "context_parallel_size=2", "needs Transformer Engine under context parallelism"),
    ],
)
def test_what_an_architecture_cannot_do_is_refused(name, setting, words):
    from megatron_patches.errors import UserError
    from megatron_patches.megatron_args.flags import read_flags
    from megatron_patches.megatron_args.support import refuse_flags

    user = read_flags(load_config(CONFIGS[name], [f"megatron.{setting}"]).megatron)
    with pytest.raises(UserError, match=words):
        refuse_flags(name, user, has_transformer_engine=False)
