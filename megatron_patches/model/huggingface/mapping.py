"""What the families' mappings share: a pre-norm decoder with grouped attention, SwiGLU and Qwen's router."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch

from megatron_patches.model.huggingface import pieces, rope, routing
from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.pieces import Piece, Pieces, by_token, joined, same, under
from megatron_patches.model.huggingface.routing import Routing
from megatron_patches.model.huggingface.saved import Saved

#: Before the `model_type` and the class name of a model that needs the code in its folder.
OWN_TYPE, OWN_CLASS = "id_balancing_", "IDBalancing"
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
Config = dict[str, Any]


class Mapping:
    """One Hugging Face model, as Megatron's flags and checkpoint keys. A family subclasses it.

    An import starts from a config.json. An export first writes one with `describe`, and then reads it in the
    same way, so both directions use the same pieces.
    """

    architecture: ClassVar[str]
    #: Those that an import takes; an export writes the first.
    model_types: ClassVar[tuple[str, ...]]
    #: transformers' class, without `ForCausalLM`.
    class_name: ClassVar[str]
    #: transformers' name of a size, and Megatron's flag.
    sizes: ClassVar[dict[str, str]] = {
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_experts_per_tok": "moe_router_topk",
        "moe_intermediate_size": "moe_ffn_hidden_size",
        "max_position_embeddings": "max_position_embeddings",
    }
    #: The flags that transformers' class has no option for. An export refuses any other value.
    fixed: ClassVar[Config] = {
        "normalization": "RMSNorm",
        "swiglu": True,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "qk_layernorm": True,
        "multi_latent_attention": False,
        "attention_output_gate": False,
        "layernorm_zero_centered_gamma": False,
    }
    #: What transformers' class takes for a key that config.json lacks.
    defaults: ClassVar[Config] = {"rms_norm_eps": 1e-6, "norm_topk_prob": True, "partial_rotary_factor": 1.0}
    #: Its names for the number of experts; an export writes the first.
    expert_counts: ClassVar[tuple[str, ...]] = ("num_experts", "num_local_experts")
    #: How many MTP modules its checkpoints have a place for.
    max_mtp_layers: ClassVar[float] = 0

    def __init__(self, config: Config, names: Collection[str] = ()) -> None:
        """`names` are those of the folder's tensors."""
        self.config, keys = config, Keys(config)
        self.is_stock = not config["model_type"].startswith(OWN_TYPE)
        #: Whether a layer's experts are two tensors, or three for each expert.
        self.fused_experts = any(name.endswith(".experts.gate_up_proj") for name in names)
        #: What the user should know.
        self.notes: list[str] = []
        #: Where a checkpoint has a tensor under another key than `pieces` would give.
        self.saved_as: dict[str, str] = {}
        self.flags = self.fixed | {flag: keys.size(name) for name, flag in self.sizes.items()}
        self.routing = self.read_routing(keys) if self.is_stock else Routing.of_own_class(keys)
        self.flags |= self.read(keys)
        keys.refuse_the_rest()
        self.flags = {name: value for name, value in self.flags.items() if value is not None}
        count = 0
        while count < self.max_mtp_layers and self.mtp_marker(count) in names:
            count += 1
        self.keep_mtp_layers(count)

    @property
    def score_function(self) -> str:
        return self.routing.score_function

    @property
    def biased(self) -> bool:
        return self.routing.biased

    def keep_mtp_layers(self, count: int) -> None:
        self.flags.pop("mtp_num_layers", None)
        self.flags |= {"mtp_num_layers": count} if count else {}

    # From config.json to Megatron's flags.

    def read(self, keys: Keys) -> Config:
        keys.require("hidden_act", "silu")
        name, *aliases = sorted(self.expert_counts, key=lambda name: keys.config.get(name) is None)
        for alias in aliases:
            keys.require(alias, keys.size(name))
        pattern = self.read_moe_layers(keys)
        if not any(pattern):
            keys.refuse("num_hidden_layers", "none of these layers has experts")
        topk = self.flags["moe_router_topk"]
        return {
            "num_experts": keys.size(name),
            "moe_layer_freq": 1 if all(pattern) else [int(is_moe) for is_moe in pattern],
            "ffn_hidden_size": keys.size("intermediate_size", *[None] * all(pattern)),
            "padded_vocab_size": keys.size("vocab_size"),
            "untie_embeddings_and_output_weights": not keys.get("tie_word_embeddings", bool, False),
            "layernorm_epsilon": keys.get("rms_norm_eps", float, self.defaults["rms_norm_eps"]),
            "init_method_std": keys.get("initializer_range", float, 0.02),
            "attention_dropout": keys.get("attention_dropout", float, 0.0),
            "hidden_dropout": 0.0,
            **self.read_attention(keys),
            **self.routing.flags(keys, topk, self.defaults["norm_topk_prob"]),
        }

    def read_routing(self, keys: Keys) -> Routing:
        return Routing()

    def read_moe_layers(self, keys: Keys) -> list[bool]:
        dense, step = keys.get("mlp_only_layers", list, []), keys.size("decoder_sparse_step", 1)
        return [index not in dense and (index + 1) % step == 0 for index in range(self.flags["num_layers"])]

    def read_attention(self, keys: Keys) -> Config:
        heads, groups = self.flags["num_attention_heads"], keys.size("num_key_value_heads")
        if heads % groups:
            keys.refuse("num_key_value_heads", "it must divide num_attention_heads")
        head_dim = self.defaults.get("head_dim") or self.flags["hidden_size"] // heads
        return {
            "group_query_attention": True,
            "num_query_groups": groups,
            "kv_channels": keys.size("head_dim", head_dim),
            **rope.read(keys, self.defaults["partial_rotary_factor"]),
        }

    # From a checkpoint to config.json.

    @classmethod
    def describe(cls, saved: Saved) -> Config:
        """config.json. What has no equivalent is noted in `saved.refused`."""
        router = Routing.of_saved(saved)
        is_stock, own = saved.stock and cls.stock_class_computes(saved, router), OWN_CLASS + cls.class_name
        code = {
            "AutoConfig": f"configuration_id_balancing.{own}Config",
            "AutoModelForCausalLM": f"modeling_id_balancing.{own}ForCausalLM",
        }
        return {
            "model_type": cls.model_types[0] if is_stock else OWN_TYPE + cls.model_types[0],
            "architectures": [f"{cls.class_name if is_stock else own}ForCausalLM"],
            **({} if is_stock else {"auto_map": code}),
            "vocab_size": saved.vocabulary,
            **{name: saved.options.get(flag) for name, flag in cls.sizes.items()},
            cls.expert_counts[0]: saved["num_experts"],
            "intermediate_size": saved["ffn_hidden_size"],
            "hidden_act": "silu",
            "tie_word_embeddings": not saved["untie_embeddings_and_output_weights"],
            "rms_norm_eps": saved["layernorm_epsilon"],
            "initializer_range": saved["init_method_std"],
            "rope_parameters": rope.describe(saved),
            "norm_topk_prob": routing.normalises(saved),
            **cls.describe_layers(saved),
            **(cls.describe_routing(router) if is_stock else router.as_own_class()),
        }

    @classmethod
    def stock_class_computes(cls, saved: Saved, router: Routing) -> bool:
        return router == Routing()

    @classmethod
    def describe_routing(cls, router: Routing) -> Config:
        return {}

    @classmethod
    def describe_layers(cls, saved: Saved) -> Config:
        return {
            "num_key_value_heads": saved["num_query_groups"],
            "head_dim": saved["kv_channels"],
            "mlp_only_layers": saved.dense_layers(),
            "router_aux_loss_coef": 0.0,
        }

    def describe_mtp(self, count: int) -> Config:
        return {}

    # The tensors.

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
