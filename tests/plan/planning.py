"""Run `idbal plan`'s code in a process of its own, which it needs."""

from megatron_patches.config import load_config
from megatron_patches.errors import UserError
from tests.support.ranks import on_ranks


def plan(config, *overrides, gpus=64, memory=79.0, **options):
    """A summary of the plan, or the refusal's text."""
    return on_ranks(_plan, config, overrides, gpus, memory, options).ok().results[0]


def _plan(name, overrides, gpus, memory, options):
    import resource

    from megatron_patches.plan import make_plan

    try:
        made = make_plan(load_config(name, overrides), gpus, memory, **options)
    except UserError as error:
        return str(error)
    from megatron_patches.plan.memory import split_layers
    from megatron_patches.plan.text import describe, describe_flags

    param_count = made.param_count
    return {
        "total": param_count.backbone.total,
        "active": param_count.active(param_count.backbone),
        "mtp": param_count.mtp.total,
        "memory": vars(made.memory),
        "checkpoint": made.checkpoint_bytes,
        "stages": [[len(chunk) for chunk in stage] for stage in split_layers(param_count, made.flags)],
        "text": describe(made),
        "flags": describe_flags(made).splitlines()[2:],
        "resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
