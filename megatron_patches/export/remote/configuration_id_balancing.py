"""The configs of a model that `idbal export` wrote: transformers' own, and how to route."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import DeepseekV3Config, Glm4MoeConfig, Qwen3MoeConfig, Qwen3NextConfig, Qwen4ExpTextConfig


@strict
class IDBalancingQwen3NextConfig(Qwen3NextConfig):
    model_type = "id_balancing_qwen3_next"

    #: `score_function`, `biased`, `scaling_factor`, `groups` and `groups_per_token`.
    router: dict | None = None


@strict
class IDBalancingQwen3MoeConfig(Qwen3MoeConfig):
    model_type = "id_balancing_qwen3_moe"

    router: dict | None = None


@strict
class IDBalancingGlm4MoeConfig(Glm4MoeConfig):
    model_type = "id_balancing_glm4_moe"

    router: dict | None = None


@strict
class IDBalancingDeepseekV3Config(DeepseekV3Config):
    model_type = "id_balancing_deepseek_v3"

    router: dict | None = None
    #: Of the two norms inside attention. The base class fixes it at this value.
    latent_norm_eps: float = 1e-6


@strict
class IDBalancingQwen4ExpConfig(Qwen4ExpTextConfig):
    """Qwen4-Exp's config with dense attention. The base class gives every attention layer an indexer."""

    model_type = "id_balancing_qwen4_exp"

    router: dict | None = None
    mlp_only_layers: list[int] | None = None
    intermediate_size: int | None = None
    # The base model builds its indexers before ours removes them.
    indexer_n_heads: int | None = 1
    indexer_kv_heads: int | None = 1
    indexer_head_dim: int | None = 1

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.layer_types: list[str] = [kind.replace("indexed", "full") for kind in self.layer_types]

    def validate_architecture(self) -> None:
        if self.ple_layer_ids or not set(self.layer_types) <= {"linear_attention", "full_attention"}:
            raise ValueError("This model has linear and full attention layers, and no per-layer embedding.")
