"""Refuse the flags that a job cannot honour, and point out those that surprise, by the table."""

from collections import defaultdict
from typing import Any

from megatron_patches.config import Config
from megatron_patches.config.families import STOCK, families, family_of
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import table
from megatron_patches.megatron_args.flags import Flags, default_of, is_default, with_defaults
from megatron_patches.megatron_args.parallel import parallel_sizes


def refusal(name: str, value: Any, architecture: str, transformer_engine: bool) -> str | None:
    """Why `idbal train` cannot honour this value, or None if it can."""
    row = table.entry(name)
    if value is None or not (row.is_on(value) if row.off else not is_default(name, value)):
        return None
    if row.refuse:
        return row.refuse
    if row.refuse_in_families and architecture != STOCK and name not in family_of(architecture).fixed:
        return f"does not apply to {architecture}; {row.refuse_in_families}"
    if row.library == "transformer_engine" and not transformer_engine:
        return "needs Transformer Engine, which this job does not use"
    return None


def refuse_flags(architecture: str, user: Flags, has_transformer_engine: bool) -> None:
    uses_it = has_transformer_engine and user.get("transformer_impl") != "local"
    for name, needed in family_of(architecture).fixed.items():
        if needed is None and not is_default(name, user.get(name)):
            raise UserError(f"megatron.{name} does not apply to {architecture}. Add megatron.{name}=null.")
        if needed is not None and user.get(name) != needed:
            raise UserError(f"{architecture} needs megatron.{name}={needed}. Remove the other value.")
    for name, value in user.items():
        if reason := refusal(name, value, architecture, uses_it):
            raise UserError(
                f"megatron.{name} {reason}. Remove it, or add megatron.{name}=null; "
                "a run in which release 0.2.0 ignored it resumes that way."
            )
    if user.get("perform_initialization") is False and not (
        user.get("load") or user.get("pretrained_checkpoint")
    ):
        raise UserError("megatron.perform_initialization=false needs megatron.load or pretrained_checkpoint.")
    if not uses_it and (setting := _only_in_te_layers(architecture, user)):
        raise UserError(f"{setting} needs Transformer Engine, which this job does not use.")
    if architecture == "qwen3.8-next" and user.get("gdn_gated_output_norm_fusion"):
        raise UserError(
            "megatron.gdn_gated_output_norm_fusion is for a SiLU gate, and qwen3.8-next has a sigmoid. "
            "Set megatron.gdn_gated_output_norm_fusion=null."
        )
    if user.get("multi_latent_attention") and user.get("position_embedding_type") == "yarn":
        raise UserError(
            "megatron.position_embedding_type=yarn does not apply to multi-latent attention, which takes "
            "YaRN from megatron.rotary_scaling_factor. Set megatron.position_embedding_type=rope."
        )
    is_flat = user.get("use_distributed_optimizer") and not user.get("dist_ckpt_optim_fully_reshardable")
    if user.get("mla_down_proj_fusion") and not (is_flat or user.get("no_save_optim")):
        raise UserError(
            "With megatron.mla_down_proj_fusion, Megatron saves the optimizer's state only as flat buffers. "
            "Set megatron.use_distributed_optimizer=true megatron.dist_ckpt_optim_fully_reshardable=false."
        )
    given = {name: value for name, value in user.items() if value is not None}
    if parallel_sizes(user).cp > 1 and not uses_it:
        if architecture == STOCK and not user.get("spec"):
            raise UserError(
                "Megatron's own attention needs Transformer Engine under context parallelism. "
                f"These architectures do not: {', '.join(families())}."
            )
        for name in table.switched_on(given, stock="attention"):
            raise UserError(f"megatron.{name} needs Transformer Engine under context parallelism.")


def _only_in_te_layers(architecture: str, user: Flags) -> str | None:
    """The settings of a model that Megatron can build from Transformer Engine's layers alone."""
    if architecture == STOCK and (variant := user.get("experimental_attention_variant")):
        return f"megatron.experimental_attention_variant={variant} in architecture=megatron"
    is_latent = architecture == STOCK and user.get("multi_latent_attention")
    if is_latent and user.get("qk_layernorm") and not user.get("q_lora_rank"):
        return "megatron.multi_latent_attention with qk_layernorm and no q_lora_rank in architecture=megatron"
    return None


def notes(config: Config, user: Flags, flags: Flags) -> list[str]:
    """What the job says at its start. An idle flag is not refused: presets set a feature's options too."""
    values = vars(with_defaults(flags)) | {"architecture": config.architecture}
    idle = defaultdict(list)
    for name, value in user.items():
        if value is not None and not is_default(name, value) and table.entry(name).is_idle(values):
            idle[" or ".join(table.entry(name).needs)].append(f"megatron.{name}")
    lines = [f"No effect without {need}: {', '.join(names)}." for need, names in idle.items()]
    if user.get("padded_vocab_size") and user.get("make_vocab_size_divisible_by"):
        lines.append("No effect beside megatron.padded_vocab_size: megatron.make_vocab_size_divisible_by.")
    for name in ("hidden_dropout", "attention_dropout"):
        if user.get(name) is None:
            lines.append(f"megatron.{name} is Megatron's default, {default_of(name)}. Set it to 0 for none.")
    return lines
