"""Sum each token's rows under `kernels: fused`. In the backward pass the same launch ends the MoE layer.

It adds the input's gradient from the shared expert's gate and from the router, and the router's own
gradient. The references are in exchange.py, shared_expert.py and routing.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments
from megatron_patches.kernels.backend import blocks, padded
from megatron_patches.kernels.exchange_triton import Rows
from megatron_patches.kernels.experts_backward_triton import gate_logit_gradient, sum_parts
from megatron_patches.kernels.partial_sums_triton import add_to

#: A program of the router's gradient takes this many of an expert's tokens at a time, in so many columns.
ROUTER_ROWS, ROUTER_COLUMNS = 16, 256


class Gate(NamedTuple):
    """The shared expert's gate: its scales' gradients [T, parts], its scales [T] and its weight [1, H]."""

    scale_grads: Tensor
    scales: Tensor
    weight: Tensor


class Router(NamedTuple):
    """`TritonRoute`'s input, scores [T, K], choices [T, K], weight, and gradient buffer unless frozen."""

    x: Tensor | None
    scores: Tensor
    experts: Tensor
    weight: Tensor
    buffer: Tensor | None
    softmax: bool


@triton.jit
def _row(places, assignment, mask):
    """Rows that have not travelled lie in the order of [T, K]."""
    return assignment if places is None else tl.load(places + assignment, mask, other=0)


@triton.jit
def _sum_rows(
    rows, places, plus, token, column, TOPK: tl.constexpr, HIDDEN: tl.constexpr, ROW: tl.constexpr
):  # fmt: skip
    total = tl.zeros(column.shape, tl.float32)
    if plus is not None:
        total += tl.load(plus + token * HIDDEN + column, column < HIDDEN, other=0.0)
    for rank in tl.static_range(TOPK):
        row = _row(places, token * TOPK + rank, token >= 0)
        total += tl.load(rows + row * ROW + column, column < HIDDEN, other=0.0)
    return total


