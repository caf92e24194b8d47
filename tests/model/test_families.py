"""With a transformers model's weights, ours computes the same logits and gradients, and describes it back."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

from megatron_patches.config.schema import build_config
from megatron_patches.model.huggingface import from_hugging_face, to_hugging_face
from tests.model.families import MODELS, VOCABULARY, to_ours, to_theirs, transformers_model
from tests.support.ranks import on_ranks

LENGTH = 75  # beyond YaRN's original context
TEXT = torch.randint(VOCABULARY, (2, LENGTH + 1), generator=torch.Generator().manual_seed(0))
TOKENS, LABELS = TEXT[:, :-1], TEXT[:, 1:]
POSITIONS = torch.arange(LENGTH).expand_as(TOKENS)
#: Of the largest entry of each tensor. A wrong formula gives errors near 1.
TOLERANCE = 2e-4


def _part(tensors, shard):
    index, starts = (
        shard.global_offset[: shard.prepend_axis_num],
        shard.global_offset[shard.prepend_axis_num :],
    )
    spans = (slice(start, start + size) for start, size in zip(starts, shard.local_shape, strict=True))
    return tensors[shard.key][*index, *spans]


def _shards(model):
    from megatron_patches.checkpoint.contents import tensors_in
    from megatron_patches.train.whole_model import sharded_weights

    return tensors_in(sharded_weights(model))


def _load(tree, weights):
    """Our model, filled by the keys under which it would read a checkpoint."""
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron
    from megatron_patches.train.whole_model import build_model

    adapt_megatron(Hardware())
    model = build_model(build_config(tree), Hardware())
    assert {shard.key: shard.global_shape for shard in _shards(model)} == {
        k: v.shape for k, v in weights.items()
    }
    with torch.no_grad():
        for shard in _shards(model):
            shard.data.copy_(_part(weights, shard))
    return model


def _run_ours(tree, weights):
    from megatron.training import global_vars

    model = _load(tree, weights)
    with torch.no_grad():
        logits = model(TOKENS, POSITIONS, None)
    model(TOKENS, POSITIONS, None, labels=LABELS, loss_mask=torch.ones(LABELS.shape)).mean().backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    gradients = {key: torch.zeros(weight.shape) for key, weight in weights.items()}
    for shard in _shards(model):
        _part(gradients, shard).copy_(shard.data.detach())
    global_vars.get_run_config().to_yaml(file := tree["run"]["dir"] + ".yaml")
    options = yaml.safe_load(Path(file).read_bytes())["model"]
    return (
        logits,
        gradients,
        options,
        {kind.__name__ for module in model.modules() for kind in type(module).__mro__},
    )


def _error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def _tree(folder, mapping):
    flags = mapping.flags | {"seq_length": LENGTH, "micro_batch_size": 2, "train_iters": 1, "lr": 0}
    return {
        "architecture": mapping.architecture,
        "balancer": "id" if mapping.biased else {"name": "aux_loss", "alpha": 0},
        "run": {"dir": str(folder / "run")},
        "megatron": flags | {"moe_router_score_function": mapping.score_function},
    }


def compare(folder, name, **settings):
    model = transformers_model(name)
    theirs = model.state_dict()
    mapping = from_hugging_face(model.config.to_diff_dict(), theirs)
    tree = _tree(folder, mapping) | settings
    weights = {key: weight.float() for key, weight in to_ours(mapping, theirs).items()}
    if tree["architecture"] == "megatron":  # without Transformer Engine it has another name for one norm
        weights = {
            key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"): w for key, w in weights.items()
        }
    logits, gradients, options, classes = on_ranks(_run_ours, tree, weights).ok().results[0]

    shapes = {key: tuple(weight.shape) for key, weight in weights.items()}
    arguments = {"architecture": tree["architecture"], "biased": mapping.biased, "vocabulary": VOCABULARY}
    back = to_hugging_face(options, shapes, source=mapping.config, **arguments)
    assert back.is_stock and back.architecture == mapping.architecture and back.flags == mapping.flags
    twin = type(model)(type(model.config)(**back.config, experts_implementation="eager")).eval()
    twin.load_state_dict(theirs)

    expected = model(TOKENS).logits
    F.cross_entropy(expected.transpose(1, 2), LABELS).backward()
    errors = {"logits": _error(logits, expected), "export": _error(twin(TOKENS).logits, expected)}
    back.fused_experts = True
    gradients = to_theirs(back, gradients)
    for key, weight in model.named_parameters():
        if weight.numel():
            errors[key] = _error(gradients[key] - int(key.endswith("linear_attn.norm.weight")), weight.grad)
    print("largest errors:", errors["logits"], max(errors.values()))
    assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}
    return classes


QUICK = ("deepseek", "deepseek, no query", "glm air", "qwen3, YaRN")
RARE = [name for name in MODELS if name != QUICK[0] and not name.startswith(QUICK[1:])]
FAST = {"IndexRouter", "IndexMoELayer", "StackedExperts"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.matrix] * (name in RARE)) for name in MODELS],
)
def test_a_family_on_the_fast_path(tmp_path, name):
    assert compare(tmp_path, name) >= FAST


@pytest.mark.matrix
@pytest.mark.parametrize("name", MODELS)
def test_a_family_on_megatrons_kernels(tmp_path, name):
    assert not compare(tmp_path, name, kernels="megatron") & FAST


def _mtp_output(tree, weights):
    model, seen = _load(tree, weights), []
    model.mtp.register_forward_hook(lambda module, args, states: seen.append(states.detach()))
    model(TOKENS, POSITIONS, None, labels=LABELS, loss_mask=torch.ones(LABELS.shape))
    return seen[0][LENGTH:].transpose(0, 1)


@pytest.mark.parametrize(
    "name", ["kimi", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("glm air", "qwen3-next"))]
)
def test_mtp_is_what_transformers_drafts_with(tmp_path, name):
    """transformers finds the module's tensors in a folder by its own names, and fails if one is missing."""
    from safetensors.torch import load_file, save_file
    from transformers.modeling_layers import MtpModel

    transformers_model(name).save_pretrained(tmp_path)
    config, theirs = (
        json.loads((tmp_path / "config.json").read_text()),
        load_file(tmp_path / "model.safetensors"),
    )
    mapping = from_hugging_face(config, theirs)
    for piece in mapping.mtp(0):
        for key, shape in piece.theirs.items() if not piece.optional else ():
            theirs[key] = torch.randn(shape) * shape[-1] ** -0.5 + ("norm" in key)
    save_file(theirs, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | mapping.describe_mtp(1)))
    mapping = from_hugging_face(config, theirs)
    ours = on_ranks(_mtp_output, _tree(tmp_path, mapping), to_ours(mapping, theirs)).ok().results[0]

    model = type(transformers_model(name)).from_pretrained(tmp_path, experts_implementation="eager")
    if (
        config["model_type"] != "qwen3_next"
    ):  # these classes know the module's number at the public sizes only
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]
    with torch.no_grad():
        states = model.model(TOKENS).last_hidden_state[:, :-1]
        expected = MtpModel.from_pretrained(model).forward_layer(
            0, states, POSITIONS[:, :-1], None, TOKENS[:, 1:]
        )
    assert _error(ours[:, :-1], expected) < TOLERANCE


def test_megatrons_own_layers_get_the_fast_path_and_find_their_family(tmp_path):
    assert compare(tmp_path, "glm air", architecture="megatron") >= {
        *FAST,
        "FusedLossModel",
        "DotProductAttention",
    }
