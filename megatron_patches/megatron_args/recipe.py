"""Assemble Megatron's flags from our defaults, the hardware, the user's flags, the balancer and the data."""

import re
from pathlib import Path

from megatron_patches.config import Config
from megatron_patches.data.selection import Selection
from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args import (
    async_save,
    balancer_flags,
    batches,
    documents,
    muon,
    stages,
    support,
)
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.runs.folder import CHECKPOINTS

DATA_CACHE = "data-cache"
VOCABULARY_MULTIPLE = 128

_DEFAULTS: Flags = {
    "save_interval": 1000,
    "eval_interval": 1000,
    "eval_iters": 10,
    "split": "99,1,0",
    "moe_router_dtype": "fp32",
    # For the first compile and the largest save. The watchdog finds a hang in a steady step sooner.
    "distributed_timeout_minutes": 60,
    "exit_signal_handler": True,  # SIGTERM saves and stops
    "rerun_mode": "disabled",  # a NaN stops the run at once, with its cause
    # The run folder has checked the schedule's settings; this lets `train_iters` grow on a resume.
    "override_opt_param_scheduler": True,
    "save_tokenizer_assets": False,
    "enable_one_logger": False,
}
_FAMILY_DEFAULTS: Flags = {
    "create_attention_mask_in_dataloader": False,
    # Leaves out Transformer Engine's empty entries, so that the keys are the same with and without it.
    "ckpt_drop_redundant_extra_state": True,
}
#: What a run keeps as it began, if a later release chooses otherwise.
OUR_DEFAULTS = {*_DEFAULTS, *_FAMILY_DEFAULTS, *muon.DEFAULTED, "padded_vocab_size"}
_INTERLEAVING = (
    *("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"),
    "pipeline_model_parallel_layout",
)
DATA_FLAGS = ("data_path", "train_data_path", "data_args_path", "per_split_data_args_path", "mock_data")


def default_flags(architecture: str) -> Flags:
    return _DEFAULTS | ({} if architecture == "megatron" else _FAMILY_DEFAULTS)


def assemble(config: Config, user: Flags, hardware: Hardware, data: Selection) -> Flags:
    support.refuse_flags(config.architecture, user, hardware.transformer_engine)
    user = stages.resolve(user, config.run.dir)
    flags = (
        default_flags(config.architecture)
        | hardware.defaults()
        | async_save.defaults(user, bool(hardware.gpu))
    )
    folder = Path(config.run.dir).absolute()
    flags |= {"save": str(folder / CHECKPOINTS), "data_cache_path": str(folder / DATA_CACHE)}
    if config.kernels == "fused":
        flags["gradient_accumulation_fusion"] = True  # without Apex too
    if user.get("fp16"):
        flags["bf16"] = False
    if hardware.transformer_engine and user.get("add_bias_linear") is not False:
        flags["bias_dropout_fusion"] = False  # its grouped experts refuse this fusion if they have biases
    if user.get("use_checkpoint_opt_param_scheduler"):
        flags["override_opt_param_scheduler"] = False
    if user.get("train_data_path") or user.get("per_split_data_args_path"):
        del flags["split"]
    if parallel_sizes(user).tp > 1:
        # Megatron's MoE needs the first. Small experts are not worth slicing.
        flags |= {"sequence_parallel": True, "expert_tensor_parallel_size": 1}
    if user.get("recompute_granularity") == "full":
        flags |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    interleaved = any(user.get(name) for name in _INTERLEAVING)
    if interleaved and user.get(batches.SCHEDULE):  # Megatron would validate on too few micro-batches
        flags["eval_global_batch_size"] = batches.stages(user)[-1].batch_size
    flags["max_position_embeddings"] = user.get("seq_length")
    flags |= muon.defaults(user, flags["bf16"]) | documents.defaults(user) | user
    if not (flags["bf16"] or flags.get("fp16") or user.get("gdn_kernel_backend")):
        flags["gdn_kernel_backend"] = "torch"  # fla has no fp32 kernel
    for name in ("pretrained_checkpoint", "load"):
        if flags.get(name):
            start = Path(flags[name]).expanduser().absolute()
            flags[name] = str(start / CHECKPOINTS if (start / CHECKPOINTS).is_dir() else start)
    if config.wandb.project:
        # Megatron joins the run that we open, but first makes an id of this name, which wandb checks.
        name = re.sub(r"[^\w.-]", "_", config.wandb.name or folder.name)
        flags |= {"wandb_project": config.wandb.project, "wandb_exp_name": name}
        flags["wandb_save_dir"] = str(folder)
    flags |= balancer_flags.for_training(config, user, flags)
    return documents.checked(flags | _data_flags(data, user), config.architecture)


def _data_flags(data: Selection, user: Flags) -> Flags:
    flags: Flags = {"data_path": data.data_path} if data.data_path else {}
    if data.tokenizer is None:
        return flags
    for name in ("tokenizer_type", "tokenizer_model", "vocab_file", "null_tokenizer_eod_id"):
        if user.get(name) is not None:
            raise UserError(
                f"megatron.{name} does not fit the data: {data.tokenizer_file} comes with it. Remove it."
            )
    size = data.tokenizer["vocab_size"]
    rows = user.get("padded_vocab_size") or user.get("vocab_size") or size
    if rows < size:
        raise UserError(
            f"The tokenizer does not fit the model: {data.tokenizer_file} has {size} tokens, "
            f"the model {rows}."
        )
    multiple = user.get("make_vocab_size_divisible_by") or VOCABULARY_MULTIPLE
    padding = 0 if user.get("pad_vocab_size") is False else -rows % multiple
    # Training needs only the vocabulary's size and its end token. The padding is the same in every layout.
    return flags | {
        "tokenizer_type": "NullTokenizer",
        "vocab_size": size,
        "null_tokenizer_eod_id": data.tokenizer["eod_id"],
        "padded_vocab_size": user.get("padded_vocab_size") or rows + padding,
    }
