"""Megatron's way to pass over the batches of `iterations_to_skip`."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around


@functools.cache
def skip_steps_in_every_layout() -> None:
    """Skip a step by advancing whichever data loaders this rank has.

    Megatron reads on the first tensor rank of every stage. That fails on a stage without a loader and on
    an interleaved one, which has a list of them, and it leaves the loaders of other tensor ranks behind.
    """
    from megatron.core.num_microbatches_calculator import get_num_microbatches
    from megatron.core.rerun_state_machine import get_rerun_state_machine
    from megatron.training import training

    @around(training, "dummy_train_step", "data_iterator")
    def skip(original: Callable[..., Any], data_iterator: Any) -> None:
        loaders = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        while get_rerun_state_machine().should_run_forward_backward(data_iterator):
            for loader in filter(None, loaders * get_num_microbatches()):
                next(loader)
