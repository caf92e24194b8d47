"""The rows that travel between ranks under `kernels: fused`: packing and sorting. See exchange.py."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments
from megatron_patches.kernels.backend import blocks, padded
from megatron_patches.kernels.experts_triton import HEIGHT, cut_tiles, empty_tiles

#: Both parts of a row start at a multiple of this many elements, so that loads stay vectorised.
ALIGNMENT = 16


class Rows(NamedTuple):
    """Rows of H values, each followed by some fp32 numbers, so that one all-to-all carries both."""

    buffer: Tensor
    hidden: int

    @staticmethod
    def empty(like_TH: Tensor, count: int, numbers: int) -> "Rows":
        hidden, tail = like_TH.shape[1], numbers * 4 // like_TH.element_size()
        return Rows(like_TH.new_empty(count, _aligned(hidden) + _aligned(tail) if tail else hidden), hidden)

    @property
    def values(self) -> Tensor:
        return self.buffer[:, : self.hidden]

    @property
    def numbers(self) -> Tensor:
        """It may have more columns than were asked for."""
        return self.buffer[:, _aligned(self.hidden) :].view(torch.float32)


def _aligned(size: int) -> int:
    return blocks(size, ALIGNMENT) * ALIGNMENT


@triton.jit
def _pack(
    x, weights, places, rows, row_weights, gate_up, gate_weight, scales, activation,
    TOPK: tl.constexpr, HIDDEN: tl.constexpr, PADDED: tl.constexpr,
    ROW: tl.constexpr, WEIGHT_ROW: tl.constexpr, N: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """All that reads one token's row. Either job can be left out.

    It copies the row, and perhaps its weights, to its K sorted rows. And it writes the shared expert's
    `scale * silu(gate) * up`, where the scale is `sigmoid(x @ gate_weight)`, or 1 without a gate.
    """
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(x + token * HIDDEN + lane, lane < HIDDEN, other=0.0)
    if rows is not None:
        for rank in tl.static_range(TOPK):
            row = tl.load(places + token * TOPK + rank)
            tl.store(rows + row * ROW + lane, values, lane < HIDDEN)
            if weights is not None:
                tl.store(row_weights + row * WEIGHT_ROW, tl.load(weights + token * TOPK + rank))
    if gate_up is not None:
        column, scale = tl.arange(0, BN), 1.0
        if gate_weight is not None:
            direction = tl.load(gate_weight + lane, lane < HIDDEN, other=0.0)
            scale = tl.sigmoid(tl.sum(values.to(tl.float32) * direction.to(tl.float32)))
        gate = tl.load(gate_up + token * (2 * N) + column, column < N, other=0.0).to(tl.float32)
        up = tl.load(gate_up + token * (2 * N) + N + column, column < N, other=0.0).to(tl.float32)
        tl.store(scales + token, scale)
        tl.store(activation + token * N + column, scale * tl.sigmoid(gate) * gate * up, column < N)


@triton.jit
def _sort_received(
    counts, order, offsets, tiles, tile_count,
    RANKS: tl.constexpr, LOCAL: tl.constexpr, BR: tl.constexpr, BL: tl.constexpr,
    BLOCK: tl.constexpr, BM: tl.constexpr,
):  # fmt: skip
    """Place one run of rows, those from one rank for one expert. And cut the experts' rows into tiles."""
    run, experts = tl.program_id(0), tl.arange(0, BL)
    runs = tl.arange(0, BR)[:, None] * LOCAL + experts[None, :]
    sizes = tl.load(counts + runs, (runs < RANKS * LOCAL) & (experts < LOCAL)[None, :], other=0).to(tl.int32)
    totals = tl.sum(sizes, 0)
    ends = tl.cumsum(totals, 0)
    if run * 8 < tile_count:
        cut_tiles(experts, ends - totals, ends, tiles, tile_count, BM)
    if run == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + experts, ends, experts < LOCAL)
    if run < RANKS * LOCAL:
        source, size = tl.sum(tl.where(runs < run, sizes, 0)), tl.load(counts + run).to(tl.int32)
        target = tl.sum(tl.where(experts[None, :] < run % LOCAL + (runs < run).to(tl.int32), sizes, 0))
        for done in range(0, size, BLOCK):
            row = done + tl.arange(0, BLOCK)
            tl.store(order + target + row, source + row, row < size)


def pack(
    x_TH: Tensor,
    places_TK: Tensor | None,
    weights_TK: Tensor | None = None,
    gate_up: Tensor | None = None,
    gate_1H: Tensor | None = None,
) -> tuple[Rows | None, Tensor | None, Tensor | None]:
    """With places, the rows to send. With the shared expert's `gate_up`, its activation and scales [T]."""
    (tokens, hidden), width = x_TH.shape, 0 if gate_up is None else gate_up.shape[1] // 2
    rows = buffer = numbers = activation = scales_T = None
    if places_TK is not None:
        rows = Rows.empty(x_TH, places_TK.numel(), weights_TK is not None)
        buffer, numbers = rows.buffer, None if weights_TK is None else rows.numbers
    if gate_up is not None:
        activation, scales_T = (
            gate_up.new_empty(tokens, width),
            gate_up.new_empty(tokens, dtype=torch.float32),
        )
    if rows is not None or gate_up is not None:
        _pack[(tokens,)](
            *(x_TH, weights_TK, places_TK, buffer, numbers, gate_up, gate_1H, scales_T, activation),
            *(0 if places_TK is None else places_TK.shape[1], hidden, padded(hidden)),
            *(0 if tensor is None else tensor.stride(0) for tensor in (buffer, numbers)),
            *(width, padded(width)),
        )
    return rows, activation, scales_T


def sort_received(counts_RL: Tensor, rows: int) -> tuple[Assignments, Tensor]:
    """The rows that arrive, which come by rank and then by expert, sorted by expert; and their tiles."""
    (ranks, local), tiles = counts_RL.shape, empty_tiles(counts_RL, rows, counts_RL.shape[1])
    order_A, offsets = counts_RL.new_empty(rows), counts_RL.new_empty(local + 1)
    _sort_received[(max(ranks * local, blocks(len(tiles), 8)),)](
        counts_RL,
        order_A,
        offsets,
        tiles,
        len(tiles),
        ranks,
        local,
        padded(ranks),
        padded(local),
        256,
        HEIGHT,
    )
    return Assignments(order_A, offsets, topk=1), tiles
