"""DeepSeek-V3 and Kimi K2 as transformers' `DeepseekV3ForCausalLM`."""

from typing import ClassVar

import torch

from megatron_patches.model.huggingface import rope
from megatron_patches.model.huggingface.deepseek_moe import DeepSeekMoE
from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.mapping import Config
from megatron_patches.model.huggingface.pieces import Piece, Pieces, reordered, same
from megatron_patches.model.huggingface.routing import Routing
from megatron_patches.model.huggingface.saved import Saved

#: transformers' class has this epsilon in the norms of the latents, whatever `rms_norm_eps` says.
LATENT_EPSILON = 1e-6


class DeepSeek(DeepSeekMoE):
    architecture = "deepseek-v3"
    model_types = ("deepseek_v3", "kimi_k2")
    class_name = "DeepseekV3"
    sizes: ClassVar[dict[str, str]] = DeepSeekMoE.sizes | {
        "kv_lora_rank": "kv_lora_rank",
        "qk_nope_head_dim": "qk_head_dim",
        "qk_rope_head_dim": "qk_pos_emb_head_dim",
        "v_head_dim": "v_head_dim",
    }
    fixed: ClassVar[Config] = DeepSeekMoE.fixed | {"multi_latent_attention": True}

    def read_attention(self, keys: Keys) -> Config:
        keys.require("attention_bias", False)
        keys.require("num_key_value_heads", self.flags["num_attention_heads"])
        keys.require("head_dim", self.flags["qk_pos_emb_head_dim"])
        keys.require("qk_head_dim", self.flags["qk_head_dim"] + self.flags["qk_pos_emb_head_dim"])
        self.interleaves = keys.get("rope_interleave", bool, "rope_interleave" not in keys.config)
        epsilon = LATENT_EPSILON if self.is_stock else keys.get("latent_norm_eps", float, LATENT_EPSILON)
        return {
            "q_lora_rank": keys.size("q_lora_rank", None if "q_lora_rank" in keys.config else 1536),
            "attention_latent_norm_epsilon": epsilon,
            **rope.read(keys, 1.0, latent=True),
        }

    @classmethod
    def stock_class_computes(cls, saved: Saved, router: Routing) -> bool:
        return super().stock_class_computes(saved, router) and _latent_epsilon(saved) == LATENT_EPSILON

    @classmethod
    def describe(cls, saved: Saved) -> Config:
        config = super().describe(saved) | {
            "num_key_value_heads": saved["num_attention_heads"],
            "q_lora_rank": saved.options.get("q_lora_rank"),
            "rope_interleave": bool(saved.source.get("rope_interleave", True)),
            "moe_layer_freq": 1,  # vLLM and SGLang read it
        }
        return config | ({"latent_norm_eps": _latent_epsilon(saved)} if "router" in config else {})

    def input_norm_key(self, index: int | None) -> str:
        return "input_layernorm.weight"

    def attention(self) -> Pieces:
        heads, latent = self.flags["num_attention_heads"], self.flags["kv_lora_rank"]
        plain, rotary, value = (self.flags[f"{part}_head_dim"] for part in ("qk", "qk_pos_emb", "v"))
        if rank := self.flags.get("q_lora_rank"):
            yield same("linear_q_down_proj.weight", "q_a_proj.weight", rank, self.hidden)
            yield same("linear_q_up_proj.layer_norm_weight", "q_a_layernorm.weight", rank)
            query = same("linear_q_up_proj.weight", "q_b_proj.weight", heads * (plain + rotary), rank)
        else:
            query = same("linear_q_proj.weight", "q_proj.weight", heads * (plain + rotary), self.hidden)
        down = same("linear_kv_down_proj.weight", "kv_a_proj_with_mqa.weight", latent + rotary, self.hidden)
        yield self._in_pairs(query, heads, plain, rotary)
        yield self._in_pairs(down, 1, latent, rotary)
        yield same("linear_kv_up_proj.layer_norm_weight", "kv_a_layernorm.weight", latent)
        yield same("linear_kv_up_proj.weight", "kv_b_proj.weight", heads * (plain + value), latent)
        yield same("linear_proj.weight", "o_proj.weight", self.hidden, heads * value)

    def _in_pairs(self, piece: Piece, heads: int, plain: int, rotary: int) -> Piece:
        """Megatron rotates neighbouring rows together. Without `rope_interleave` they lie half apart."""
        if self.interleaves:
            return piece
        rows = torch.arange(heads * (plain + rotary), device="cpu").view(heads, -1)
        pairs = rows[:, plain:].unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
        return reordered(piece, torch.cat((rows[:, :plain], pairs), 1).flatten())


def _latent_epsilon(saved: Saved) -> float:
    """Megatron's own latent attention does not read its flag; ours does."""
    is_ours = saved.options.get("architecture") == DeepSeek.architecture
    return saved["attention_latent_norm_epsilon" if is_ours else "layernorm_epsilon"]


MAPPING = DeepSeek
