"""Each family's presets have the parameters of transformers' class at the public model's config, and fit."""

import pytest
import torch

from megatron_patches.config import load_config
from megatron_patches.config.reader import presets
from megatron_patches.model.huggingface import mappings
from tests.plan.planning import plan

DEEPSEEK = {"model_type": "deepseek_v3"}  # the class's defaults are DeepSeek-V3's, and GLM's are those of Air
GLM = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True, "rope_theta": 1e6}
QWEN = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}
QWEN |= {"rope_theta": 1e6}
#: The GPUs, the billions of parameters that the makers give, and the public config's values.
PUBLIC = {
    "deepseek-v3": (1024, 671, DEEPSEEK),
    "kimi-k2": (
        1024,
        1026,
        DEEPSEEK
        | {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64, "rope_theta": 5e4}
        | {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
        | {"routed_scaling_factor": 2.827},
    ),
    "glm-4.5-air": (128, 106, GLM),
    "glm-4.5": (
        512,
        355,
        GLM
        | {"num_hidden_layers": 92, "hidden_size": 5120, "intermediate_size": 12288, "use_qk_norm": True}
        | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "first_k_dense_replace": 3}
        | {"routed_scaling_factor": 2.5},
    ),
    "qwen3-30b-a3b": (64, 30.5, QWEN),
    "qwen3-235b-a22b": (
        256,
        235,
        QWEN
        | {
            "num_hidden_layers": 94,
            "hidden_size": 4096,
            "num_attention_heads": 64,
            "moe_intermediate_size": 1536,
        },
    ),
    "qwen3-next-80b-a3b": (128, 80, {"model_type": "qwen3_next", "rope_theta": 1e7}),
}
QUICK = ("deepseek-v3",)


def public_config(name):
    from transformers import AutoConfig

    return AutoConfig.for_model(**PUBLIC[name][2])


def test_the_table_has_every_preset_of_a_family():
    assert {name for name, path in presets().items() if path.parent.name == "sizes"} == PUBLIC.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.matrix] * (name not in QUICK)) for name in PUBLIC]
)
def test_the_count_is_that_of_transformers(name):
    from transformers import AutoModelForCausalLM

    gpus, billions, _ = PUBLIC[name]
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(public_config(name)).num_parameters()
    made = plan(name, gpus=gpus)
    assert isinstance(made, dict), made
    print(made["text"])
    assert made["total"] == theirs == pytest.approx(billions * 1e9, rel=0.01)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_flags_are_those_of_an_import(name):
    from megatron_patches.megatron_args.flags import read_flags, with_defaults

    config = load_config(name)
    mapping = mappings()[config.architecture](public_config(name).to_diff_dict())
    ours, theirs = (vars(with_defaults(read_flags(flags))) for flags in (config.megatron, mapping.flags))
    free = {"max_position_embeddings", "init_method_std", "moe_layer_freq", "linear_attention_freq"}
    free |= {"ffn_hidden_size"} if mapping.flags["moe_layer_freq"] == 1 else set()
    assert {name: ours[name] for name in mapping.flags.keys() - free if ours[name] != theirs[name]} == {}
    assert ours["moe_router_score_function"] == mapping.score_function
