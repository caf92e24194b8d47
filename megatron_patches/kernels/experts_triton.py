"""SwiGLU experts as grouped matrix products in Triton. The reference is in experts_tiled.py.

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
from megatron_patches.kernels.backend import blocks, fitting_stages, padded
from megatron_patches.kernels.swiglu_triton import swiglu_backward

# Tile sizes were tuned on an H100, for the Small model at top-3.
HEIGHT, DEPTH_STEP = 128, 64
#: Rows, columns, depth, warps and stages of a weight gradient. With few rows an expert it is bound by
#: the gradient buffer's traffic, and with many by arithmetic.
FEW_ROWS, FEW_ROWS_TILE, MANY_ROWS_TILE = 100, (64, 64, 64, 4, 2), (128, 128, 64, 4, 5)


@triton.jit
def _plan_tiles(offsets, tiles, tile_count, EXPERTS: tl.constexpr, PADDED: tl.constexpr, BM: tl.constexpr):
    """Cut each expert's rows into tiles of (expert, first row, end row). Spare tiles are empty."""
    expert = tl.arange(0, PADDED)
    starts = tl.load(offsets + tl.minimum(expert, EXPERTS)).to(tl.int32)
    ends = tl.load(offsets + tl.minimum(expert + 1, EXPERTS)).to(tl.int32)
    own = tl.cdiv(ends - starts, BM)
    before = tl.cumsum(own, 0) - own
    tile = tl.program_id(0) * 8 + tl.arange(0, 8)
    nth = tile[:, None] - before[None, :]
    holds = (nth >= 0) & (nth < own[None, :])
    valid = tile < tile_count
    tl.store(tiles + 3 * tile, tl.sum(tl.where(holds, expert[None, :], 0), 1), valid)
    tl.store(tiles + 3 * tile + 1, tl.sum(tl.where(holds, starts[None, :] + nth * BM, 0), 1), valid)
    tl.store(tiles + 3 * tile + 2, tl.sum(tl.where(holds, ends[None, :], 0), 1), valid)


@triton.jit
def _load(pointers, mask, EXACT: tl.constexpr):
    return tl.load(pointers) if EXACT else tl.load(pointers, mask, other=0.0)


@triton.jit
def _grouped_product(
    source, weight, out, gate_up, scales, order, tiles,
    TOPK: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, FORWARD: tl.constexpr, GATHER: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One tile of `rows @ weight[expert]`, transposed if FORWARD, with N columns and DEPTH terms.

    With GATHER it reads tokens and writes sorted rows; without, it reads sorted rows and writes each
    to its place in [T, K]. With both it is the first layer: it saves `gate_up`, and writes
    `scale * silu(gate) * up`.
    """
    SWIGLU: tl.constexpr = FORWARD and GATHER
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
    place = tl.load(order + row).to(tl.int32)
    column, term = block * BN + tl.arange(0, BN), tl.arange(0, BK)

    left = source + ((place // TOPK).to(tl.int64) if GATHER else row)[:, None] * DEPTH + term[None, :]
    right = weight + expert * (N * DEPTH * (2 if SWIGLU else 1))
    right += column[None, :] * DEPTH + term[:, None] if FORWARD else term[:, None] * N + column[None, :]
    total, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for done in range(0, DEPTH, BK):
        inside = term < DEPTH - done
        in_weight = inside[:, None] & (column < N)[None, :]
        rows = _load(left, inside[None, :], EXACT)
        total = tl.dot(rows, _load(right, in_weight, EXACT), total)
        if SWIGLU:
            up = tl.dot(rows, _load(right + N * DEPTH, in_weight, EXACT), up)
        left += BK
        right += BK if FORWARD else BK * N

    kind = out.dtype.element_ty
    mask = real[:, None] & (column < N)[None, :]
    if SWIGLU:
        gates = gate_up + row[:, None] * (2 * N) + column[None, :]
        tl.store(gates, total.to(kind), mask)
        tl.store(gates + N, up.to(kind), mask)
        total = total * tl.sigmoid(total) * up * tl.load(scales + place)[:, None]
    tl.store(
        out + (row if GATHER else place.to(tl.int64))[:, None] * N + column[None, :], total.to(kind), mask
    )


@triton.jit
def _add_weight_gradient(
    left, right, buffer, order, offsets,
    TOPK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, LEFT_BY_TOKEN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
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
    total = tl.load(target, inside).to(tl.float32)
    for start in range(first, end, BK):
        row = start + tl.arange(0, BK)
        real = (row < end)[:, None]
        token = (tl.load(order + row, row < end, other=0).to(tl.int32) // TOPK).to(tl.int64)
        left_row, right_row = (token, row.to(tl.int64)) if LEFT_BY_TOKEN else (row.to(tl.int64), token)
        lefts = tl.load(left + left_row[:, None] * M + m[None, :], real & (m < M)[None, :], other=0.0)
        rights = tl.load(right + right_row[:, None] * N + n[None, :], real & (n < N)[None, :], other=0.0)
        total = tl.dot(tl.trans(lefts), rights, total)
    tl.store(target, total.to(buffer.dtype.element_ty), inside)


@triton.jit
def _sum_by_token(rows, out, TOPK: tl.constexpr, HIDDEN: tl.constexpr, PADDED: tl.constexpr):
    """Sum over the middle of [T, K, H], twice as fast as torch's `sum`."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    total = tl.zeros((PADDED,), tl.float32)
    for rank in tl.static_range(TOPK):
        total += tl.load(rows + (token * TOPK + rank) * HIDDEN + column, column < HIDDEN, other=0.0)
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)


