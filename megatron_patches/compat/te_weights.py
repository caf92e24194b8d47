"""Build Megatron's Transformer Engine layers where there is none, for `plan` to count their weights."""

import functools
from typing import Any

from megatron_patches.compat.latent import NormOfConfig
from megatron_patches.compat.patch import replace


@functools.cache
def build_te_layers_as_weights(replicated_linear: type, norm_linear: type) -> None:
    """Answer for Transformer Engine with layers that have the same weights, split the same way.

    Some of Megatron's models exist only as TE's layer specs: sparse attention, and its Gated DeltaNet.
    """
    from megatron.core.extensions import transformer_engine_spec_provider
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla

    class Weights(LocalSpecProvider):
        def __init__(self, **options: Any) -> None:
            super().__init__()

        def linear(self) -> type:
            return replicated_linear

        def fuse_layernorm_and_linear(self) -> bool:
            return True

        def column_parallel_layer_norm_linear(self) -> type:
            return norm_linear

        def layer_norm(self, rms_norm: bool = False, **options: Any) -> Any:
            return NormOfConfig

    replace(transformer_engine_spec_provider, "TESpecProvider", Weights)
    replace(absorbed_mla, "TELinear", replicated_linear)
