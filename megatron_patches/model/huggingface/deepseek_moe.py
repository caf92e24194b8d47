"""DeepSeek's layout of an MoE model, which GLM shares: its router, shared experts, dense layers and MTP."""

import math
from dataclasses import replace
from typing import ClassVar

from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.mapping import Config, Mapping
from megatron_patches.model.huggingface.pieces import Pieces, mlp, same, under, zeros
from megatron_patches.model.huggingface.routing import Routing
from megatron_patches.model.huggingface.saved import Saved

_ROUTING = ("scoring_func", "topk_method", "routed_scaling_factor", "n_group", "topk_group")


class DeepSeekMoE(Mapping):
    fixed: ClassVar[Config] = Mapping.fixed | {"moe_shared_expert_gate": False}
    expert_counts = ("n_routed_experts", "num_local_experts")
    max_mtp_layers = math.inf

    def read(self, keys: Keys) -> Config:
        keys.ignore(*_ROUTING)  # our own class routes by `router`, and saves the base class's defaults
        width = keys.get("n_shared_experts", int, 1) * self.flags["moe_ffn_hidden_size"]
        return super().read(keys) | {"moe_shared_expert_intermediate_size": width or None}

    def read_routing(self, keys: Keys) -> Routing:
        return Routing.of_deepseek(keys, self.flags["moe_router_topk"])

    def read_moe_layers(self, keys: Keys) -> list[bool]:
        keys.require("moe_layer_freq", 1)
        return [index >= keys.get("first_k_dense_replace", int) for index in range(self.flags["num_layers"])]

    @classmethod
    def stock_class_computes(cls, saved: Saved, router: Routing) -> bool:
        return router.is_deepseeks(saved["moe_router_topk"])

    @classmethod
    def describe_routing(cls, router: Routing) -> Config:
        return router.as_deepseek()

    @classmethod
    def describe_layers(cls, saved: Saved) -> Config:
        dense = saved.dense_layers()
        shared, rest = divmod(saved["moe_shared_expert_intermediate_size"] or 0, saved["moe_ffn_hidden_size"])
        saved.refuse_if(dense != list(range(len(dense))), "moe_layer_freq")
        saved.refuse_if(rest, "moe_shared_expert_intermediate_size")
        return {"first_k_dense_replace": len(dense), "n_shared_experts": shared}

    def describe_mtp(self, count: int) -> Config:
        return {"num_nextn_predict_layers": count}

    def router(self) -> Pieces:
        yield from super().router()
        name, count = "e_score_correction_bias", self.flags["num_experts"]
        yield replace(same("expert_bias", name, count) if self.biased else zeros(name, count), fp32=True)

    def shared_expert(self) -> Pieces:
        parts = mlp(self.hidden, width := self.flags.get("moe_shared_expert_intermediate_size", 0))
        if not width:  # transformers builds one all the same
            parts = (
                zeros(name, *shape) for part in mlp(self.hidden, 0) for name, shape in part.theirs.items()
            )
        yield from under("shared_experts.", "shared_experts.", parts)

    def mtp(self, index: int) -> Pieces:
        """A further layer, with its own copy of the embedding and the head."""
        ours, theirs = f"mtp.layers.{index}.", f"model.layers.{self.flags['num_layers'] + index}."
        around = [
            same("eh_proj.weight", "eh_proj.weight", self.hidden, 2 * self.hidden),
            same("enorm.weight", "enorm.weight", self.hidden),
            same("hnorm.weight", "hnorm.weight", self.hidden),
            same("final_layernorm.weight", "shared_head.norm.weight", self.hidden),
        ]
        yield from under(ours, theirs, around)
        yield from under(f"{ours}transformer_layer.", theirs, self.layer(None, is_moe=True))
        yield replace(self.embedding(f"{theirs}embed_tokens.weight"), optional=True)
        yield replace(self.head(f"{theirs}shared_head.head.weight"), optional=True)
