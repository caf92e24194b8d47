"""Three steps of Megatron's loop change every kind of weight as the recipe does in float64."""

import pytest

from tests.cluster.support import ROOT
from tests.optimizer.support import BF16, LATENT, MUON, SHARDED, STEADY, Steps, above, errors_by_kind
from tests.training.nano import train

TOLERANCE = 1e-3
#: Heads of two heights, and two value heads for each key head.
UNEVEN = ("megatron.linear_num_key_heads=2", "megatron.linear_value_head_dim=12")
matrix = pytest.mark.matrix


def steps(folder, *overrides, probe=None, **options):
    return train(folder, MUON, *STEADY, *overrides, probe=probe or Steps(), **options)


def test_the_default_is_the_recipe_for_every_weight_of_qwen_next(tmp_path):
    # A gradient between the recipe's epsilon and the library's.
    outcome = steps(tmp_path, *UNEVEN, probe=Steps(shrink=1e-8))
    errors = errors_by_kind(outcome)
    assert errors.keys() == {
        *("qkv", "delta net input", "mixer output", "stacked gate and up", "stacked down", "gate and up"),
        *("down", "mtp input", "router", "embedding", "head", "gated residual", "shared expert's gate"),
        *("convolution", "vector"),
    }
    assert above(errors, TOLERANCE) == {}
    assert "keeps Megatron's" not in outcome.output
    # The comparison tells the recipe from its neighbours.
    by_projection = errors_by_kind(outcome, muon_split_qkv_per_head=False)
    assert above(by_projection, 0.1).keys() == {"qkv", "delta net input"}
    assert "gate and up" in above(errors_by_kind(outcome, swiglu=False), 0.1)
    assert "down" in above(errors_by_kind(outcome, clip_grad=1e9), TOLERANCE)


def test_latent_attention_dense_layers_and_megatrons_experts_need_nothing_more(tmp_path):
    errors = errors_by_kind(steps(tmp_path, "kernels=megatron", config=LATENT))
    assert errors.keys() >= {
        "latent query",
        "latent key and value",
        "latent down",
        "gate and up",
        "mtp input",
    }
    assert above(errors, TOLERANCE) == {}


@matrix
@pytest.mark.parametrize("family", ["deepseek-v3", "glm-4.5", "qwen3-moe"])
def test_the_other_families_follow_the_recipe_on_our_experts(tmp_path, family):
    errors = errors_by_kind(steps(tmp_path, config=str(ROOT / f"tests/model/{family}.yaml")))
    assert "stacked gate and up" in errors and above(errors, TOLERANCE) == {}


def test_bf16_updates_the_fp32_copies_under_the_distributed_optimizer(tmp_path):
    outcome = steps(tmp_path, BF16, SHARDED, "megatron.muon_fp32_matmul_prec=high")
    assert above(errors_by_kind(outcome), TOLERANCE) == {}


@matrix
def test_bf16_iterates_in_bf16_by_default(tmp_path):
    errors = errors_by_kind(steps(tmp_path, BF16, "megatron.global_batch_size=16"))
    assert errors["router"] < TOLERANCE < errors["qkv"] and above(errors, 0.1) == {}


OTHERS = {
    "muon_momentum": 0.6,
    "muon_nesterov": False,
    "muon_coefficient_type": "simple",
    "muon_num_ns_steps": 4,
    "muon_scale_mode": "unit_rms_norm",
    "muon_extra_scale_factor": 0.7,
    "muon_split_qkv_per_head": False,
    "moe_router_skip_muon": False,
    "clip_grad": 2.0,
}
NO_SPLIT = {"muon_split_qkv_per_head": False, "muon_split_mla_qkv": False}


@pytest.mark.parametrize(
    ("flags", "follows", "options"),
    [
        (OTHERS, {}, {}),
        pytest.param({"muon_split_qkv": False}, NO_SPLIT, {}, marks=matrix),
        pytest.param({"muon_split_mla_qkv": False}, {}, {"config": LATENT}, marks=matrix),
        pytest.param({"muon_split_qkv_per_head": False}, {}, {"config": LATENT}, marks=matrix),
        pytest.param({"attention_output_gate": False, "moe_latent_size": 16}, {}, {}, marks=matrix),
        pytest.param(
            {"swiglu": False, "untie_embeddings_and_output_weights": False, "multi_latent_attention": False}
            | {"position_embedding_type": "learned_absolute", "mtp_num_layers": 0},
            {},
            {"config": LATENT},
            marks=matrix,
        ),
    ],
    ids=["numbers", "no split", "no latent split", "latent parts", "latent experts", "gpt-2"],
)
def test_the_users_flags_come_before_the_recipe(tmp_path, flags, follows, options):
    outcome = steps(tmp_path, *(f"megatron.{name}={value}" for name, value in flags.items()), **options)
    assert above(errors_by_kind(outcome, **flags, **follows), TOLERANCE) == {}


class Batches:
    """The shapes that reach the library's Newton-Schulz in one step."""

    def on_train_start(self, context):
        from emerging_optimizers.orthogonalized_optimizers import muon_utils

        self.result, original = [], muon_utils.newton_schulz
        muon_utils.newton_schulz = lambda x, *rest: self.result.append(x.shape) or original(x, *rest)


def test_a_layers_experts_are_one_batch_for_each_of_their_two_weights(tmp_path):
    sizes = ("megatron.num_experts=24", "megatron.train_iters=1")
    shapes = steps(tmp_path, *sizes, probe=Batches()).ok().results[0]
    assert sorted(shape for shape in shapes if shape[0] >= 24) == [(24, 32, 16)] * 3 + [(48, 16, 32)] * 3
    assert len(shapes) == 3 * 6 + 1  # a layer's mixer, experts and shared expert have two weights each