@triton.jit
def _combine(rows, places, plus, out, TOPK: tl.constexpr, HIDDEN: tl.constexpr, PADDED: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    total = _sum_rows(rows, places, plus, token, column, TOPK, HIDDEN, HIDDEN)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


@triton.jit
def _routing_gradients(
    numbers, places, scores, at, mask,
    SOFTMAX: tl.constexpr, TOPK: tl.constexpr, PARTS: tl.constexpr, NUMBER_ROW: tl.constexpr,
):  # fmt: skip
    """The gradients of the weights at `at` [tokens, slots], or with `scores` those of their logits."""
    grad = sum_parts(numbers + _row(places, at, mask) * NUMBER_ROW, mask, PARTS)
    if scores is not None:
        score = tl.load(scores + at, mask, other=0.0)
        if TOPK > 1 or SOFTMAX:
            divisor = tl.sum(score, 1)[:, None] + 1e-20
            grad = (grad - tl.sum(grad * score, 1)[:, None] / divisor) / divisor
        grad *= score if SOFTMAX else score * (1 - score)
    return grad


@triton.jit
def _combine_backward(
    rows, numbers, places, plus, out, weight_grads, scale_grads, scales, gate,
    x, scores, experts, router, buffer, SOFTMAX: tl.constexpr, order, offsets,
    TOPK: tl.constexpr, SLOTS: tl.constexpr, HIDDEN: tl.constexpr, PADDED: tl.constexpr,
    ROW: tl.constexpr, NUMBER_ROW: tl.constexpr, PARTS: tl.constexpr, GATE_PARTS: tl.constexpr,
    ROUTER_PROGRAMS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """The first programs take some columns of an expert's row of the router, and each other one a token."""
    slot = tl.arange(0, SLOTS)[None, :]
    if tl.program_id(0) >= ROUTER_PROGRAMS:
        token, column = (tl.program_id(0) - ROUTER_PROGRAMS).to(tl.int64), tl.arange(0, PADDED)
        total, at = _sum_rows(rows, places, plus, token, column, TOPK, HIDDEN, ROW), token * TOPK + slot
        if gate is not None:
            direction = tl.load(gate + column, column < HIDDEN, other=0.0).to(tl.float32)
            total += gate_logit_gradient(scale_grads, scales, token, token >= 0, GATE_PARTS) * direction
        grad = _routing_gradients(numbers, places, scores, at, slot < TOPK, SOFTMAX, TOPK, PARTS, NUMBER_ROW)
        if router is None:
            tl.store(weight_grads + at, grad, slot < TOPK)
        else:
            for rank in tl.static_range(TOPK):
                chosen = router + tl.load(experts + token * TOPK + rank) * HIDDEN + column
                total += tl.sum(tl.where(slot == rank, grad, 0.0)) * tl.load(chosen, column < HIDDEN, 0.0)
        tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
    elif buffer is not None:
        _add_router_row(
            numbers, places, x, scores, buffer, order, offsets, slot,
            SOFTMAX, TOPK, HIDDEN, NUMBER_ROW, PARTS, BM, BN,
        )  # fmt: skip


@triton.jit
def _add_router_row(
    numbers, places, x, scores, buffer, order, offsets, slot,
    SOFTMAX: tl.constexpr, TOPK: tl.constexpr, HIDDEN: tl.constexpr,
    NUMBER_ROW: tl.constexpr, PARTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Summed over the expert's tokens in order: no atomics, so the result is repeatable."""
    BLOCKS: tl.constexpr = (HIDDEN + BN - 1) // BN
    expert, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BN + tl.arange(0, BN)
    end, total = tl.load(offsets + expert + 1).to(tl.int32), tl.zeros((BM, BN), tl.float32)
    for start in range(tl.load(offsets + expert).to(tl.int32), end, BM):
        row = start + tl.arange(0, BM)[:, None]
        assignment = tl.load(order + row, row < end, other=0).to(tl.int32)
        token = (assignment // TOPK).to(tl.int64)
        at, mask = token * TOPK + slot, (row < end) & (slot < TOPK)
        grad = _routing_gradients(numbers, places, scores, at, mask, SOFTMAX, TOPK, PARTS, NUMBER_ROW)
        inputs = tl.load(x + token * HIDDEN + column, (row < end) & (column < HIDDEN), other=0.0)
        total += tl.sum(tl.where(at == assignment, grad, 0.0), 1)[:, None] * inputs
    add_to(buffer + expert.to(tl.int64) * HIDDEN + column, tl.sum(total, 0), column < HIDDEN)


def combine(rows_AH: Tensor, places_TK: Tensor | None, topk: int, plus_TH: Tensor | None) -> Tensor:
    """Each token's sum of its K rows, and of its row of `plus_TH`."""
    if topk == 1 and places_TK is None and plus_TH is None:
        return rows_AH
    tokens, hidden = len(rows_AH) // topk, rows_AH.shape[1]
    out = rows_AH.new_empty(tokens, hidden)
    _combine[(tokens,)](rows_AH, places_TK, plus_TH, out, topk, hidden, padded(hidden))
    return out


def combine_backward(
    rows: Rows,
    parts: int,
    places_TK: Tensor | None,
    assignments: Assignments,
    plus_TH: Tensor | None,
    gate: Gate | None,
    router: Router | None,
) -> tuple[Tensor, Tensor | None]:
    """The gradient of the layer's input and, without a router, that of the routing weights.

    Each row has its weight's gradient behind it, in `parts`.
    """
    buffer, numbers, hidden, topk = rows.buffer, rows.numbers, rows.hidden, assignments.topk
    tokens, columns = len(buffer) // topk, min(ROUTER_COLUMNS, padded(hidden))
    out, weight_grads = buffer.new_empty(tokens, hidden), None if router else numbers.new_empty(tokens, topk)
    first = len(router.weight) * blocks(hidden, columns) if router and router.buffer is not None else 0
    _combine_backward[(first + tokens,)](
        *(buffer, numbers, places_TK, plus_TH, out, weight_grads, *(gate or (None,) * 3)),
        *(*(router or (None,) * 6), assignments.order, assignments.offsets),
        *(topk, padded(topk), hidden, padded(hidden), buffer.stride(0), numbers.stride(0)),
        *(parts, gate.scale_grads.shape[1] if gate else 0, first, ROUTER_ROWS, columns),
    )
    return out, weight_grads
