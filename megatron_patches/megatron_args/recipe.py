"""Assemble Megatron's flags from our defaults, the hardware, the user's flags, the balancer and the data."""

import re
from pathlib import Path

from megatron_patches.config import Config
from megatron_patches.data.selection import Selection
from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args import batches, documents
from megatron_patches.megatron_args.balancer_flags import router_settings
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.runs.folder import CHECKPOINTS

DATA_CACHE = "data-cache"
VOCABULARY_MULTIPLE = 128

_DEFAULTS: Flags = {
    "save_interval": 1000,
    "eval_interval": 1000,
    "eval_iters": 10,
    "split": "99,1,0",
    "moe_router_dtype": "fp32",
    "exit_signal_handler": True,  # SIGTERM saves and stops
    "rerun_mode": "disabled",  # a NaN stops the run at once, with its cause
    # The run folder has checked the schedule's settings; this lets `train_iters` grow on a resume.
    "override_opt_param_scheduler": True,
    "save_tokenizer_assets": False,
    "enable_one_logger": False,
}
_QWEN_DEFAULTS: Flags = {
    "create_attention_mask_in_dataloader": False,
    # Leaves out Transformer Engine's empty entries, so that the keys are the same with and without it.
    "ckpt_drop_redundant_extra_state": True,
}
#: Flags that another setting owns, and what to write instead.
_OWNED = {
    "save": "run.dir",
    "wandb_project": "wandb.project",
    "wandb_entity": "wandb.entity",
    "wandb_exp_name": "wandb.name",
    "wandb_save_dir": "run.dir",
    "wandb_run_id": "run.dir",
    "moe_router_bias_update_rate": "balancer.rate",
    "yaml_cfg": "extends",
}
#: Flags that need a forward step or a model other than ours.
_NEED_A_SCRIPT = (
    *("sft", "use_varlen_dataset", "sequence_packing_scheduler"),
    *("dynamic_context_parallel", "hybrid_layer_pattern", "overlap_moe_expert_parallel_comm"),
)
_NOT_IN_QWEN = (
    *("spec", "multi_latent_attention", "enable_mhc_connections", "window_size"),
    *("wide_residual_num_streams", "qk_l2_norm", "use_megatron_fsdp", "use_torch_fsdp2"),
)
_INTERLEAVING = (
    *("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"),
    "pipeline_model_parallel_layout",
)
#: Flags that make Megatron trust sample indices that another tool has built.
_NEED_A_CACHE = ("dataloader_fast_cache_load", "dataloader_defer_npy_index_mmap")
DATA_FLAGS = ("data_path", "train_data_path", "data_args_path", "per_split_data_args_path", "mock_data")


def assemble(config: Config, user: Flags, hardware: Hardware, data: Selection) -> Flags:
    _refuse_flags(config, user)
    flags = _DEFAULTS | hardware.defaults() | ({} if config.architecture == "megatron" else _QWEN_DEFAULTS)
    folder = Path(config.run.dir).absolute()
    flags |= {"save": str(folder / CHECKPOINTS), "data_cache_path": str(folder / DATA_CACHE)}
    if user.get("fp16"):
        flags["bf16"] = False
    if user.get("train_data_path") or user.get("per_split_data_args_path"):
        del flags["split"]
    if (user.get("tensor_model_parallel_size") or 1) > 1:
        # Megatron's MoE needs the first. Small experts are not worth slicing.
        flags |= {"sequence_parallel": True, "expert_tensor_parallel_size": 1}
    if user.get("recompute_granularity") == "full":
        flags |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    interleaved = any(user.get(name) for name in _INTERLEAVING)
    if interleaved and user.get(batches.SCHEDULE):  # Megatron would validate on too few micro-batches
        flags["eval_global_batch_size"] = batches.stages(user)[-1].batch_size
    flags["max_position_embeddings"] = user.get("seq_length")
    flags |= documents.defaults(user) | user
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
    return documents.checked(
        flags | _balancer_flags(config, user) | _data_flags(data, user), config.architecture
    )


def _refuse_flags(config: Config, user: Flags) -> None:
    for name, instead in _OWNED.items():
        if user.get(name) is not None:
            raise UserError(f"megatron.{name} is set for you; use {instead}.")
    for name in _NEED_A_SCRIPT:
        if user.get(name):
            raise UserError(
                f"megatron.{name} needs a training script of your own; run that with `idbal wrap`."
            )
    for name in filter(user.get, _NEED_A_CACHE):
        raise UserError(
            f"megatron.{name} reads sample indices without checking that they fit the data. Remove it: "
            "the job builds them once, and keeps them in megatron.data_cache_path."
        )
    if user.get("dataloader_type") == "external":
        raise UserError("megatron.dataloader_type=external needs a script of your own; use `idbal wrap`.")
    for name in _NOT_IN_QWEN if config.architecture != "megatron" else ():
        if user.get(name):
            raise UserError(
                f"megatron.{name} does not apply to {config.architecture}; add architecture=megatron."
            )


def _balancer_flags(config: Config, user: Flags) -> Flags:
    flags = router_settings(config.balancer)
    for name, needed in flags.items():
        if user.get(name) not in (None, needed, [needed]):
            raise UserError(
                f"megatron.{name}={config.megatron.get(name, user[name])} contradicts balancer "
                f"'{config.balancer.name}', which sets it to {needed}. Remove it; the balancer's own "
                "settings go under 'balancer:'."
            )
    return flags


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
    # Training needs only the vocabulary's size and its end token. The padding is the same in every layout.
    return flags | {
        "tokenizer_type": "NullTokenizer",
        "vocab_size": size,
        "null_tokenizer_eod_id": data.tokenizer["eod_id"],
        "padded_vocab_size": user.get("padded_vocab_size") or rows + -rows % VOCABULARY_MULTIPLE,
    }
