"""The tensors of a pre-norm decoder with grouped attention and SwiGLU, under both sides' names."""

from dataclasses import replace
from typing import Any

import torch

from megatron_patches.model.huggingface import pieces
from megatron_patches.model.huggingface.pieces import Piece, Pieces, by_token, joined, same, under
from megatron_patches.model.huggingface.routing import Routing

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


class Tensors:
    """The half of a `Mapping` that lists the tensors. A family overrides what differs."""

    #: Megatron's flags of the model, but for its score function and whether it has a bias.
    flags: dict[str, Any]
    routing: Routing
    #: Whether the class is transformers' own, or one that needs the code in its folder.
    is_stock: bool
    #: Whether a layer's experts are two tensors, or three for each expert.
    fused_experts: bool
    #: Where a checkpoint has a tensor under another key than usual.
    saved_as: dict[str, str]

    @property
    def score_function(self) -> str:
        return self.routing.score_function

    @property
    def biased(self) -> bool:
        return self.routing.biased

    def pieces(self) -> Pieces:
        """Every tensor of the model, in the order of its layers."""
        for piece in self._all_pieces():
            yield replace(piece, ours={self.saved_as.get(key, key): size for key, size in piece.ours.items()})

    def _all_pieces(self) -> Pieces:
        yield self.embedding("model.embed_tokens.weight")
        pattern = self.flags["moe_layer_freq"]
        for index in range(self.flags["num_layers"]):
            layer = self.layer(index, is_moe=pattern == 1 or bool(pattern[index]))
            yield from under(f"decoder.layers.{index}.", f"model.layers.{index}.", layer)
        yield from self.final_norm()
        # transformers writes no tied head, and needs none.
        yield replace(self.head("lm_head.weight"), optional=not self.has_head)
        for index in range(self.flags.get("mtp_num_layers", 0)):
            yield from self.mtp(index)

    @property
    def hidden(self) -> int:
        return self.flags["hidden_size"]

    @property
    def has_head(self) -> bool:
        return self.flags["untie_embeddings_and_output_weights"]

    def embedding(self, name: str) -> Piece:
        return by_token(EMBEDDING, name, self.flags["padded_vocab_size"], self.hidden)

    def head(self, name: str) -> Piece:
        key = HEAD if self.has_head else EMBEDDING
        return by_token(key, name, self.flags["padded_vocab_size"], self.hidden)

    def final_norm(self) -> Pieces:
        yield same("decoder.final_layernorm.weight", "model.norm.weight", self.hidden)

    def layer(self, index: int | None, is_moe: bool) -> Pieces:
        """A layer of the backbone, or with None that of an MTP module."""
        yield from self.norms(index, is_moe)
        yield from self.mixer(index)
        block = self.moe() if is_moe else pieces.mlp(self.hidden, self.flags["ffn_hidden_size"])
        yield from under("mlp.", "mlp.", block)

    def norms(self, index: int | None, is_moe: bool) -> Pieces:
        """Megatron saves a norm with the linear layer that follows it, if there is just one."""
        before_mlp = "pre_mlp_layernorm.weight" if is_moe else "mlp.linear_fc1.layer_norm_weight"
        yield same(self.input_norm_key(index), "input_layernorm.weight", self.hidden)
        yield same(before_mlp, "post_attention_layernorm.weight", self.hidden)

    def input_norm_key(self, index: int | None) -> str:
        return "self_attention.linear_qkv.layer_norm_weight"

    def mixer(self, index: int | None) -> Pieces:
        yield from under("self_attention.", "self_attn.", self.attention())

    def attention(self) -> Pieces:
        heads, head_dim = self.flags["num_attention_heads"], self.flags["kv_channels"]
        yield self._qkv("weight", self.hidden)
        if self.flags["add_qkv_bias"]:
            yield self._qkv("bias")
        yield same("linear_proj.weight", "o_proj.weight", self.hidden, heads * head_dim)
        for side in "qk" * self.flags["qk_layernorm"]:
            yield same(f"{side}_layernorm.weight", f"{side}_norm.weight", head_dim)

    def _qkv(self, kind: str, *columns: int) -> Piece:
        """Megatron's rows, for each query group: its queries, their gates if any, the key, the value."""
        groups, head_dim = self.flags["num_query_groups"], self.flags["kv_channels"]
        has_gates = self.flags["attention_output_gate"]
        heads = {"q": self.flags["num_attention_heads"] * (1 + has_gates), "k": groups, "v": groups}
        theirs = {f"{side}_proj.{kind}": (count * head_dim, *columns) for side, count in heads.items()}
        piece = joined(f"linear_qkv.{kind}", theirs, groups)
        if not has_gates:
            return piece
        rows = torch.arange(sum(heads.values()) * head_dim, device="cpu").view(groups, -1, head_dim)
        return pieces.reordered(
            piece, torch.cat((rows[:, :-2:2], rows[:, 1:-2:2], rows[:, -2:]), 1).flatten()
        )

    def moe(self) -> Pieces:
        count, width = self.flags["num_experts"], self.flags["moe_ffn_hidden_size"]
        yield from under("router.", "gate.", self.router() if self.is_stock else self._own_router())
        yield from self.shared_expert()
        yield from under(
            "experts.", "experts.", pieces.experts(count, self.hidden, width, self.fused_experts)
        )

    def router(self) -> Pieces:
        yield same("weight", "weight", self.flags["num_experts"], self.hidden)

    def _own_router(self) -> Pieces:
        """The leading axis makes transformers' own class refuse the folder, as it would route wrongly."""
        shape = self.flags["num_experts"], self.hidden
        yield Piece({"weight": shape}, {"weight": (1, *shape)}, lambda w: (w[0],), lambda w: (w[None],))
        if self.biased:
            yield replace(same("expert_bias", "expert_bias", shape[0]), fp32=True)

    def shared_expert(self) -> Pieces:
        yield from ()

    def mtp_marker(self, index: int) -> str:
        """A tensor that a folder has just if it has this MTP module."""
        return next(iter(next(self.mtp(index)).theirs))

    def mtp(self, index: int) -> Pieces:
        raise NotImplementedError
