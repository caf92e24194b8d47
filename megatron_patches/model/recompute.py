"""Free a kernel's outputs once they are used, and run the kernel again when the backward pass needs them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_patches.balancing.router_counter import in_backward


class Recomputable(NamedTuple):
    """`fill(*outputs, *inputs)` writes the outputs. The inputs are kept for the backward pass in any case.

    Megatron's `CheckpointWithoutOutput` does the same for any function, but saves and restores the random
    state, and builds a second graph. A kernel that writes in place needs neither.
    """

    fill: Callable[..., None]
    outputs: Sequence[Tensor]
    inputs: Sequence[Any]

    def free_until_gradient_of(self, result: Tensor, config: Any) -> None:
        """`result` is what the outputs' only reader made of them."""
        offloads = config.cpu_offloading or config.fine_grained_activation_offloading  # they read later
        if offloads or not result.requires_grad or in_backward():
            return
        pending = [(self, [output.untyped_storage().nbytes() for output in self.outputs])]
        for output in self.outputs:
            output.untyped_storage().resize_(0)

        @torch.no_grad()
        def refill(_: Tensor) -> None:
            while pending:  # the hook lives as long as the graph, and must let go of the tensors
                (fill, outputs, inputs), sizes = pending.pop()
                for output, size in zip(outputs, sizes, strict=True):
                    output.untyped_storage().resize_(size)
                fill(*outputs, *inputs)

        result.register_hook(refill)
