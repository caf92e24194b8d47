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
    expert = tl.arange(0, PADDED)
    starts = tl.load(offsets + tl.minimum(expert, EXPERTS)).to(tl.int32)
    ends = tl.load(offsets + tl.minimum(expert + 1, EXPERTS)).to(tl.int32)
    cut_tiles(expert, starts, ends, tiles, tile_count, BM)


@triton.jit
def cut_tiles(expert, starts, ends, tiles, tile_count, BM: tl.constexpr):
    """Cut each expert's rows into tiles of (expert, first row, end row), 8 a program. Others are empty."""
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
def multiply_tile(
    source, weight, order, tiles, tile, block, first, end,
    TOPK: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, FORWARD: tl.constexpr, GATHER: tl.constexpr,
    SOURCE_ROW: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One tile of `rows @ weight[expert]`, transposed if FORWARD, with N columns and DEPTH terms.

    With GATHER it reads tokens, and otherwise sorted rows. With both it is the first layer, which has a
    second product, `up`. A name that ends in _ROW is a stride.
    """
    SWIGLU: tl.constexpr = FORWARD and GATHER
    EXACT: tl.constexpr = N % BN == 0 and DEPTH % BK == 0
    expert = tl.load(tiles + 3 * tile).to(tl.int64)
    row = first + tl.arange(0, BM)
    real = row < end
    row = tl.minimum(row, end - 1).to(tl.int64)  # spare rows repeat the last, so loads need no row mask
    place = tl.load(order + row).to(tl.int32)
    column, term = block * BN + tl.arange(0, BN), tl.arange(0, BK)

    left = source + ((place // TOPK).to(tl.int64) if GATHER else row)[:, None] * SOURCE_ROW + term[None, :]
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
    return total, up, row, real, place, column


@triton.jit
def _grouped_product(
    source, weight, out, gate_up, scales, order, tiles,
    TOPK: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, FORWARD: tl.constexpr, GATHER: tl.constexpr,
    SOURCE_ROW: tl.constexpr, OUT_ROW: tl.constexpr, SCALE_ROW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """With GATHER it writes sorted rows, and otherwise each to its place in [T, K].

    The first layer saves `gate_up`, and writes `scale * silu(gate) * up`.
    """
    BLOCKS: tl.constexpr = (N + BN - 1) // BN
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    first, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    if first >= end:
        return
    total, up, row, real, place, column = multiply_tile(
        source, weight, order, tiles, tile, block, first, end,
        TOPK, N, DEPTH, FORWARD, GATHER, SOURCE_ROW, BM, BN, BK,
    )  # fmt: skip
    kind = out.dtype.element_ty
    mask = real[:, None] & (column < N)[None, :]
    if FORWARD and GATHER:
        gates = gate_up + row[:, None] * (2 * N) + column[None, :]
        tl.store(gates, total.to(kind), mask)
        tl.store(gates + N, up.to(kind), mask)
        total = total * tl.sigmoid(total) * up * tl.load(scales + place.to(tl.int64) * SCALE_ROW)[:, None]
    target = out + (row if GATHER else place.to(tl.int64))[:, None] * OUT_ROW + column[None, :]
    tl.store(target, total.to(kind), mask)


@triton.jit
def add_gradient_tile(
    left, right, buffer, order, expert, block, first, end,
    TOPK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, LEFT_BY_TOKEN: tl.constexpr,
    RIGHT_ROW: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """`buffer[expert] += left' @ right` over the expert's rows. One side is by token, the other sorted."""
    COLUMNS: tl.constexpr = (N + BN - 1) // BN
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
        rights = tl.load(right + right_row[:, None] * RIGHT_ROW + n[None, :], real & (n < N)[None, :], 0.0)
        total = tl.dot(tl.trans(lefts), rights, total)
    tl.store(target, total.to(buffer.dtype.element_ty), inside)


@triton.jit
def _add_weight_gradient(
    left, right, buffer, order, offsets,
    TOPK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, LEFT_BY_TOKEN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (M + BM - 1) // BM * ((N + BN - 1) // BN)
    expert, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    first, end = tl.load(offsets + expert).to(tl.int32), tl.load(offsets + expert + 1).to(tl.int32)
    if first >= end:
        return
    add_gradient_tile(
        left, right, buffer, order, expert, block, first, end, TOPK, M, N, LEFT_BY_TOKEN, N, BM, BN, BK
    )


@triton.jit
def _sum_by_token(rows, out, TOPK: tl.constexpr, HIDDEN: tl.constexpr, PADDED: tl.constexpr):
    """Sum over the middle of [T, K, H], twice as fast as torch's `sum`."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    total = tl.zeros((PADDED,), tl.float32)
    for rank in tl.static_range(TOPK):
        total += tl.load(rows + (token * TOPK + rank) * HIDDEN + column, column < HIDDEN, other=0.0)
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)


def empty_tiles(like: Tensor, rows: int, experts: int) -> Tensor:
    """Room for at least as many tiles as any loads need."""
    return like.new_empty((rows // HEIGHT + min(experts, rows), 3), dtype=torch.int32)


class TritonPlan:
    """One micro-batch's tiles, and the launches over them. `Plan` in experts.py describes the methods."""

    def __init__(self, assignments: Assignments, tiles: Tensor | None = None) -> None:
        self.order, self.offsets, self.topk = assignments.order, assignments.offsets, assignments.topk
        self.rows, self.experts = self.order.shape[0], self.offsets.shape[0] - 1
        self.tiles = empty_tiles(self.order, self.rows, self.experts) if tiles is None else tiles
        self.count = self.tiles.shape[0]
        if tiles is None:
            _plan_tiles[(blocks(self.count, 8),)](
                self.offsets, self.tiles, self.count, self.experts, padded(self.experts), HEIGHT
            )

    def forward(self, x_TH: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Any]:
        gate_up, activation = self.activate(x_TH, weights_TK.view(-1), fc1)
        saved = x_TH, weights_TK, gate_up, activation
        return self._to_tokens(activation, fc2, x_TH.shape[1], forward=True), saved

    def backward(self, grad_TH: Tensor, saved: Any, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Tensor, Any]:
        x_TH, weights_TK, gate_up, activation = saved
        grad_AF = self._product(grad_TH, fc2, torch.empty_like(activation), forward=False, gather=True)
        grad_gate_up, grad_weights = swiglu_backward(grad_AF, gate_up, weights_TK, self.order)
        del grad_AF
        factors = (grad_gate_up, x_TH, False), (grad_TH, activation, True)
        return self._to_tokens(grad_gate_up, fc1, x_TH.shape[1], forward=False), grad_weights, factors

    def add_weight_gradient(self, buffer: Tensor, left: Tensor, right: Tensor, left_by_token: bool) -> None:
        (experts, m, n), tile = buffer.shape, self.gradient_tile(left)
        _add_weight_gradient[(experts * blocks(m, tile["BM"]) * blocks(n, tile["BN"]),)](
            left, right, buffer, self.order, self.offsets, self.topk, m, n, left_by_token, **tile
        )

    def gradient_tile(self, like: Tensor) -> dict[str, int]:
        few = self.rows <= FEW_ROWS * self.experts
        rows, columns, depth, warps, stages = FEW_ROWS_TILE if few else MANY_ROWS_TILE
        stages = fitting_stages(like, stages, 2 * depth * (rows + columns))
        return {"BM": rows, "BN": columns, "BK": depth, "num_warps": warps, "num_stages": stages}

    def activate(self, x_TH: Tensor, weights_A: Tensor, fc1: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's output and its weighted activation, sorted by expert."""
        gate_up, activation = (x_TH.new_empty(self.rows, fc1.shape[1] // parts) for parts in (1, 2))
        return gate_up, self._product(x_TH, fc1, activation, True, True, gate_up, weights_A)

    def to_places(self, rows: Tensor, weight: Tensor, out_AH: Tensor, forward: bool) -> Tensor:
        """Multiply sorted rows by their experts' weights, and write each to its place in [T, K]."""
        return self._product(rows, weight, out_AH, forward, gather=False)

    def _to_tokens(self, rows: Tensor, weight: Tensor, hidden: int, forward: bool) -> Tensor:
        """The same, summed by token into [T, hidden]."""
        out = self.to_places(rows, weight, rows.new_empty(self.rows, hidden), forward)
        if self.topk == 1:
            return out
        sums = out.new_empty(self.rows // self.topk, hidden)
        _sum_by_token[(sums.shape[0],)](out, sums, self.topk, hidden, padded(hidden))
        return sums

    def _product(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        forward: bool,
        gather: bool,
        gate_up: Tensor | None = None,
        scales_A: Tensor | None = None,
    ) -> Tensor:
        n = out.shape[1]
        columns = max(16, min(128 if gather else 256, padded(n)))
        strides = x.stride(0), out.stride(0), 1 if scales_A is None else scales_A.stride(0)
        _grouped_product[(self.count * blocks(n, columns),)](
            *(x, weight, out, gate_up, scales_A, self.order, self.tiles),
            *(self.topk, n, x.shape[1], forward, gather, *strides, HEIGHT, columns, DEPTH_STEP),
            num_warps=8,
            num_stages=fitting_stages(x, 3 if gather and not forward else 4, 2 * DEPTH_STEP * (HEIGHT + 256)),
        )
        return out
