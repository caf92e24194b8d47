"""Qwen3-Next as transformers' `Qwen3NextForCausalLM`."""

from collections.abc import Iterable
from typing import ClassVar

import torch

from megatron_patches.errors import UserError
from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.mapping import Config, Mapping
from megatron_patches.model.huggingface.pieces import Piece, Pieces, joined, mlp, same, swapped, under
from megatron_patches.model.huggingface.saved import Saved

LINEAR, FULL = "linear_attention", "full_attention"
_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


class Qwen3Next(Mapping):
    architecture = "qwen3-next"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_next",)
    class_name = "Qwen3Next"
    sizes: ClassVar[dict[str, str]] = Mapping.sizes | {
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
        **{f"linear_{size}": f"linear_{size}" for size in _SIZES},
    }
    fixed: ClassVar[Config] = Mapping.fixed | {
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
        "moe_shared_expert_gate": True,
    }
    defaults: ClassVar[Config] = Mapping.defaults | {"partial_rotary_factor": 0.25, "head_dim": 256}
    max_mtp_layers = 1

    def read_attention(self, keys: Keys) -> Config:
        keys.require("attention_bias", False)
        keys.require("use_sliding_window", False)
        keys.require("mtp_layer_types", [FULL])
        count, interval = self.flags["num_layers"], keys.size("full_attention_interval", 4)
        regular = [LINEAR if (index + 1) % interval else FULL for index in range(count)]
        kinds = keys.get("layer_types", list, regular)
        if len(kinds) != count or any(kind not in (LINEAR, FULL) for kind in kinds):
            keys.refuse("layer_types", f"each layer must be {LINEAR} or {FULL}")
        if self.flags["linear_num_value_heads"] % self.flags["linear_num_key_heads"]:
            keys.refuse("linear_num_key_heads", "it must divide linear_num_value_heads")
        pattern = [int(kind == LINEAR) for kind in kinds]
        return super().read_attention(keys) | {
            "experimental_attention_variant": "gdn",
            "linear_attention_freq": pattern,
        }

    @classmethod
    def describe_layers(cls, saved: Saved) -> Config:
        linear = saved.layers_with("self_attention.A_log")
        if all(linear):
            raise UserError(
                "This model cannot be exported: with its linear_attention_freq no layer has full attention, "
                "and transformers' cache needs one."
            )
        return super().describe_layers(saved) | {"layer_types": [LINEAR if each else FULL for each in linear]}

    def describe_mtp(self, count: int) -> Config:
        """transformers' drafting reads the first two, and vLLM's the last."""
        return (
            {"num_mtp_layers": 1, "mtp_layer_types": [FULL], "num_nextn_predict_layers": 1} if count else {}
        )

    def is_linear(self, index: int | None) -> bool:
        return index is not None and bool(self.flags["linear_attention_freq"][index])

    def input_norm_key(self, index: int | None) -> str:
        return f"self_attention.{'in_proj' if self.is_linear(index) else 'linear_qkv'}.layer_norm_weight"

    def mixer(self, index: int | None) -> Pieces:
        if self.is_linear(index):
            return under("self_attention.", "linear_attn.", self._delta_net())
        return super().mixer(index)

    def _delta_net(self) -> Pieces:
        heads, head_dim = self.flags["linear_num_value_heads"], self.flags["linear_value_head_dim"]
        yield from self.delta_net_inputs()
        window = 1, self.flags["linear_conv_kernel_dim"]
        yield self.fused("conv1d", "conv1d", ("query", "key", "value"), window)
        # Only Megatron's is zero-centred. In float64 the difference is exact.
        yield Piece(
            {"out_norm.weight": (head_dim,)},
            {"norm.weight": (head_dim,)},
            lambda weight: (weight.double() - 1,),
            lambda weight: (weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1,),
            fp32=True,
        )
        yield same("A_log", "A_log", heads)
        yield same("dt_bias", "dt_bias", heads)
        yield same("out_proj.weight", "out_proj.weight", self.hidden, heads * head_dim)

    def delta_net_inputs(self) -> Pieces:
        """transformers' rows go by key head."""
        heads, columns = self.flags["linear_num_key_heads"], (self.hidden,)
        yield self.fused("in_proj", "in_proj_qkvz", ("query", "key", "value", "z"), columns, heads)
        yield self.fused("in_proj", "in_proj_ba", ("beta", "alpha"), columns, heads)

    def fused(
        self, ours: str, theirs: str, parts: Iterable[str], columns: tuple[int, ...], blocks: int = 1
    ) -> Piece:
        """A weight of Gated DeltaNet that Megatron saves in parts."""
        heads = self.flags["linear_num_value_heads"]
        keys = self.flags["linear_num_key_heads"] * self.flags["linear_key_head_dim"]
        values = heads * self.flags["linear_value_head_dim"]
        rows = {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}
        shapes = {f"{ours}.weight.{part}": (rows[part], *columns) for part in parts}
        return swapped(joined(f"{theirs}.weight", shapes, blocks))

    def shared_expert(self) -> Pieces:
        width = self.flags["moe_shared_expert_intermediate_size"]
        yield from under("shared_experts.", "shared_expert.", mlp(self.hidden, width))
        yield same("shared_experts.gate_weight", "shared_expert_gate.weight", 1, self.hidden)

    def mtp(self, index: int) -> Pieces:
        yield same("mtp.layers.0.enorm.weight", "mtp.pre_fc_norm_embedding.weight", self.hidden)
        yield from under("mtp.layers.0.", "mtp.", self.around_mtp_layer())
        yield from under("mtp.layers.0.transformer_layer.", "mtp.layers.0.", self.layer(None, is_moe=True))

    def around_mtp_layer(self) -> Pieces:
        yield same("hnorm.weight", "pre_fc_norm_hidden.weight", self.hidden)
        yield same("eh_proj.weight", "fc.weight", self.hidden, 2 * self.hidden)
        yield same("final_layernorm.weight", "norm.weight", self.hidden)


MAPPING = Qwen3Next
