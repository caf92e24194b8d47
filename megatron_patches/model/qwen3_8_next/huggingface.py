"""Qwen3.8-Next as transformers' `Qwen4ExpForCausalLM`, without its sparse attention and n-gram embedding."""

from megatron_patches.config.families import families
from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.mapping import Config
from megatron_patches.model.huggingface.pieces import Pieces, Shapes, joined, same, under
from megatron_patches.model.huggingface.routing import Routing
from megatron_patches.model.huggingface.saved import Saved
from megatron_patches.model.qwen3_next.huggingface import Qwen3Next

#: The sizes of those two parts. Our class saves them, and has neither part.
_UNUSED = """
    indexer_n_heads indexer_kv_heads indexer_head_dim ple_embed_dim ple_conv_kernel_size ngram_size
    heads_per_ngram ngram_vocab_size_base make_ngram_vocab_size_divisible_by seed split_ngram_parts
    number_of_conv_states
"""


class Qwen38Next(Qwen3Next):
    architecture = "qwen3.8-next"
    model_types = ("qwen4_exp", "qwen4_exp_text")
    class_name = "Qwen4Exp"
    streams = families()[architecture].streams

    def read_routing(self, keys: Keys) -> Routing:
        keys.refuse("model_type", "its attention has an indexer (indexer_budget), and ours is dense")

    def read(self, keys: Keys) -> Config:
        keys.ignore(*_UNUSED.split())
        keys.require("ple_layer_ids", [])
        for name, value in self.gated_residual(self.hidden).items():
            keys.require(name, keys.get(name, type(value)) and value)
        return super().read(keys)

    @classmethod
    def gated_residual(cls, hidden: int) -> Config:
        return {"hc_count": cls.streams, "hc_lowrank": hidden // 8, "output_gate_type": "sigmoid"}

    @classmethod
    def stock_class_computes(cls, saved: Saved, router: Routing) -> bool:
        return False

    @classmethod
    def describe_layers(cls, saved: Saved) -> Config:
        saved.refuse_if("final_read.norm_weight" not in saved.shapes, "architecture")
        return super().describe_layers(saved) | cls.gated_residual(saved["hidden_size"])

    def final_norm(self) -> Pieces:
        return under("final_read.", "model.hyper_connection_mixer.", self.reader())

    def norms(self, index: int | None, is_moe: bool) -> Pieces:
        write = same("write_weight", "block_inject_weight.weight", self.streams, self.streams * self.hidden)
        for ours, theirs in (("self_attn", "attn"), ("mlp", "mlp")):
            parts = *self.reader(), write
            yield from under(f"residual_read_{ours}.reader.", f"{theirs}_hyper_connection.", parts)

    def reader(self) -> Pieces:
        width, rank = self.streams * self.hidden, self.config["hc_lowrank"]
        yield same("norm_weight", "hc_norm.weight", width)
        yield same("down_weight", "input_mix_weight_down.weight", rank, width)
        yield same("up_weight", "input_mix_weight_up.weight", width, rank)

    def delta_net_inputs(self) -> Pieces:
        parts = {"qkv": ("query", "key", "value"), "z": ("z",), "b": ("beta",), "a": ("alpha",)}
        for theirs, ours in parts.items():
            yield self.fused("in_proj", f"in_proj_{theirs}", ours, (self.hidden,))

    def around_mtp_layer(self) -> Pieces:
        halves: Shapes = dict.fromkeys(
            ("fc_embedding.weight", "fc_hidden.weight"), (self.hidden, self.hidden)
        )
        yield same("hnorm.weight", "pre_fc_norm_hidden.weight", self.streams * self.hidden)
        yield joined("eh_proj.weight", halves, axis=1)
        yield from under("final_layernorm.", "hyper_connection_mixer.", self.reader())


MAPPING = Qwen38Next
