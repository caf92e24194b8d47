"""`megatron:` keys, checked against what Megatron's own parser makes of the same command line."""

import argparse
import json
from enum import Enum

import pytest
from megatron.training.arguments import add_megatron_arguments

from megatron_patches.config import load_config
from megatron_patches.config.reader import apply_overrides, canonical, read_tree
from megatron_patches.errors import UserError
from megatron_patches.megatron_args.flags import command_line, read_flags
from megatron_patches.runs.folder import dump_tree

PARSER = add_megatron_arguments(argparse.ArgumentParser(add_help=False, allow_abbrev=False))
_SAMPLES = {
    "int": "7",
    "float": "2.5e-07",
    "loads": '{"a": [1, true]}',
    "tuple_type": "128,0",
    "bool": "true",
    "_parse_triton_autotune_block_size": "BLOCK_M=64",
    "_parse_cuda_graph_modules_arg": "attn",
}


def sample_words(action):
    if action.nargs == 0:
        return [[]]
    kind = getattr(action.type, "__name__", "str")
    texts = [_SAMPLES.get(kind, 'it\'s a "B" =é' if kind == "str" else "[1,0]*2")]
    if action.choices:
        texts = [choice.name if isinstance(choice, Enum) else str(choice) for choice in action.choices]
    return [[text] * {None: 1, "*": 2, "+": 2}.get(action.nargs, action.nargs) for text in texts]


def parsed(settings):
    return PARSER.parse_args(command_line(read_flags(settings)))


def test_every_option_means_what_it_means_to_megatron(tmp_path):
    checked, dests = 0, {action.dest for action in PARSER._actions}
    for action in PARSER._actions:
        for option in action.option_strings:
            if (name := canonical(option)) in dests and name != action.dest:
                assert "deprecated" in action.dest + str(action.help).lower(), option  # the live name wins
                continue
            for words in sample_words(action):
                value = words if action.nargs else words[0] if words else "true"
                flags = read_flags(apply_overrides({}, [f"megatron.{option}={_override(value)}"])["megatron"])
                assert PARSER.parse_args(command_line(flags)) == PARSER.parse_args([option, *words]), option
                assert read_flags(flags) == flags, option  # the form in which a run saves its config
                checked += 1
    assert checked > 1000


def _override(value):
    return json.dumps(value) if isinstance(value, list) else value


def test_every_switch_can_be_set_both_ways_by_its_name():
    for action in PARSER._actions:
        for wanted in (True, False) if action.nargs == 0 else ():
            found = getattr(parsed({action.dest: wanted}), action.dest)
            assert found == wanted or found is action.default is None, action.dest


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        ("lr: 1E-3", "lr", 0.001),
        ("lr: '6e-3'", "lr", 0.006),
        ("train_iters: 30_000", "train_iters", 30000),
        ("train_iters: '3e4'", "train_iters", 30000),
        ("--Train-Iters: 5", "train_iters", 5),
        ("seed: 9007199254740993", "seed", 2**53 + 1),
        ("normalization: rmsnorm", "normalization", "RMSNorm"),
        ("lr_decay_style: inverse_square_root", "lr_decay_style", "inverse-square-root"),
        ("disable_bias_linear: false", "add_bias_linear", True),
        ("no_rope_fusion: 'Yes'", "apply_rope_fusion", False),
        ("apply_rope_fusion: off", "apply_rope_fusion", False),
        ("onnx_safe: false", "onnx_safe", False),
        ("split: [98, 2, 0]", "split", "98,2,0"),
        ("moe_layer_freq: [0, '1', 1]", "moe_layer_freq", [0, 1, 1]),
        ("moe_layer_freq: '[0]+[1]*2'", "moe_layer_freq", [0, 1, 1]),
        ("window_size: [128, 0]", "window_size", (128, 0)),
        ("recompute_modules: moe", "recompute_modules", ["moe"]),
        ("tensorboard_dir: -a b", "tensorboard_dir", "-a b"),
        ("seed: null", "seed", 1234),
    ],
)
def test_values_as_people_write_them(tmp_path, line, name, expected):
    (tmp_path / "my.yaml").write_text(f"megatron:\n  {line}")
    flags = read_flags(load_config(tmp_path / "my.yaml").megatron)
    (tmp_path / "saved.yaml").write_text(dump_tree({"megatron": flags}))
    assert getattr(parsed(flags), name) == expected
    assert getattr(parsed(read_tree(tmp_path / "saved.yaml")["megatron"]), name) == expected


def test_an_override_wins_under_any_of_a_flags_names():
    overrides = ["megatron.add_bias_linear=true", "megatron.norm_epsilon=0.5"]
    args = parsed(load_config("tiny", overrides).megatron)
    assert (args.add_bias_linear, args.layernorm_epsilon) == (True, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_layer": 1}, "Did you mean 'megatron.num_layers'"),
        ({"num_layers": "four"}, "megatron.num_layers must be a number"),
        ({"num_layers": 1.5}, "megatron.num_layers must be a whole number"),
        ({"num_layers": [1, 2]}, "megatron.num_layers takes a single value"),
        ({"tensorboard_dir": ["a", "b"]}, "takes a single value"),
        ({"lr": "nan"}, "megatron.lr must be finite"),
        ({"bf16": "maybe"}, "megatron.bf16 must be true or false"),
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"rampup_batch_size": [1, 2]}, "takes 3 values"),
        ({"moe_layer_freq": "every other"}, "Megatron does not accept 'every other'"),
    ],
)
def test_mistakes_are_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        read_flags(settings)
