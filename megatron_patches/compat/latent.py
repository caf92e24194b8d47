"""Multi-latent attention and latent experts without Transformer Engine, under its checkpoint keys."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around, replace


@functools.cache
def run_latent_layers_without_te(replicated_linear: type) -> None:
    give_local_attention_a_value_width()
    skip_the_test_for_quantized_tensors()
    build_latent_attention_as_te_does(replicated_linear)
    supply_latent_expert_layers(replicated_linear)


def give_local_attention_a_value_width() -> None:
    """Let Megatron's own attention take `k_channels` and `v_channels`, which multi-latent attention passes.

    It reads both widths from its inputs, but for the shape of its output. The scale is passed too.
    """
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    @around(DotProductAttention, "__init__", "self", "config")
    def build(original: Callable[..., Any], attention: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("k_channels", None)
        width = kwargs.pop("v_channels", None)
        original(attention, *args, **kwargs)
        if width:
            attention.hidden_size_per_partition = width * attention.num_attention_heads_per_partition


def skip_the_test_for_quantized_tensors() -> None:
    """Multi-latent attention calls `isinstance` with a class of TE's, which is None without it."""
    from megatron.core.transformer import multi_latent_attention

    if multi_latent_attention.QuantizedTensor is None:
        replace(multi_latent_attention, "QuantizedTensor", ())


def build_latent_attention_as_te_does(replicated_linear: type) -> None:
    """Keep the down-projections whole on every rank, and save the norms under Transformer Engine's keys.

    Megatron's own spec slices them, and then never sums the rotary key's gradient over the ranks' heads.
    """
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import multi_latent_attention

    whole = multi_latent_attention.TELinear or replicated_linear
    replace(multi_latent_attention, "TELinear", whole)  # the one class that it builds as replicated

    @around(gpt_layer_specs, "get_gpt_layer_local_submodules", "num_experts")
    def as_te(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parts = original(*args, **kwargs)
        if hasattr(attention := parts.self_attention.submodules, "linear_kv_up_proj"):
            attention.linear_q_down_proj = attention.linear_kv_down_proj = whole
            keys = parts.sharded_state_dict_keys_map
            for side in ("q", "kv"):
                fused = f"self_attention.linear_{side}_up_proj.layer_norm_"
                keys[f"self_attention.{side}_layernorm."] = fused
            if not (args[0] if args else kwargs.get("num_experts")):
                keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
        return parts


def supply_latent_expert_layers(replicated_linear: type) -> None:
    """Give `moe_latent_size` its two projections and its norm, which Megatron takes only from TE."""
    from megatron.core.transformer.moe import moe_layer

    if not moe_layer.HAVE_TE:
        replace(moe_layer, "HAVE_TE", True)
        replace(moe_layer, "TELinear", replicated_linear)
        replace(moe_layer, "TENorm", NormOfConfig)


class NormOfConfig:
    """Builds Megatron's own norm, of the kind that the config names. That is how TE's is chosen."""

    def __new__(cls, config: Any, hidden_size: int, **options: Any) -> Any:
        from megatron.core.models.backends import LocalSpecProvider

        kind = LocalSpecProvider().layer_norm(rms_norm=config.normalization == "RMSNorm")
        return kind(config=config, hidden_size=hidden_size, **options)
