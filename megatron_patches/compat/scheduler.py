"""Megatron's override of a saved learning-rate schedule."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around


@functools.cache
def keep_parameter_group_settings() -> None:
    """Let `override_opt_param_scheduler` replace the saved schedule, and nothing else.

    After loading, Megatron also sets every parameter group's `max_lr` and `min_lr` to the global ones, which
    undoes `decoupled_lr` and muP, and moves the schedule past skipped steps. It reads the flag again for
    that, so the flag is turned off once the scheduler has it.
    """
    from megatron.training import get_run_config, training

    @around(training, "get_optimizer_param_scheduler", "optimizer")
    def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scheduler = original(*args, **kwargs)
        get_run_config().scheduler.override_opt_param_scheduler = False
        return scheduler
