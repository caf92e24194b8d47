"""The exported model picks the experts, and gives the logits, of Megatron's live model."""

import pytest
import torch

from megatron_patches.balancers import BALANCERS
from tests.export.conftest import ARCHITECTURES
from tests.export.support import (
    SETTINGS,
    assert_computes,
    exported,
    gates,
    load,
    observed,
    run_model,
    saved_weights,
)
from tests.support.training import CP, EP, PP, TP
from tests.training.nano import train
from tests.training.test_layouts import INTERLEAVED, SHARDED

NEW, OLD = ARCHITECTURES


def cases(names, quick):
    """`quick` has the names that `make test` covers for each architecture."""
    return [
        pytest.param(architecture, name, marks=[] if name in quick[architecture] else pytest.mark.matrix)
        for architecture in ARCHITECTURES
        for name in names
    ]


def megatron(**flags):
    return tuple(f"megatron.{name}={value}" for name, value in flags.items())


@pytest.mark.parametrize(("architecture", "balancer"), cases(BALANCERS, {NEW: BALANCERS, OLD: ["id"]}))
def test_each_balancer(seed, tmp_path, architecture, balancer):
    start = (f"architecture={architecture}", f"megatron.pretrained_checkpoint={seed(architecture).run}")
    expected = observed(tmp_path / "run", *start, f"balancer={balancer}")
    model = load(exported(tmp_path / "run", tmp_path / "out"))
    assert_computes(model, expected)
    for gate in gates(model):  # every rule keeps the seed's bias, and the comparison would notice its loss
        gate.expert_bias.zero_()
    assert not torch.equal(run_model(model)[1], expected[1])


@pytest.mark.parametrize("balancer", ["aux_loss", "none"])
def test_a_model_without_a_bias_gets_none(tmp_path, balancer):
    expected = observed(tmp_path / "run", f"architecture={NEW}", f"balancer={balancer}")
    model = load(exported(tmp_path / "run", tmp_path / "out"))
    assert_computes(model, expected)
    assert all(gate.expert_bias is None for gate in gates(model))


GROUPS = megatron(moe_router_num_groups=3, moe_router_group_topk=2, moe_router_topk=4)
SOFTMAX = megatron(moe_router_score_function="softmax")
OPTIONS = {
    "groups, scaling, tied, a dense layer, stretched rope, padding": (
        "balancer.ki=0.3",
        *GROUPS,
        *megatron(moe_router_topk_scaling_factor=2.5, untie_embeddings_and_output_weights=False),
        *megatron(moe_layer_freq="[0,1]", rotary_seq_len_interpolation_factor=2, padded_vocab_size=1280),
    ),
    "top-1, no linear attention, other rope and epsilon": (
        "balancer.ki=0.3",
        *megatron(moe_router_topk=1, linear_attention_freq=1, rotary_percent=1, rotary_base=100),
        *megatron(layernorm_epsilon=0.01),
    ),
    "softmax before top-K, in groups": ("balancer=aux_loss", *GROUPS, *megatron(moe_router_pre_softmax=True)),
    "softmax after top-K, in groups": ("balancer=aux_loss", *GROUPS),
    "softmax with a bias, in groups": ("balancer.ki=0.3", *GROUPS, *SOFTMAX),
    "softmax before top-K with a bias": (
        "balancer.ki=0.3",
        *GROUPS,
        *SOFTMAX,
        *megatron(moe_router_pre_softmax=True),
    ),
    "sqrtsoftplus": ("balancer.ki=0.3", *megatron(moe_router_score_function="sqrtsoftplus")),
    "quantile with scaling": ("balancer=quantile", *megatron(moe_router_topk_scaling_factor=2.5)),
    "Megatron's kernels, attention first, a short convolution": (
        "kernels=megatron",
        *megatron(linear_attention_freq="[0,1]", linear_conv_kernel_dim=2, mtp_num_layers="null"),
    ),
    "no attention variant, no query groups": megatron(
        experimental_attention_variant="null", linear_attention_freq="null", group_query_attention=False
    ),
}


@pytest.mark.parametrize(
    ("architecture", "options"), cases(OPTIONS, {NEW: list(OPTIONS)[:3], OLD: list(OPTIONS)[:1]})
)
def test_options_that_change_the_function(tmp_path, architecture, options):
    expected = observed(tmp_path / "run", f"architecture={architecture}", *OPTIONS[options])
    model = load(exported(tmp_path / "run", tmp_path / "out"))
    assert_computes(model, expected)
    assert model.lm_head.out_features == 1024  # the tokenizer's size


LAYOUTS = {
    "tp-pp-ep": (4, TP, PP, EP, SHARDED),
    "sliced-stock-experts": (2, TP, "megatron.expert_tensor_parallel_size=2", "kernels=megatron"),
    "sliced-experts": (2, TP, "megatron.expert_tensor_parallel_size=2"),
    "ep-stock-experts": (2, EP, "kernels=megatron"),
    "cp": (2, CP),
    "reshardable": (2, EP, SHARDED, "megatron.dist_ckpt_optim_fully_reshardable=true"),
}
UNCHANGED = ("balancer=frozen", "megatron.lr=0", "megatron.min_lr=0")


def assert_same_weights(folder, other):
    ours, theirs = saved_weights(folder), saved_weights(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@pytest.mark.parametrize(
    ("architecture", "layout"), cases(LAYOUTS, {NEW: ["tp-pp-ep"], OLD: ["sliced-stock-experts"]})
)
def test_any_layout_gives_the_same_weights(seed, tmp_path, architecture, layout):
    ranks, *flags = LAYOUTS[layout]
    start = (f"architecture={architecture}", f"megatron.pretrained_checkpoint={seed(architecture).run}")
    train(tmp_path / "run", *SETTINGS, *start, *UNCHANGED, *flags, ranks=ranks).ok()
    assert_same_weights(exported(tmp_path / "run", tmp_path / "out"), seed(architecture).out)


@pytest.mark.parametrize(
    "model",
    [
        (),
        pytest.param(
            megatron(untie_embeddings_and_output_weights=False, mtp_num_layers="null"),
            marks=pytest.mark.matrix,
        ),
        pytest.param(megatron(linear_attention_freq=1), marks=pytest.mark.matrix),
    ],
    ids=["plain", "tied", "stacked layers"],
)
def test_an_interleaved_pipeline(tmp_path, model):
    model = (*model, "megatron.num_layers=4", "balancer=frozen")
    expected = observed(tmp_path / "one", *model)
    start = f"megatron.pretrained_checkpoint={tmp_path / 'one'}"
    train(tmp_path / "run", *SETTINGS, *model, start, *UNCHANGED, *INTERLEAVED, ranks=2).ok()
    assert_computes(load(exported(tmp_path / "run", tmp_path / "out")), expected)


def test_a_bf16_run_loses_nothing(seed, tmp_path):
    """Megatron's fp32 model with the weights of the bf16 run is the exported model, loaded in fp32."""
    start = "megatron.pretrained_checkpoint="
    train(tmp_path / "bf16", *SETTINGS, f"{start}{seed().run}", "megatron.bf16=true").ok()
    expected = observed(tmp_path / "fp32", f"{start}{tmp_path / 'bf16'}", *UNCHANGED, scramble=False)
    out = exported(tmp_path / "bf16", tmp_path / "out")
    assert load(out).dtype == saved_weights(out)["lm_head.weight"].dtype == torch.bfloat16
    assert_computes(load(out, dtype=torch.float32), expected)
