"""The flags of the check's jobs: the user's own for a few steps, and a shrunk model in the same layout."""

import math
from collections import Counter
from pathlib import Path

from megatron_patches.check.real_model import LAST_STEP
from megatron_patches.checkpoint import find, retention
from megatron_patches.megatron_args import batches, table
from megatron_patches.megatron_args.batches import SCHEDULE
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.megatron_args.recipe import DATA_FLAGS
from megatron_patches.megatron_args.router_flags import BIAS, INHERITED
from megatron_patches.runs.folder import CHECKPOINTS
from megatron_patches.train.job import Job, start_step

#: The shrunk model's largest sizes. Heads, head sizes, experts and top-K stay, as they select the kernels.
WIDTHS = {
    "hidden_size": 256,
    "ffn_hidden_size": 256,
    "moe_ffn_hidden_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "padded_vocab_size": 16_384,
    "seq_length": 512,
}
_START = (
    *("load", "pretrained_checkpoint", "ckpt_step", "finetune", "no_load_optim", "no_load_rng"),
    *("override_ckpt_iteration", "use_checkpoint_args", "perform_initialization"),
)
#: They would end the job early, pass over its steps, or tell a service of it.
_LEFT_OUT = (
    "exit_interval",
    "exit_duration_in_mins",
    "iterations_to_skip",
    "enable_one_logger",
    "otel_enabled",
)
#: They are about the real data, or the run's length.
_NOT_FOR_SHRUNK = (
    *(*DATA_FLAGS, "valid_data_path", "test_data_path", "per_dataset_sequences_path", "data_cache_path"),
    *("tokenizer_model", "vocab_file", "merge_file", "metadata_path", "fim_data", "logits_load_directory"),
    *("full_validation", "multiple_validation_sets", "validation_set_names", "eval_global_batch_size"),
    *("eval_micro_batch_size", SCHEDULE, "train_samples", "phase_transition_iterations", "max_steps"),
    *("step_lr_rescale_schedule", "step_lr_rescale_warmup_samples", "decoupled_lr", "decoupled_min_lr"),
    *("save_retain_interval", "async_save", "no_save_rng", "use_checkpoint_opt_param_scheduler"),
)
_BY_LAYER = ("linear_attention_freq", "moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")
_COUNTED_LAYERS = ("recompute_num_layers", "cpu_offloading_num_layers", "first_last_layers_bf16")


