"""The mapping, against the folders that transformers saves. test_families.py compares what they compute."""

import json

import pytest
import torch
from safetensors.torch import load_file

from megatron_patches.errors import UserError
from megatron_patches.model.huggingface import from_hugging_face, mappings
from tests.model.families import GROUPS, MODELS, config_of, to_ours, to_theirs, transformers_model, yarn


def saved(model, folder):
    model.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_returns_every_tensor(tmp_path, name):
    model = transformers_model(name)
    config, on_disk = saved(model, tmp_path)
    assert any(".experts.11.up_proj.weight" in key for key in on_disk)
    for tensors in (on_disk, model.state_dict(), {key: value.bfloat16() for key, value in on_disk.items()}):
        mapping = from_hugging_face(config, tensors)
        back = to_theirs(mapping, to_ours(mapping, tensors))
        assert back.keys() - tensors.keys() <= {"lm_head.weight"} and "mtp_num_layers" not in mapping.flags
        assert all(torch.equal(back[key].to(value.dtype), value) for key, value in tensors.items())


def read(name, **changes):
    config = config_of(name).to_diff_dict() | changes
    family = next(each for each in mappings().values() if config["model_type"] in each.model_types)
    return family(config)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek", {"hidden_act": "gelu"}, "hidden_act"),
        ("deepseek", {"attention_bias": True}, "attention_bias"),
        ("deepseek", {"index_topk": 2048}, "index_topk.*unknown"),
        ("deepseek", {"quantization_config": {"fmt": "e4m3"}}, "quantization_config"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek", GROUPS | {"num_experts_per_tok": 6}, "topk_group"),
        ("deepseek", {"first_k_dense_replace": 3}, "none of these layers"),
        ("deepseek", yarn(mscale=0.5), "mscale"),
        ("deepseek", yarn(attention_factor=1.5), "attention_factor"),
        ("deepseek", yarn(truncate=False), "truncate"),
        ("deepseek", yarn(rope_type="llama3"), "rope_type"),
        ("deepseek", yarn(rope_theta=10.5), "rope_theta"),
        ("deepseek", {"hidden_size": "48"}, "hidden_size.*no valid int"),
        ("deepseek", {"hidden_size": None}, "no hidden_size"),
        ("deepseek", {"kv_lora_rank": -1}, "kv_lora_rank"),
        ("glm air", yarn(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("glm air", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"num_experts": 5, "num_local_experts": 12}, "num_local_experts"),
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3-next", {"model_type": "qwen4_exp_text"}, "indexer"),
    ],
)
def test_an_option_that_cannot_be_carried_is_refused_by_name(name, changes, words):
    with pytest.raises(UserError, match=words):
        read(name, **changes)


def test_the_older_form_of_rope_gives_the_same_flags():
    rope = dict(config_of("kimi").rope_parameters)
    old = {"rope_theta": int(rope.pop("rope_theta")), "rope_scaling": {"type": rope.pop("rope_type")} | rope}
    assert read("kimi", rope_parameters=None, model_type="kimi_k2", **old).flags == read("kimi").flags


def test_a_weight_without_a_place_and_a_missing_one_are_named():
    model = transformers_model("glm air")
    config, names = model.config.to_diff_dict(), set(model.state_dict())
    with pytest.raises(UserError, match=r"no place for model\.layers\.0\.extra"):
        from_hugging_face(config, names | {"model.layers.0.extra"})
    with pytest.raises(UserError, match=r"has no model\.layers\.1\.self_attn\.k_proj\.bias"):
        from_hugging_face(config, names - {"model.layers.1.self_attn.k_proj.bias"})
    with pytest.raises(UserError, match=r"has no model\.layers\.3\.enorm"):
        from_hugging_face(config, names | {"model.layers.3.eh_proj.weight"})
    with pytest.raises(UserError, match=r"model_type=llama.*deepseek_v3"):
        from_hugging_face(config | {"model_type": "llama"}, names)
