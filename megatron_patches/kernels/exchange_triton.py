"""Packing, sorting and summing the rows that travel between ranks. The references are in exchange.py."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments
from megatron_patches.kernels.backend import padded


@triton.jit
def _pack(
    x,
    weights,
    order,
    rows,
    row_weights,
    places,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Copy one assignment's token to its sorted row. With `weights`, also its weight, and note the row."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    assignment = tl.load(order + row)
    values = tl.load(x + assignment // TOPK * HIDDEN + column, column < HIDDEN)
    tl.store(rows + row * HIDDEN + column, values, column < HIDDEN)
    if weights is not None:
        tl.store(row_weights + row, tl.load(weights + assignment))
        tl.store(places + assignment, row)


@triton.jit
def _combine(
    rows,
    places,
    plus,
    numbers,
    out,
    out_numbers,
    TOPK: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Sum one token's K rows and its row of `plus`. With `numbers`, also fetch its K of those."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    total = tl.zeros((PADDED,), tl.float32)
    if plus is not None:
        total += tl.load(plus + token * HIDDEN + column, column < HIDDEN, other=0.0)
    for rank in tl.static_range(TOPK):
        row = tl.load(places + token * TOPK + rank)
        total += tl.load(rows + row * HIDDEN + column, column < HIDDEN, other=0.0)
        if numbers is not None:
            tl.store(out_numbers + token * TOPK + rank, tl.load(numbers + row))
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)


@triton.jit
def _sort_received(
    counts, order, offsets, RUNS: tl.constexpr, LOCAL: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
):
    """Place one run of rows, those from one rank for one expert, after the runs that sort before it."""
    run, other = tl.program_id(0), tl.arange(0, PADDED)
    expert, sizes = run % LOCAL, tl.load(counts + other, other < RUNS, other=0).to(tl.int32)
    source = tl.sum(tl.where(other < run, sizes, 0))
    before = (other % LOCAL < expert) | ((other % LOCAL == expert) & (other < run))
    target, size = tl.sum(tl.where(before, sizes, 0)), tl.load(counts + run).to(tl.int32)
    for done in range(0, size, BLOCK):
        row = done + tl.arange(0, BLOCK)
        tl.store(order + target + row, source + row, row < size)
    tl.store(offsets + expert, target, run < LOCAL)
    tl.store(offsets + LOCAL, target + size, run == RUNS - 1)


def pack(x_TH: Tensor, weights_TK: Tensor | None, order_A: Tensor, place_TK: Tensor) -> list[Tensor]:
    """The rows [A, H]. With weights also theirs, [A, 1], and it fills `place_TK`."""
    count, hidden = len(order_A), x_TH.shape[1]
    rows, weights_A1 = (
        x_TH.new_empty(count, hidden),
        None if weights_TK is None else weights_TK.new_empty(count, 1),
    )
    _pack[(count,)](
        x_TH, weights_TK, order_A, rows, weights_A1, place_TK, place_TK.shape[1], hidden, padded(hidden)
    )
    return [rows] if weights_A1 is None else [rows, weights_A1]


def combine(
    rows_AH: Tensor, place_TK: Tensor, plus_TH: Tensor | None, numbers_A1: Tensor | None = None
) -> list[Tensor]:
    (tokens, topk), hidden = place_TK.shape, rows_AH.shape[1]
    out = rows_AH.new_empty(tokens, hidden)
    numbers_TK = None if numbers_A1 is None else numbers_A1.new_empty(tokens, topk)
    _combine[(tokens,)](rows_AH, place_TK, plus_TH, numbers_A1, out, numbers_TK, topk, hidden, padded(hidden))
    return [out] if numbers_TK is None else [out, numbers_TK]


def sort_received(counts_RL: Tensor, rows: int) -> Assignments:
    runs, local = counts_RL.numel(), counts_RL.shape[1]
    order_A, offsets = counts_RL.new_empty(rows), counts_RL.new_empty(local + 1)
    _sort_received[(runs,)](counts_RL, order_A, offsets, runs, local, padded(runs), 256)
    return Assignments(order_A, offsets, topk=1)
