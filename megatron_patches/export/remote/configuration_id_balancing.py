"""The configs of a model that `idbal export` wrote: transformers' Qwen configs, and how to route."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import Qwen3NextConfig, Qwen4ExpTextConfig


@strict
class IDBalancingQwen3NextConfig(Qwen3NextConfig):
    model_type = "id_balancing_qwen3_next"

    #: `score_function`, `biased`, `scaling_factor`, `groups` and `groups_per_token`.
    router: dict | None = None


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
