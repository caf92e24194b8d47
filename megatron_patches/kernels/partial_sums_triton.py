"""The last step of a small weight's gradient: add up what each program of a kernel has found."""

import itertools

import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd


def add_partial_sums(partials: Tensor, *weights: Tensor) -> list[Tensor]:
    """Add the sum of the rows to the weights' gradients, in one launch and in a fixed order.

    A row holds the flattened weights side by side. Returns what `backward` returns for each.
    """
    buffers = tuple(map(gradient_buffer, weights))
    bounds = (0, *itertools.accumulate(weight.numel() for weight in weights))
    grid = (backend.blocks(bounds[-1], 32),)
    _add_partial_sums[grid](partials, buffers, bounds, *partials.shape, len(weights), ROWS=128, COLUMNS=32)
    return list(map(hand_to_autograd, weights, buffers))


@triton.jit
def _add_partial_sums(
    partials, buffers, bounds, rows, width, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        sums += tl.load(partials + row * width + column, (row < rows) & (column < width), 0.0)
    total = tl.sum(sums, 0)
    for i in tl.static_range(COUNT):
        add_to(buffers[i] + (column - bounds[i]), total, (column >= bounds[i]) & (column < bounds[i + 1]))


@triton.jit
def add_to(pointers, values, mask):
    tl.store(pointers, tl.load(pointers, mask).to(tl.float32) + values, mask)
