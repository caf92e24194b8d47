"""`idbal plan`: check a config and a layout for GPUs, and size the job, on any machine."""

from typing import TYPE_CHECKING

from megatron_patches.config import Config
from megatron_patches.hardware import choose_hardware
from megatron_patches.train.adapt import adapt_megatron
from megatron_patches.train.whole_model import quietly

if TYPE_CHECKING:
    from megatron_patches.plan.planner import Plan


def make_plan(
    config: Config, gpus: int, gpu_memory: float, ready: bool = False, image: str | None = None
) -> "Plan":
    """Plan a job, with `gpu_memory` in GiB. After this call, the process can no longer train.

    A job that is `ready` is about to be submitted. It runs in `image`, or else with this Python's packages.
    """
    with quietly():
        adapt_megatron(choose_hardware("cpu"), device="meta")
        from megatron_patches.plan.planner import plan_job

        return plan_job(config, gpus, gpu_memory, ready, image)


def print_plan(
    config: Config, gpus: int, gpu_memory: float, flags: bool, ready: bool = False, image: str | None = None
) -> None:
    plan = make_plan(config, gpus, gpu_memory, ready, image)
    from megatron_patches.plan.text import describe, describe_flags

    print(describe(plan))
    if flags:
        print(describe_flags(plan))
