"""DeepSeek-V3's layers: Megatron's multi-latent attention, with its norms where DeepSeek has them."""

from argparse import Namespace
from typing import Any

from megatron.core.transformer import ModuleSpec, multi_latent_attention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules

from megatron_patches.model.spec import CAUSAL, FamilySpecs

_PARTS = ("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj", "q_layernorm", "kv_layernorm")


class LatentAttention(MLASelfAttention):
    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Take the spec as it is. Without `q_lora_rank`, Megatron adds a norm before the queries."""
        return {name: getattr(submodules, name) for name in _PARTS}


class DeepSeekSpecs(FamilySpecs):
    @classmethod
    def configure(cls, model: Any, args: Namespace) -> None:
        """Megatron has no flags for these two, and Kimi K2 needs them."""
        super().configure(model, args)
        for name in ("beta_fast", "beta_slow"):
            if (value := getattr(args, f"yarn_{name}")) is not None:
                setattr(model.transformer, name, value)

    def norm_keys(self, index: int | None) -> dict[str, str]:
        return {
            f"self_attention.{side}_layernorm.": f"self_attention.linear_{side}_up_proj.layer_norm_"
            for side in ("q", "kv")
        }

    def mixer(self, index: int | None) -> ModuleSpec:
        # Megatron builds only this class whole on every rank. Sliced, the rotary key's gradient is wrong.
        whole, sliced = multi_latent_attention.TELinear, self.backend.column_parallel_linear()
        parts = MLASelfAttentionSubmodules(
            linear_q_proj=sliced,
            linear_q_down_proj=whole,
            linear_q_up_proj=sliced,
            linear_kv_down_proj=whole,
            linear_kv_up_proj=sliced,
            core_attention=self.core_attention(),
            linear_proj=self.backend.row_parallel_linear(),
            q_layernorm=self._latent_norm,
            kv_layernorm=self._latent_norm,
        )
        return ModuleSpec(LatentAttention, params=CAUSAL, submodules=parts)

    def _latent_norm(self, **options: Any) -> Any:
        """Megatron would pass `layernorm_epsilon`."""
        return self.norm(**options | {"eps": self.config.attention_latent_norm_epsilon})


SPECS = DeepSeekSpecs
