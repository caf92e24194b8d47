"""A plan as the text that `idbal plan` prints."""

import shlex

from megatron_patches.checkpoint.retention import most_on_disk
from megatron_patches.megatron_args import batches
from megatron_patches.megatron_args.flags import command_line
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.megatron_args.param_memory import GIB
from megatron_patches.plan.planner import Plan


def describe(plan: Plan) -> str:
    flags, param_count, memory = plan.flags, plan.param_count, plan.memory
    tp, pp, cp, ep, _ = parallel_sizes(flags)
    replicas, length = plan.gpus // (tp * pp * cp), flags["seq_length"]
    at_once = flags["micro_batch_size"] * replicas
    stages = batches.stages(flags | {"global_batch_size": flags.get("global_batch_size") or at_once})
    steps = sum(stage.steps for stage in stages)
    tokens = sum(stage.steps * stage.batch_size for stage in stages) * length
    sizes = ", then ".join(f"{stage.steps:,} steps of {stage.batch_size:,}" for stage in stages)
    counts = ", then ".join(
        f"{stage.batch_size // at_once:,}" for stage in stages if stage.batch_size >= at_once
    )
    kept = most_on_disk(0, steps, flags.get("save_interval"), flags.get("save_retain_interval"))
    parts = ("weights", "gradients", "optimizer", "activations")
    rows = {
        "Parameters": f"{_count(param_count.backbone.total)} total, "
        f"{_count(param_count.active(param_count.backbone))} active, without MTP",
        "MTP": f"{_count(param_count.mtp.total)} total, {_count(param_count.active(param_count.mtp))} active"
        if param_count.mtp.total
        else "none",
        "Tokens": f"{_count(tokens)}: {sizes} sequences of {length:,}",
        **({"Data": f"\n{'':18}".join(plan.epochs)} if plan.epochs else {}),
        "Layout": f"data {replicas} x tensor {tp} x pipeline {pp} x context {cp}; experts over {ep}",
        "Micro-batches": f"{counts} a step on each GPU, of {flags['micro_batch_size']} sequence(s)",
        "Memory per GPU": f"about {_size(memory.total)} of {_size(plan.gpu_bytes)}"
        + (f", on the fullest stage ({memory.stage + 1} of {pp})" if pp > 1 else ""),
        "": ", ".join(f"{part} {_size(getattr(memory, part))}" for part in parts),
        "Checkpoint": f"about {_size(plan.checkpoint_bytes)}; "
        f"at most {kept} on disk, {_size(kept * plan.checkpoint_bytes)}",
    }
    title = f"{plan.config.experiment} fits on {plan.gpus} GPU(s), with balancer {plan.config.balancer.name}."
    return "\n".join([title, *(f"  {name:<16}{text}" for name, text in rows.items()), *plan.notes])


def describe_flags(plan: Plan) -> str:
    arguments = [shlex.join(command_line({name: value})) for name, value in plan.flags.items()]
    title = "Megatron's flags, on GPUs with Transformer Engine, Apex and fla:"
    return "\n".join(["", title, *sorted(filter(None, arguments))])


def _count(number: float) -> str:
    unit, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M")) if number >= pair[0]), (1e3, "K"))
    return f"{number / unit:,.{3 if number < 10 * unit else 2}f}{suffix}"


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / (1 << 20):,.1f} MiB"
