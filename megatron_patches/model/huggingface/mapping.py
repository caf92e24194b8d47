"""What the families' mappings share: how a config.json becomes Megatron's flags, and back."""

from collections.abc import Collection
from typing import Any, ClassVar

from megatron_patches.model.huggingface import rope, routing
from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.routing import Routing
from megatron_patches.model.huggingface.saved import Saved
from megatron_patches.model.huggingface.tensors import Tensors

#: Before the `model_type` and the class name of a model that needs the code in its folder.
OWN_TYPE, OWN_CLASS = "id_balancing_", "IDBalancing"
Config = dict[str, Any]


class Mapping(Tensors):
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
        self.fused_experts = any(name.endswith(".experts.gate_up_proj") for name in names)
        #: What the user should know.
        self.notes: list[str] = []
        self.saved_as = {}
        self.flags = self.fixed | {flag: keys.size(name) for name, flag in self.sizes.items()}
        self.routing = self.read_routing(keys) if self.is_stock else Routing.of_own_class(keys)
        self.flags |= self.read(keys)
        keys.refuse_the_rest()
        self.flags = {name: value for name, value in self.flags.items() if value is not None}
        count = 0
        while count < self.max_mtp_layers and self.mtp_marker(count) in names:
            count += 1
        self.keep_mtp_layers(count)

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
