"""What vLLM and SGLang need of config.json beyond transformers' keys, and what they would get wrong.

From the model code of vLLM 0.36.0 and SGLang 1.0.1.
"""

from typing import Any

from megatron_patches.model.deepseek_v3.huggingface import LATENT_EPSILON

_FULL = "full_attention"


def extra_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The public checkpoints' older spellings. Without them, SGLang takes defaults for Qwen3-Next."""
    rope = config["rope_parameters"]
    keys = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    keys |= {"rope_scaling": rope} if rope["rope_type"] != "default" else {}
    return keys | ({"full_attention_interval": _interval(config)} if "layer_types" in config else {})


def warnings(config: dict[str, Any], fused_experts: bool) -> list[str]:
    """For each option that a server passes over, so that it would compute another model."""
    kinds, is_latent = config.get("layer_types", []), "kv_lora_rank" in config
    is_regular = all((kind == _FULL) == (n % _interval(config) == 0) for n, kind in enumerate(kinds, 1))
    ignored = {
        ("SGLang", "an irregular layer_types"): not is_regular,
        ("SGLang", "mlp_only_layers"): config.get("mlp_only_layers"),
        ("SGLang", "experts that are stored together, as the imported ones were"): fused_experts,
        ("vLLM", "rope_interleave=false"): is_latent and not config["rope_interleave"],
        ("vLLM or SGLang", "that the latent norms' epsilon is not rms_norm_eps"): (
            is_latent and config["rms_norm_eps"] != LATENT_EPSILON
        ),
    }
    return [
        f"Under {server} this is another model: the server ignores {option}."
        for (server, option), applies in ignored.items()
        if applies
    ]


def _interval(config: dict[str, Any]) -> int:
    return int(config["layer_types"].index(_FULL)) + 1
