"""Muon's flags: Qwen's recipe as their defaults, and the settings that Muon cannot honour."""

from typing import Any, get_args

from megatron_patches.config.values import choose
from megatron_patches.errors import UserError

#: In each saved parameter group of Muon: the version of the choice of weights, and of their state.
STATE_FORMAT = "split-muon-1"

_RECIPE: dict[str, Any] = {
    "muon_momentum": 0.95,
    "muon_nesterov": True,
    "muon_coefficient_type": "polar_express",
    "muon_num_ns_steps": 8,
    "muon_scale_mode": "spectral",
    "muon_extra_scale_factor": 0.2,
    "moe_router_skip_muon": True,
    "clip_grad": 0.5,
}
#: Every flag that `defaults` may set.
DEFAULTED = {*_RECIPE, "muon_split_qkv_per_head", "muon_split_mla_qkv", "muon_fp32_matmul_prec"}

_LAYER_SHARDED = "belongs to muon_tp_mode=layer_sharded, which cannot split a weight"
_INTERLEAVED = "mixes the rows of gate and up, which Muon must tell apart"
_FSDP = "has a Muon of its own, which cannot split a weight"
#: A flag, the values that Muon takes besides null, and what is wrong with the others.
_LIMITS: tuple[tuple[str, tuple[Any, ...], str], ...] = (
    ("muon_tp_mode", ("duplicated", "distributed", "blockwise", "auto"), "cannot split a weight"),
    ("muon_ns_batch_size", (1,), _LAYER_SHARDED),
    ("muon_concurrent_groups", (True,), _LAYER_SHARDED),
    ("muon_use_syrk", (False,), "needs a newer emerging-optimizers than is published"),
    ("muon_fp32_matmul_prec", ("medium", "high"), "is no precision that torch has"),
    ("muon_scalar_optimizer", ("adam",), "cannot take the gates' rows of a fused projection"),
    ("fp16", (False,), "needs a loss scale, which Megatron's Muon lacks"),
    ("use_mup", (False,), "would give the rows of one fused projection two learning rates"),
    ("use_megatron_fsdp", (False,), _FSDP),
    ("optimizer_cuda_graph", (False,), "would replay one learning rate in every step"),
    ("num_distributed_optimizer_instances", (1,), "leaves a matrix's owner without its whole gradient"),
    ("expert_num_distributed_optimizer_instances", (1,), "leaves an owner without its whole gradient"),
    ("mla_down_proj_fusion", (False,), "has a state that Megatron saves only as flat buffers"),
    ("moe_single_grouped_weight", (False,), "hides the experts' matrices in one weight"),
    ("moe_mlp_glu_interleave_size", (), _INTERLEAVED),
    ("moe_shared_expert_glu_interleave_size", (), _INTERLEAVED),
)


def defaults(user: dict[str, Any], bf16: bool = True) -> dict[str, Any]:
    """The recipe, for a job with these flags of the user's. `bf16` is the machine's default."""
    if user.get("optimizer") != "muon":
        return {}
    splits = user.get("muon_split_qkv") is not False
    return _RECIPE | {
        "muon_split_qkv_per_head": splits,
        "muon_split_mla_qkv": splits and bool(user.get("multi_latent_attention")),
        # `medium` iterates in bf16, which most CPUs only emulate.
        "muon_fp32_matmul_prec": "medium" if user.get("bf16", bf16) else "high",
    }


def refuse_unsupported(given: dict[str, Any]) -> None:
    """Refuse what Megatron would ignore, or notice only after the queue. `given` holds no null."""
    if given.get("optimizer") == "dist_muon":
        raise UserError(
            "megatron.optimizer=dist_muon is deprecated. "
            "Set megatron.optimizer=muon megatron.use_distributed_optimizer=true."
        )
    if given.get("optimizer") == "soap":
        raise UserError("Megatron cannot save the state of megatron.optimizer=soap. Choose adam or muon.")
    if given.get("optimizer") not in ("muon", "adaptive_muon"):
        return
    for name, values, reason in _LIMITS:
        if name in given and given[name] not in values:
            value = str(given[name]).lower()
            raise UserError(
                f"megatron.{name}={value} does not work with Muon: it {reason}. Set megatron.{name}=null."
            )
    if coefficients := given.get("muon_coefficient_type"):
        from emerging_optimizers.orthogonalized_optimizers.muon_utils import NSCoeffT

        known = [known for known in get_args(NSCoeffT) if known != "custom"]  # no flag carries its numbers
        choose(coefficients, known, "megatron.muon_coefficient_type")
