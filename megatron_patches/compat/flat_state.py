"""Keep stock Megatron from loading a flat optimizer state that has our experts' order.

The distributed optimizer saves flat buffers, master weights included, and a load compares only their lengths.
Megatron's experts lie in them one by one and in reverse, and ours as two stacks. So a load would succeed, and
give each expert another's weights.
"""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around

_LENGTHS = "per_bucket_numel_unpadded"
#: Saved after the lengths, so that Megatron's comparison fails and prints it. It is a part of the format.
MARK = (
    "id-balancing v1: this optimizer state has the order of stacked experts. Load it with `idbal train`, or "
    "pass --no-load-optim, or save it with dist_ckpt_optim_fully_reshardable"
)


@functools.cache
def mark_flat_optimizer_state() -> None:
    """For a model with our experts: save the mark, and load a state with it or, as from 0.4.0, without."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @around(DistributedOptimizer, "get_parameter_state_dp_reshardable", "self")
    def marked(original: Callable[..., Any], optimizer: Any) -> Any:
        state = original(optimizer)
        return state | {_LENGTHS: [*state[_LENGTHS], MARK]}

    @around(DistributedOptimizer, "load_parameter_state_from_dp_reshardable", "self", "state_dict")
    def unmarked(original: Callable[..., Any], optimizer: Any, state_dict: Any) -> None:
        if state_dict and _LENGTHS in state_dict:
            state_dict = state_dict | {_LENGTHS: [each for each in state_dict[_LENGTHS] if each != MARK]}
        original(optimizer, state_dict)
