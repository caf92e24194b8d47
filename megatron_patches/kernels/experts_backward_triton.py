"""The experts' backward pass under `kernels: fused`, in three launches. The reference is experts_tiled.py.

The activation's backward pass ends the product with fc2, and all weights' gradients share a launch. The
shared expert takes the same kernels, as one expert that every token chooses.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments, indices
from megatron_patches.kernels.backend import blocks, fitting_stages, padded
from megatron_patches.kernels.experts_triton import (
    DEPTH_STEP,
    HEIGHT,
    TritonPlan,
    add_gradient_tile,
    multiply_tile,
)
from megatron_patches.kernels.partial_sums_triton import add_to
from megatron_patches.kernels.swiglu_triton import store_swiglu_gradients

#: A tile of the product with fc2 has at most this many columns.
COLUMNS = 128
#: A program of the gate's gradient has this many columns, and takes this many tokens at a time.
GATE_COLUMNS, GATE_ROWS = tl.constexpr(32), tl.constexpr(128)


def parts(width: int) -> int:
    """A row's scale gets its gradient in this many parts, two from each tile. The reader adds them."""
    return 2 * blocks(width, COLUMNS)


@triton.jit
def sum_parts(numbers, mask, PARTS: tl.constexpr):
    total = tl.load(numbers, mask, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(numbers + part, mask, other=0.0)
    return total


@triton.jit
def gate_logit_gradient(scale_grads, scales, token, mask, PARTS: tl.constexpr):
    scale = tl.load(scales + token, mask, other=0.0)
    return sum_parts(scale_grads + token * PARTS, mask, PARTS) * scale * (1 - scale)


@triton.jit
def _grouped_swiglu_backward(
    grads, fc2, gate_up, scales, out, activation, scale_grads, order, tiles,
    TOPK: tl.constexpr, N: tl.constexpr, HIDDEN: tl.constexpr, SCALE_ROW: tl.constexpr,
    GRAD_ROW: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    first, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    if first >= end:
        return
    grad, _up, row, real, place, _column = multiply_tile(
        grads, fc2, order, tiles, tile, block, first, end, TOPK, N, HIDDEN, False, True, HIDDEN, BM, BN, BK
    )
    scales += place.to(tl.int64) * SCALE_ROW
    scale_grads += place.to(tl.int64) * GRAD_ROW + 2 * block
    halves = tl.split(grad.reshape(BM, 2, BN // 2).permute(0, 2, 1))
    for half in tl.static_range(2):  # the whole tile would not fit the registers
        column = block * BN + half * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        mask, at = real[:, None] & (column < N), row[:, None] * (2 * N) + column
        again = store_swiglu_gradients(
            halves[half], gate_up + at, out + at, scales, scale_grads + half, real, mask, N
        )
        tl.store(activation + row[:, None] * N + column, again.to(out.dtype.element_ty), mask)


@triton.jit
def _add_weight_gradients(
    grad_gate_up, x, grads, activation, scale_grads, scales, fc1, fc2, gate, order, offsets,
    TOPK: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr, X_ROW: tl.constexpr, PARTS: tl.constexpr,
    FC1_END: tl.constexpr, FC2_END: tl.constexpr, BLOCKS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """An expert's programs take the tiles of fc1's buffer, then of fc2's, then of the gate's."""
    expert, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    first, end = tl.load(offsets + expert).to(tl.int32), tl.load(offsets + expert + 1).to(tl.int32)
    if first >= end:
        return
    if block < FC1_END:
        if fc1 is not None:
            add_gradient_tile(
                grad_gate_up, x, fc1, order, expert, block, first, end,
                TOPK, 2 * WIDTH, HIDDEN, False, X_ROW, BM, BN, BK,
            )  # fmt: skip
    elif block < FC2_END:
        if fc2 is not None:
            add_gradient_tile(
                grads, activation, fc2, order, expert, block - FC1_END, first, end,
                TOPK, HIDDEN, WIDTH, True, WIDTH, BM, BN, BK,
            )  # fmt: skip
    elif gate is not None:
        column = (block - FC2_END) * GATE_COLUMNS + tl.arange(0, GATE_COLUMNS)
        total = tl.zeros((GATE_ROWS, GATE_COLUMNS), tl.float32)
        for start in range(first, end, GATE_ROWS):
            token = start + tl.arange(0, GATE_ROWS).to(tl.int64)[:, None]
            inputs = tl.load(x + token * X_ROW + column, (token < end) & (column < HIDDEN), other=0.0)
            total += gate_logit_gradient(scale_grads, scales, token, token < end, PARTS) * inputs
        add_to(gate + column, tl.sum(total, 0), column < HIDDEN)


class FusedPlan(TritonPlan):
    def backward_to_gate_up(
        self, grad_TH: Tensor, fc2: Tensor, gate_up: Tensor, scales_A: Tensor, scale_grads_AP: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of `gate_up`, and the activation again. It fills the scales' gradients, in `parts`."""
        hidden, width = fc2.shape[-2:]
        out, activation = torch.empty_like(gate_up), gate_up.new_empty(self.rows, width)
        columns = max(16, min(COLUMNS, padded(width)))
        _grouped_swiglu_backward[(self.count * blocks(width, columns),)](
            *(grad_TH, fc2, gate_up, scales_A, out, activation, scale_grads_AP, self.order, self.tiles),
            *(self.topk, width, hidden, scales_A.stride(0), scale_grads_AP.stride(0)),
            *(HEIGHT, columns, DEPTH_STEP),
            num_warps=8,
            num_stages=fitting_stages(grad_TH, 3, 2 * DEPTH_STEP * (HEIGHT + columns)),
        )
        return out, activation

    def add_weight_gradients(
        self,
        buffers: Sequence[Tensor | None],
        factors: tuple[Tensor, Tensor, Tensor, Tensor],
        gate_factors: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    ) -> None:
        """Add to the buffers of fc1, fc2 and perhaps the gate. That of a frozen weight is None.

        The factors are the gradient of `gate_up`, the input, the output's gradient and the activation. The
        gate's are its scales' gradients and its scales.
        """
        (fc1, fc2, gate), (_, x_TH, _, activation) = (*buffers, None)[:3], factors
        hidden, width, tile = x_TH.shape[1], activation.shape[1], self.gradient_tile(x_TH)
        fc1_end = (fc1 is not None) * blocks(2 * width, tile["BM"]) * blocks(hidden, tile["BN"])
        fc2_end = fc1_end + (fc2 is not None) * blocks(hidden, tile["BM"]) * blocks(width, tile["BN"])
        if end := fc2_end + (gate is not None) * blocks(hidden, GATE_COLUMNS.value):
            _add_weight_gradients[(self.experts * end,)](
                *(*factors, *gate_factors, fc1, fc2, gate, self.order, self.offsets),
                *(self.topk, width, hidden, x_TH.stride(0), parts(width), fc1_end, fc2_end, end),
                **tile,
            )


@functools.lru_cache(maxsize=32)
def one_expert_plan(tokens: int, device: torch.device) -> FusedPlan:
    """The plan in which every token chooses the only expert."""
    return FusedPlan(Assignments(indices(tokens, device), indices(2, device) * tokens, topk=1))
