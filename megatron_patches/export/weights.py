"""Megatron's tensors under transformers' names: the only place that knows both.

`read` takes the key of a tensor in Megatron's checkpoint, and `config` is the content of config.json.
Each tensor is read when it is needed. These are torch operations, so they run on the meta device too.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Read = Callable[[str], Tensor]
Weights = Iterator[tuple[str, Tensor]]


def model_weights(read: Read, config: dict[str, Any]) -> Weights:
    rows = config["vocab_size"]
    yield "model.embed_tokens.weight", read("embedding.word_embeddings.weight")[:rows]
    for index in range(config["num_hidden_layers"]):
        layer = layer_weights(_under(f"decoder.layers.{index}.", read), config, index)
        yield from _prefixed(f"model.layers.{index}.", layer)
    if _has_streams(config):
        yield from _prefixed("model.hyper_connection_mixer.", reader_weights(_under("final_read.", read)))
    else:
        yield "model.norm.weight", read("decoder.final_layernorm.weight")
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", read("output_layer.weight")[:rows]


def layer_weights(read: Read, config: dict[str, Any], index: int) -> Weights:
    linear, dense = config["layer_types"][index] == "linear_attention", index in config["mlp_only_layers"]
    if _has_streams(config):
        for ours, theirs in (("self_attn", "attn"), ("mlp", "mlp")):
            reader = _under(f"residual_read_{ours}.reader.", read)
            yield from _prefixed(f"{theirs}_hyper_connection.", reader_weights(reader))
            yield f"{theirs}_hyper_connection.block_inject_weight.weight", reader("write_weight")
    else:
        # Megatron saves a norm with the linear layer that follows it, if there is just one.
        before_mixer = f"self_attention.{'in_proj' if linear else 'linear_qkv'}.layer_norm_weight"
        before_mlp = "mlp.linear_fc1.layer_norm_weight" if dense else "pre_mlp_layernorm.weight"
        yield "input_layernorm.weight", read(before_mixer)
        yield "post_attention_layernorm.weight", read(before_mlp)
    mixer, mlp = _under("self_attention.", read), _under("mlp.", read)
    if linear:
        yield from _prefixed("linear_attn.", _delta_net(mixer, config))
    else:
        yield from _prefixed("self_attn.", _attention(mixer, config))
    yield from _prefixed("mlp.", _mlp(mlp) if dense else _moe(mlp, config))


def reader_weights(read: Read) -> Weights:
    yield "hc_norm.weight", read("norm_weight")
    yield "input_mix_weight_down.weight", read("down_weight")
    yield "input_mix_weight_up.weight", read("up_weight")


def _moe(read: Read, config: dict[str, Any]) -> Weights:
    yield "gate.weight", read("router.weight")[None]  # the exported router says why
    if config["router"]["biased"]:
        yield "gate.expert_bias", read("router.expert_bias")
    yield from _prefixed("shared_expert.", _mlp(_under("shared_experts.", read)))
    yield "shared_expert_gate.weight", read("shared_experts.gate_weight")
    yield "experts.gate_up_proj", read("experts.experts.linear_fc1.weight")
    yield "experts.down_proj", read("experts.experts.linear_fc2.weight")


def _mlp(read: Read) -> Weights:
    yield from zip(("gate_proj.weight", "up_proj.weight"), read("linear_fc1.weight").chunk(2), strict=True)
    yield "down_proj.weight", read("linear_fc2.weight")


def _attention(read: Read, config: dict[str, Any]) -> Weights:
    """Megatron's rows, for each query group: its queries, their gates, the key, the value."""
    groups = config["num_key_value_heads"]
    heads = config["num_attention_heads"] // groups
    rows = read("linear_qkv.weight").unflatten(0, (groups, -1, config["head_dim"]))
    query, gate, key, value = rows.split((heads, heads, 1, 1), dim=1)
    yield "q_proj.weight", torch.stack((query, gate), dim=2).flatten(0, -2)
    yield "k_proj.weight", key.flatten(0, -2)
    yield "v_proj.weight", value.flatten(0, -2)
    yield "o_proj.weight", read("linear_proj.weight")
    yield "q_norm.weight", read("q_layernorm.weight")
    yield "k_norm.weight", read("k_layernorm.weight")


def _delta_net(read: Read, config: dict[str, Any]) -> Weights:
    def joined(name: str, *parts: str, blocks: int = 1) -> Tensor:
        """The first block of each part's rows, then the second block of each, and so on."""
        split = [read(f"{name}.weight.{part}").unflatten(0, (blocks, -1)) for part in parts]
        return torch.cat(split, dim=1).flatten(0, 1)

    if _has_streams(config):
        yield "in_proj_qkv.weight", joined("in_proj", "query", "key", "value")
        for theirs, ours in (("z", "z"), ("b", "beta"), ("a", "alpha")):
            yield f"in_proj_{theirs}.weight", read(f"in_proj.weight.{ours}")
    else:
        heads = config["linear_num_key_heads"]
        yield "in_proj_qkvz.weight", joined("in_proj", "query", "key", "value", "z", blocks=heads)
        yield "in_proj_ba.weight", joined("in_proj", "beta", "alpha", blocks=heads)
    yield "conv1d.weight", joined("conv1d", "query", "key", "value")
    yield "norm.weight", read("out_norm.weight") + 1  # only Megatron's is zero-centred
    for name in ("A_log", "dt_bias", "out_proj.weight"):
        yield name, read(name)


def _has_streams(config: dict[str, Any]) -> bool:
    return "hc_count" in config


def _under(prefix: str, read: Read) -> Read:
    return lambda name: read(prefix + name)


def _prefixed(prefix: str, weights: Weights) -> Weights:
    # Not a loop, whose variable would keep a tensor alive while the next one is read.
    return map(lambda item: (prefix + item[0], item[1]), weights)  # noqa: C417
