"""SwiGLU experts as grouped matrix products in Triton. The reference is in experts.py.

Gathering tokens, the activation and scattering results are fused into the products, and weight
gradients are added straight to Megatron's fp32 buffers. No result depends on scheduling: every
output element has one writer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments
from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd

# What a grouped product does with its result.
_SCATTER, _SWIGLU, _SWIGLU_BACKWARD = (tl.constexpr(mode) for mode in range(3))

#: Columns, depth, warps and stages of each product, by the height of a tile. Tuned on an H100.
PRODUCT_TILES = {
    64: {"up": (64, 64, 4, 4), "down": (128, 64, 4, 3), "act": (64, 64, 4, 4), "input": (128, 64, 4, 4)},
    128: {"up": (128, 64, 8, 4), "down": (256, 64, 8, 3), "act": (128, 64, 8, 4), "input": (256, 64, 8, 3)},
}
#: Rows, columns, depth, warps, stages and mode of a weight gradient, by the height of a tile.
GRADIENT_TILES = {64: (64, 128, 32, 4, 3, 1), 128: (128, 128, 64, 8, 3, 1)}


def tile_height(assignments: int, experts: int) -> int:
    return 64 if assignments <= 96 * experts else 128


@triton.jit
def _plan_tiles(  # type: ignore[no-untyped-def]
    offsets,
    tiles,
    tile_count,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Cut each expert's rows into tiles of (expert, first row, end row). Spare tiles are empty."""
    expert = tl.arange(0, PADDED)
    starts = tl.load(offsets + tl.minimum(expert, EXPERTS)).to(tl.int32)
    ends = tl.load(offsets + tl.minimum(expert + 1, EXPERTS)).to(tl.int32)
    own = tl.cdiv(ends - starts, HEIGHT)
    before = tl.cumsum(own, 0) - own
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    nth = tile[:, None] - before[None, :]
    holds = (nth >= 0) & (nth < own[None, :])
    valid = tile < tile_count
    tl.store(tiles + 3 * tile, tl.sum(tl.where(holds, expert[None, :], 0), 1), valid)
    tl.store(tiles + 3 * tile + 1, tl.sum(tl.where(holds, starts[None, :] + nth * HEIGHT, 0), 1), valid)
    tl.store(tiles + 3 * tile + 2, tl.sum(tl.where(holds, ends[None, :], 0), 1), valid)


@triton.jit
def _load(pointers, mask, EXACT: tl.constexpr):  # type: ignore[no-untyped-def]
    if EXACT:  # noqa: SIM108
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask, other=0.0)
    return values