class TritonPlan:
    """One micro-batch's tiles, and the launches over them. `Plan` in experts.py describes the methods."""

    def __init__(self, assignments: Assignments, recompute_activation: bool) -> None:
        self.order, self.offsets, self.topk = assignments.order, assignments.offsets, assignments.topk
        self.rows, experts = self.order.shape[0], self.offsets.shape[0] - 1
        self.recompute_activation = recompute_activation
        self.count = self.rows // HEIGHT + min(experts, self.rows)  # at least as many as any loads need
        self.tiles = self.order.new_empty((self.count, 3), dtype=torch.int32)
        _plan_tiles[(blocks(self.count, 8),)](
            self.offsets, self.tiles, self.count, experts, padded(experts), HEIGHT
        )

    def forward(self, x_TH: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Any]:
        _, hidden, width = fc2.shape
        gate_up = x_TH.new_empty(self.rows, 2 * width)
        activation = self._from_tokens(x_TH, fc1, width, gate_up, weights_TK)
        saved = x_TH, weights_TK, gate_up, None if self.recompute_activation else activation
        return self._to_tokens(activation, fc2, hidden, forward=True), saved

    def backward(self, grad_TH: Tensor, saved: Any, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Tensor, Any]:
        (x_TH, weights_TK, gate_up, activation), (_, hidden, width) = saved, fc2.shape
        grad_gate_up, grad_weights, activation = swiglu_backward(
            self._from_tokens(grad_TH, fc2, width), gate_up, weights_TK, self.order, activation
        )
        factors = (grad_gate_up, x_TH, False), (grad_TH, activation, True)
        return self._to_tokens(grad_gate_up, fc1, hidden, forward=False), grad_weights, factors

    def add_weight_gradient(self, buffer: Tensor, left: Tensor, right: Tensor, left_by_token: bool) -> None:
        experts, m, n = buffer.shape
        few = self.rows <= FEW_ROWS * experts
        rows, columns, depth, warps, stages = FEW_ROWS_TILE if few else MANY_ROWS_TILE
        _add_weight_gradient[(experts * blocks(m, rows) * blocks(n, columns),)](
            *(left, right, buffer, self.order, self.offsets),
            *(self.topk, m, n, left_by_token, rows, columns, depth),
            num_warps=warps,
            num_stages=fitting_stages(left, stages, 2 * depth * (rows + columns)),
        )

    def _from_tokens(
        self, x: Tensor, weight: Tensor, width: int, gate_up: Any = None, scales: Any = None
    ) -> Tensor:
        """Multiply tokens by their experts' weights, into [A, width], sorted by expert."""
        return self._product(x, weight, gate_up, scales, width, gate_up is not None, True, 128)

    def _to_tokens(self, rows: Tensor, weight: Tensor, hidden: int, forward: bool) -> Tensor:
        """Multiply sorted rows by their experts' weights, and sum them by token into [T, hidden]."""
        out = self._product(rows, weight, None, None, hidden, forward, False, 256)
        if self.topk == 1:
            return out
        sums = out.new_empty(self.rows // self.topk, hidden)
        _sum_by_token[(sums.shape[0],)](out, sums, self.topk, hidden, padded(hidden))
        return sums

    def _product(
        self,
        x: Tensor,
        weight: Tensor,
        gate_up: Any,
        scales: Any,
        n: int,
        forward: bool,
        gather: bool,
        most: int,
    ) -> Tensor:
        out, columns = x.new_empty(self.rows, n), max(16, min(most, padded(n)))
        _grouped_product[(self.count * blocks(n, columns),)](
            *(x, weight, out, gate_up, scales, self.order, self.tiles),
            *(self.topk, n, x.shape[1], forward, gather, HEIGHT, columns, DEPTH_STEP),
            num_warps=8,
            num_stages=fitting_stages(x, 3 if gather and not forward else 4, 2 * DEPTH_STEP * (HEIGHT + 256)),
        )
        return out