def remaining(job: Job) -> dict[str, int]:
    """The steps, tokens, saves and validations after the run's last checkpoint, and the checkpoints kept."""
    args, flags = job.args, vars(job.args)
    first, last = start_step(job.config, job.resolved_flags()), batches.total_steps(flags)
    first, done = min(first, last), 0
    for stage in batches.stages(flags | {"train_iters": first, "train_samples": None}):
        done += stage.steps * stage.batch_size

    def multiples(interval: int | None, after: int = first) -> int:
        return max(0, last // interval - after // interval) if interval else 0

    saves = multiples(args.save_interval) + (first < last and last % (args.save_interval or last + 1) != 0)
    validations = multiples(args.eval_interval, max(first, (args.start_eval_at_iter or 0) - 1)) + 1
    tokens = (batches.total_samples(flags) - done) * args.seq_length
    return {
        "steps": last - first,
        "tokens": tokens,
        "saves": saves,
        "validations": validations,
        "checkpoints": retention.most_on_disk(first, last, args.save_interval, args.save_retain_interval),
    }


def real(job: Job) -> Flags:
    """The user's flags, at the batch size that most of the run has, and with enough steps for the check."""
    user, run = job.resolved_flags(), Path(job.config.run.dir)
    flags = _without(user, *_LEFT_OUT) | _routing(job)
    sources = [Path(user[name]).expanduser() for name in ("load", "pretrained_checkpoint") if user.get(name)]
    if find.announced(run / CHECKPOINTS) and not all(source.exists() for source in sources):
        flags = _without(flags, *_START)  # a run that has saved no longer needs what it started from
    if Path(flags.get("data_cache_path") or run).expanduser().resolve().is_relative_to(run.resolve()):
        flags = _without(flags, "data_cache_path")
    if job.args.fp16:  # from Megatron's 2**32, the scale would fall for longer than the check runs
        flags["initial_loss_scale"] = min(job.args.initial_loss_scale, 1024)
    samples: Counter[int] = Counter()
    for stage in batches.stages(vars(job.args)):
        samples[stage.batch_size] += stage.steps * stage.batch_size
    batch = samples.most_common(1)[0][0]
    if flags.pop(SCHEDULE, None):
        flags["global_batch_size"] = batch
    last = start_step(job.config.in_folder(run / "new"), flags) + LAST_STEP
    if min(job.args.phase_transition_iterations or [math.inf]) <= last:
        flags = _without(flags, "phase_transition_iterations")
    length, needed = (
        ("train_samples", (last + 1) * batch) if flags.get("train_samples") else ("train_iters", last + 1)
    )
    # With an end, the job asks only for the room of its own checkpoint.
    return flags | {length: max(flags[length], needed), "exit_interval": last}


def shrunk(job: Job) -> Flags:
    """A narrow model that takes two steps on made-up tokens, with all that chooses a kernel or a layout."""
    args, user = job.args, job.resolved_flags()
    sizes = parallel_sizes(vars(args))
    schedule = (name for name in table.entries() if name.startswith(("lr_", "min_lr")))
    flags = _without(user, *_START, *_LEFT_OUT, *_NOT_FOR_SHRUNK, *schedule) | _routing(job)
    for name, most in WIDTHS.items():
        multiple = sizes.tp * 2 * sizes.cp if name == "seq_length" else math.lcm(sizes.tp, sizes.etp)
        # Megatron learns the size of a plain data set's vocabulary later, from the tokenizer.
        if width := getattr(args, name) or (name == "padded_vocab_size" and most):
            flags[name] = min(width, math.ceil(most / multiple) * multiple)
    patterns = [getattr(args, name) or 1 for name in _BY_LAYER]
    has_own_depth = sizes.pp > 1 or any(map(user.get, _COUNTED_LAYERS))
    if not has_own_depth and all(isinstance(period, int) for period in patterns):
        flags["num_layers"] = min(args.num_layers, max(2, math.lcm(*patterns)))
    micro_batch = min(args.micro_batch_size, 2)
    micro_batches = max(2, args.microbatch_group_size_per_vp_stage or sizes.pp)
    has_pads = args.null_tokenizer_pad_id != -1
    return flags | {
        "kv_channels": args.kv_channels,
        # Logits as wide as the real model's.
        "init_method_std": args.init_method_std * math.sqrt(args.hidden_size / flags["hidden_size"]),
        # A residual that is large beside each layer's output keeps rounding errors from growing with depth.
        "embedding_init_method_std": 1.0,
        "micro_batch_size": micro_batch,
        "global_batch_size": micro_batch * micro_batches * args.data_parallel_size,
        "tokenizer_type": "NullTokenizer",
        "vocab_size": flags["padded_vocab_size"],
        "null_tokenizer_eod_id": 0,
        "null_tokenizer_pad_id": 1 if has_pads else None,
        "split": "100,0,0",
        "eval_iters": 0,
        "num_workers": 0,
        "train_iters": 3,
        # One step moves every weight that starts at zero, where it would hide a wrong kernel.
        "lr": 1e-3,
        "lr_decay_style": "constant",
        "loss_scale": 256 if args.fp16 else None,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "save_interval": 1,
        "exit_interval": 2,
        "no_save_optim": True,
        "gdn_kernel_backend": args.gdn_kernel_backend,
    }


def _routing(job: Job) -> Flags:
    """The router flags, which the job may have from a checkpoint that a variant does not load."""
    return {name: job.flags[name] for name in INHERITED if name in job.flags and name != BIAS}


def _without(flags: Flags, *names: str) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}