@triton.jit
def _grouped_product(  # type: ignore[no-untyped-def]
    source, weight, out, saved, scales, scale_grads, order, tiles,
    TOPK: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr, MODE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One tile of `rows @ weight[expert]`, with N columns and DEPTH terms.

    _SWIGLU reads tokens, saves gate and up, and writes `scale * silu(gate) * up`. _SWIGLU_BACKWARD
    reads token gradients and writes those of gate, up and the scale. _SCATTER reads sorted rows and
    writes each to its place in [T, K].
    """
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    EXACT: tl.constexpr = N % BN == 0 and DEPTH % BK == 0
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    first, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    if first >= end:
        return
    expert = tl.load(tiles + 3 * tile).to(tl.int64)
    row = first + tl.arange(0, BM)
    real = row < end
    row = tl.minimum(row, end - 1).to(tl.int64)  # spare rows repeat the last, so loads need no row mask
    place = tl.load(order + row)
    column, term = block * BN + tl.arange(0, BN), tl.arange(0, BK)

    left = source + (row if MODE == _SCATTER else place // TOPK)[:, None] * DEPTH + term[None, :]
    right = weight + expert * (N * DEPTH * (2 if MODE == _SWIGLU else 1))
    if TRANSPOSED:
        right += column[None, :] * DEPTH + term[:, None]
    else:
        right += term[:, None] * N + column[None, :]
    total, second = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for done in range(0, DEPTH, BK):
        inside = term < DEPTH - done
        in_weight = inside[:, None] & (column < N)[None, :]
        rows = _load(left, inside[None, :], EXACT)
        total = tl.dot(rows, _load(right, in_weight, EXACT), total)
        if MODE == _SWIGLU:
            second = tl.dot(rows, _load(right + N * DEPTH, in_weight, EXACT), second)
        left += BK
        right += BK if TRANSPOSED else BK * N

    kind = out.dtype.element_ty
    mask = real[:, None] & (column < N)[None, :]
    gate_at = row[:, None] * (2 * N) + column[None, :]
    if MODE == _SCATTER:
        tl.store(out + place[:, None] * N + column[None, :], total.to(kind), mask)
    elif MODE == _SWIGLU:
        tl.store(saved + gate_at, total.to(kind), mask)
        tl.store(saved + gate_at + N, second.to(kind), mask)
        activation = total * tl.sigmoid(total) * second * tl.load(scales + place)[:, None]
        tl.store(out + row[:, None] * N + column[None, :], activation.to(kind), mask)
    else:
        gate = tl.load(saved + gate_at, mask, other=0.0).to(tl.float32)
        up = tl.load(saved + gate_at + N, mask, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        tl.store(scale_grads + place * BLOCKS + block, tl.sum(total * gate * sigmoid * up, 1), real)
        total *= tl.load(scales + place)[:, None] * sigmoid
        tl.store(out + gate_at, (total * up * (1 + gate * (1 - sigmoid))).to(kind), mask)
        tl.store(out + gate_at + N, (total * gate).to(kind), mask)


@triton.jit
def _add_weight_gradient(  # type: ignore[no-untyped-def]
    left, right, buffer, order, offsets,
    TOPK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, LEFT_BY_TOKEN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, HOW: tl.constexpr,
):  # fmt: skip
    """`buffer[expert] += left' @ right` over the expert's rows. One side is by token, the other sorted."""
    COLUMNS: tl.constexpr = (N + BN - 1) // BN
    BLOCKS: tl.constexpr = (M + BM - 1) // BM * COLUMNS
    expert, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    first, end = tl.load(offsets + expert).to(tl.int32), tl.load(offsets + expert + 1).to(tl.int32)
    if first >= end:
        return
    m, n = block // COLUMNS * BM + tl.arange(0, BM), block % COLUMNS * BN + tl.arange(0, BN)
    target = buffer + expert.to(tl.int64) * (M * N) + m[:, None] * N + n[None, :]
    inside = (m < M)[:, None] & (n < N)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    if HOW == 1:
        total = tl.load(target, inside).to(tl.float32)
    for start in range(first, end, BK):
        row = start + tl.arange(0, BK)
        real = (row < end)[:, None]
        token = (tl.load(order + row, row < end, other=0).to(tl.int32) // TOPK).to(tl.int64)
        left_row, right_row = (token, row.to(tl.int64)) if LEFT_BY_TOKEN else (row.to(tl.int64), token)
        lefts = tl.load(left + left_row[:, None] * M + m[None, :], real & (m < M)[None, :], other=0.0)
        rights = tl.load(right + right_row[:, None] * N + n[None, :], real & (n < N)[None, :], other=0.0)
        total = tl.dot(tl.trans(lefts), rights, total)
    if HOW == 2:
        tl.atomic_add(target, total.to(buffer.dtype.element_ty), inside, sem="relaxed")
    else:
        if HOW == 0:
            total += tl.load(target, inside)
        tl.store(target, total.to(buffer.dtype.element_ty), inside)


class _Plan:
    """One micro-batch's tiles, and the launches over them."""

    def __init__(self, assignments: Assignments, topk: int) -> None:
        self.order, self.offsets = assignments
        self.topk, self.rows, experts = topk, len(self.order), len(self.offsets) - 1
        self.height = tile_height(self.rows, experts)
        count = self.rows // self.height + min(experts, self.rows)  # at least as many as any loads need
        self.tiles = self.order.new_empty((count, 3), dtype=torch.int32)
        padded = triton.next_power_of_2(experts)
        _plan_tiles[(triton.cdiv(count, 8),)](
            self.offsets, self.tiles, count, experts, padded, self.height, 8
        )

    def blocks(self, name: str, columns: int) -> int:
        return triton.cdiv(columns, PRODUCT_TILES[self.height][name][0])

    def product(self, name: str, source: Tensor, weight: Tensor, columns: int, *extras: Tensor) -> Tensor:
        """`extras` are the kernel's `saved`, `scales` and `scale_grads`."""
        mode = {"up": _SWIGLU, "act": _SWIGLU_BACKWARD}.get(name, _SCATTER)
        width, depth, warps, stages = PRODUCT_TILES[self.height][name]
        out = source.new_empty(self.rows, 2 * columns if name == "act" else columns)
        _grouped_product[(len(self.tiles) * self.blocks(name, columns),)](
            *(source, weight, out, *extras, *[None] * (3 - len(extras)), self.order, self.tiles),
            *(self.topk, columns, source.shape[1], name in ("up", "down"), mode, self.height, width, depth),
            num_warps=warps,
            num_stages=stages,
        )
        return out

    def sum_by_token(self, rows_AH: Tensor) -> Tensor:
        return rows_AH if self.topk == 1 else rows_AH.unflatten(0, (-1, self.topk)).sum(1)

    def weight_gradient(self, weight: Tensor, left: Tensor, right: Tensor, left_by_token: bool) -> Tensor:
        buffer, (experts, m, n) = gradient_buffer(weight), weight.shape
        rows, columns, depth, warps, stages, how = GRADIENT_TILES[self.height]
        _add_weight_gradient[(experts * triton.cdiv(m, rows) * triton.cdiv(n, columns),)](
            *(left, right, buffer, self.order, self.offsets),
            *(self.topk, m, n, left_by_token, rows, columns, depth, how),
            num_warps=warps,
            num_stages=stages,
        )
        return hand_to_autograd(weight, buffer)


class TritonExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x_TH: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor, assignments: Assignments
    ) -> Tensor:
        x_TH, weights_TK = x_TH.contiguous(), weights_TK.float().contiguous()
        plan, (_, hidden, width) = _Plan(assignments, weights_TK.shape[1]), fc2.shape
        gate_up = x_TH.new_empty(plan.rows, 2 * width)
        activation = plan.product("up", x_TH, fc1, width, gate_up, weights_TK)
        ctx.save_for_backward(x_TH, weights_TK, gate_up, activation)
        ctx.plan, ctx.weights = plan, (fc1, fc2)
        return plan.sum_by_token(plan.product("down", activation, fc2, hidden))

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> Any:
        x_TH, weights_TK, gate_up, activation = ctx.saved_tensors
        plan, (fc1, fc2), grad_TH = ctx.plan, ctx.weights, grad_TH.contiguous()
        _, hidden, width = fc2.shape
        partial_sums = weights_TK.new_empty(*weights_TK.shape, plan.blocks("act", width))
        grad_gate_up = plan.product("act", grad_TH, fc2, width, gate_up, weights_TK, partial_sums)
        return (
            plan.sum_by_token(plan.product("input", grad_gate_up, fc1, hidden)),
            partial_sums.sum(-1) if ctx.needs_input_grad[1] else None,
            plan.weight_gradient(fc1, grad_gate_up, x_TH, False) if ctx.needs_input_grad[2] else None,
            plan.weight_gradient(fc2, grad_TH, activation, True) if ctx.needs_input_grad[3] else None,
            None,
        )
