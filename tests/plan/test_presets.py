"""Every preset is built at full size, fits 64 H100s, and trains when shrunk."""

import numpy as np
import pytest

from megatron_patches.config import load_config
from megatron_patches.config.reader import presets
from tests.plan.planning import plan
from tests.support.ranks import on_ranks
from tests.support.training import train, trained

# Billions, without MTP. The paper prints Medium and Large; its Small is 0.085B below its own sizes.
SMALL3, SMALL5, SMALL10 = (19.00, 0.952), (19.00, 0.999), (19.00, 1.117)
MEDIUM, LARGE = (24.81, 2.965), (69.94, 3.170)
SIZES = {
    **dict.fromkeys(("small-top3", "ablation-ki", "ablation-kd", "quantile-smoothing", "muon"), SMALL3),
    "small-top5": SMALL5,
    **dict.fromkeys(("small-top10", "high-lr", "aux-coefficient"), SMALL10),
    **dict.fromkeys(("medium", "continued-pretraining"), MEDIUM),
    **dict.fromkeys(("large", "continued-pretraining-large"), LARGE),
}
CONTINUED = {"continued-pretraining": "medium", "continued-pretraining-large": "large"}
SHRUNK = {
    **{"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "kv_channels": 16, "num_experts": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8},
    **{"linear_value_head_dim": 8, "moe_ffn_hidden_size": 16, "moe_shared_expert_intermediate_size": 16},
    **{"padded_vocab_size": 1024, "seq_length": 32, "global_batch_size": 4, "train_iters": 3},
    **{"lr_warmup_iters": 0, "eval_iters": 0, "init_method_std": 0.1},
}
#: Pipeline stages and expert ranks. The others train on one rank.
LAYOUTS = {"small-top3": (1, 2), "medium": (2, 1), "large": (2, 2)}


def shrunk(name):
    stages, expert_ranks = LAYOUTS.get(name, (1, 1))
    flags = SHRUNK | {"pipeline_model_parallel_size": stages, "expert_model_parallel_size": expert_ranks}
    return ["data=builtin", "run.loads_every=1", *(f"megatron.{key}={value}" for key, value in flags.items())]


def check_training(folder, name, *overrides):
    stages, expert_ranks = LAYOUTS.get(name, (1, 1))
    run = trained(folder, *shrunk(name), *overrides, config=name, ranks=stages * expert_ranks)
    flags = load_config(name).megatron
    assert list(run.steps) == [1, 2, 3]
    assert np.isfinite(run.lm_loss).all()
    assert run.is_mtp.sum() == flags.get("mtp_num_layers", 0)
    assert (run.counts.sum(-1) == 4 * 32 * flags["moe_router_topk"]).all()
    return run


def test_the_table_has_every_preset_of_the_paper():
    shipped = {name for name, path in presets().items() if path.parent.name not in ("configs", "sizes")}
    assert shipped - {"qwen-next", "paper-base", "public-base"} == SIZES.keys()


@pytest.mark.parametrize("name", SIZES)
def test_full_size(name):
    made = plan(name, *["megatron.pretrained_checkpoint=null"] * (name in CONTINUED))
    assert isinstance(made, dict), made
    assert (round(made["total"] / 1e9, 2), round(made["active"] / 1e9, 3)) == SIZES[name]
    assert bool(made["mtp"]) == (SIZES[name][0] == 19.00)
    assert made["stages"] == {MEDIUM: [[17], [11]], LARGE: [[8], [8], [8], [4]]}.get(SIZES[name], [[20]])
    assert made["resident"] < 3e9  # the smallest model's weights take 38e9


#: What a preset needs on other numbers of GPUs. Neither flag moves the optimizer's state.
ELSEWHERE = {
    **{(name, 1024): {"micro_batch_size": 1} for name in ("small-top3", "small-top5", "small-top10")},
    ("large", 32): {"recompute_granularity": "full", "recompute_modules": None},
}


def _gibibytes_on_each_count(name):
    from megatron_patches.data.selection import Selection
    from megatron_patches.megatron_args import layout, recipe
    from megatron_patches.plan import make_plan
    from megatron_patches.plan.memory import estimate_memory
    from megatron_patches.plan.planner import CLUSTER

    made, sizes = make_plan(load_config(name), 64, 79.0), []
    for gpus in (32, 64, 128, 256, 512, 1024):
        user = made.config.megatron | ELSEWHERE.get((name, gpus), {})
        assert layout.layout_problem(user, gpus) is None
        flags = recipe.assemble(made.config, user, CLUSTER, Selection())
        sizes.append(estimate_memory(made.param_count, flags, gpus).total / 2**30)
    return sizes


@pytest.mark.parametrize(
    "name",
    [*(pytest.param(f"small-top{k}", marks=pytest.mark.matrix) for k in (3, 5, 10)), "medium", "large"],
)
def test_fits_32_to_1024_gpus(name):
    (sizes,) = on_ranks(_gibibytes_on_each_count, name).ok().results
    print(name, np.round(sizes, 1))
    assert max(sizes) <= 0.9 * 79


@pytest.mark.parametrize("name", sorted(SIZES.keys() - CONTINUED.keys() - set(CONTINUED.values())))
def test_trains_when_shrunk(name, tmp_path):
    run = check_training(tmp_path / "run", name)
    assert run.bias.any() == (name != "aux-coefficient")


@pytest.mark.parametrize(("name", "base"), CONTINUED.items())
def test_continued_pretraining_goes_on_from_a_trained_model(name, base, tmp_path):
    first = check_training(tmp_path / "first", base)
    second = check_training(tmp_path / "second", name, f"megatron.pretrained_checkpoint={tmp_path / 'first'}")
    # A load error is at most 1 here, so gains of 6e-6 move a bias by less than 1e-4 in three steps.
    assert np.abs(first.bias[-1]).max() > 1e-3
    assert 0 < np.abs(second.bias[-1] - first.bias[-1]).max() < 1e-4


@pytest.mark.parametrize("name", CONTINUED)
def test_continued_pretraining_needs_a_checkpoint(name, tmp_path):
    train(tmp_path / "run", config=name).refused("megatron.pretrained_checkpoint=RUN_FOLDER")
    assert not (tmp_path / "run").exists()


def test_a_model_too_large_for_this_machine_is_refused(tmp_path):
    # 100 times the experts: 29 TB, which no machine that runs this test has.
    train(tmp_path / "run", "megatron.num_experts=76800", config="small-top3").refused(
        "does not fit", "idbal plan"
    )
    assert not (tmp_path / "run").exists()
