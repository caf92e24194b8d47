"""Rotary embeddings, from config.json to Megatron's flags and back."""

from typing import Any

from megatron_patches.model.huggingface.keys import Keys
from megatron_patches.model.huggingface.saved import Saved


def read(keys: Keys, partial: float, latent: bool = False) -> dict[str, Any]:
    """Both forms: `rope_parameters`, and the older `rope_scaling` beside `rope_theta`.

    `partial` is the class's default share of a head that rotates; `latent` is for multi-latent attention.
    """
    old, new = keys.section("rope_scaling"), keys.section("rope_parameters")
    if old.config and new.config and old.config != new.config:
        keys.refuse("rope_scaling", "it differs from rope_parameters")
    rope = old if old.config else new
    partial = rope.get("partial_rotary_factor", float, keys.get("partial_rotary_factor", float, partial))
    flags = {
        "position_embedding_type": "rope",
        "rotary_base": rope.whole("rope_theta", keys.whole("rope_theta", 10_000)),
        "rotary_percent": partial,
    }
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    for name in ("rope_type", "type"):
        rope.require(name, "default", "yarn", *([] if latent else ["linear"]))
    if not 0 < partial <= 1 or (partial != 1 and (latent or kind == "yarn")):
        holder = rope if "partial_rotary_factor" in rope.config or kind == "yarn" else keys
        holder.refuse("partial_rotary_factor", f"Megatron cannot rotate {partial} of a head here")
    if kind == "linear":
        flags["rotary_seq_len_interpolation_factor"] = rope.whole("factor")
    if kind == "yarn":
        flags |= _read_yarn(rope, keys.size("max_position_embeddings"), latent)
    rope.refuse_the_rest()
    return flags


def _read_yarn(rope: Keys, context: int, latent: bool) -> dict[str, Any]:
    original = rope.size("original_max_position_embeddings", context)
    scale, all_dims = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    if not (scale if all_dims else scale in (0, 1)):
        rope.refuse("mscale", "implementations disagree on it, unless both it and mscale_all_dim are set")
    flags = {
        "rotary_scaling_factor": rope.get("factor", float, context / original),
        "yarn_beta_fast": rope.get("beta_fast", float, 0) or 32.0,
        "yarn_beta_slow": rope.get("beta_slow", float, 0) or 1.0,
        "mscale": scale or 1.0,
        "mscale_all_dim": all_dims,
    }
    rope.require("truncate", True, *([] if latent else [False]))
    if latent:
        return flags | {"original_max_position_embeddings": original}
    return flags | {
        "position_embedding_type": "yarn",
        "yarn_original_max_position_embeddings": original,
        "yarn_correction_range_round_to_int": rope.get("truncate", bool, True),
    }


def describe(saved: Saved) -> dict[str, Any]:
    """transformers' `rope_parameters`."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(saved["rotary_base"])}
    if saved["multi_latent_attention"]:
        factor, is_yarn = saved["rotary_scaling_factor"], saved["rope_type"] == "yarn"
        saved.refuse_if(not is_yarn and saved["rotary_percent"] != 1, "rotary_percent")
        saved.refuse_if(not is_yarn and factor > 1 and saved["mscale_all_dim"], "mscale_all_dim")
        return rope | (_describe_yarn(saved, "") if is_yarn and factor != 1 else {})
    if saved["position_embedding_type"] == "yarn" and "yarn_mscale" in saved.options:
        truncate = {} if saved["yarn_correction_range_round_to_int"] else {"truncate": False}
        # Megatron's YaRN rotates whole heads, whatever `rotary_percent` says.
        return rope | {"partial_rotary_factor": 1.0} | _describe_yarn(saved, "yarn_") | truncate
    rope["partial_rotary_factor"] = saved["rotary_percent"]
    stretch = saved["seq_len_interpolation_factor"]
    return rope | ({"rope_type": "linear", "factor": float(stretch)} if stretch else {})


def _describe_yarn(saved: Saved, prefix: str) -> dict[str, Any]:
    scale, all_dims = saved[f"{prefix}mscale"], saved[f"{prefix}mscale_all_dim"]
    saved.refuse_if(not (scale if all_dims else scale == 1), f"{prefix}mscale")
    return {
        "rope_type": "yarn",
        "factor": float(saved[f"{prefix}rotary_scaling_factor"]),
        "original_max_position_embeddings": saved[f"{prefix}original_max_position_embeddings"],
        **{name: float(saved[prefix + name]) for name in ("beta_fast", "beta_slow")},
        **({"mscale": float(scale), "mscale_all_dim": float(all_dims)} if scale and all_dims else {}),
    }
