"""Top-K routing and its sparse backward in Triton. The reference is in routing.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.backend import blocks, padded
from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd
from megatron_patches.kernels.scores import LOGIT_SCALE


@triton.jit
def _best(keys, place, PLACES: tl.constexpr):
    """The place of the largest key. A tie goes to the lower one."""
    return tl.min(tl.where(keys == tl.max(keys), place, PLACES))


@triton.jit
def _within_best_groups(
    keys, EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOPK: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_LANES: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """The keys, with -inf outside the KEPT groups whose TOPK // KEPT largest keys have the largest sum."""
    expert, lane = tl.arange(0, PADDED), tl.arange(0, GROUP_LANES)
    group = expert // (EXPERTS // GROUPS)
    merits = tl.full((GROUP_LANES,), float("-inf"), tl.float32)
    for number in range(GROUPS):
        rest, merit = tl.where(group == number, keys, float("-inf")), 0.0
        for _ in range(TOPK // KEPT):
            merit += tl.max(rest)
            rest = tl.where(expert == _best(rest, expert, PADDED), float("-inf"), rest)
        merits = tl.where(lane == number, tl.maximum(merit, -3e38), merits)
    allowed = tl.full((PADDED,), float("-inf"), tl.float32)
    for _ in range(KEPT):
        best = _best(merits, lane, GROUP_LANES)
        allowed = tl.where(group == best, keys, allowed)
        merits = tl.where(lane == best, float("-inf"), merits)
    return allowed


@triton.jit
def _top_k(
    logits, bias, weights, scores, experts,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr,
    SCALE: tl.constexpr, GROUPS: tl.constexpr, GROUP_LANES: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """Pick one token's experts. NaN scores still give K of them. With SCALE, the router has a softmax."""
    token = tl.program_id(0).to(tl.int64)
    expert, slot = tl.arange(0, PADDED), tl.arange(0, SLOTS)
    keys = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, other=0.0)
    keys = tl.sigmoid(keys) if SCALE is None else keys * SCALE
    if bias is not None:
        keys += tl.load(bias + expert, expert < EXPERTS, other=0.0)
    keys = tl.where(expert < EXPERTS, tl.where(keys > -3e38, keys, -3e38), float("-inf"))
    if KEPT < GROUPS:
        keys = _within_best_groups(keys, EXPERTS, PADDED, TOPK, GROUPS, GROUP_LANES, KEPT)
    chosen = tl.zeros((SLOTS,), tl.int32)
    for rank in range(TOPK):
        best = _best(keys, expert, PADDED)
        chosen = tl.where(slot == rank, best, chosen)
        keys = tl.where(expert == best, float("-inf"), keys)
    used, at = slot < TOPK, token * TOPK + slot
    picked = tl.load(logits + token * EXPERTS + chosen)
    if SCALE is None:
        picked = tl.where(used, tl.sigmoid(picked), 0.0)
    else:
        picked = tl.where(used, picked, float("-inf"))
        picked = tl.exp(picked - tl.max(picked))
    tl.store(experts + at, chosen, used)
    tl.store(scores + at, picked, used)
    tl.store(weights + at, picked / (tl.sum(picked) + 1e-20) if TOPK > 1 else picked, used)


@triton.jit
def _token_gradient(
    grads, scores, experts, weight, logit_grads, out,
    HIDDEN: tl.constexpr, PADDED: tl.constexpr, TOPK: tl.constexpr, SLOTS: tl.constexpr,
    SOFTMAX: tl.constexpr,
):  # fmt: skip
    """One token: the gradients of its K logits, and from K rows of the weight, that of its input."""
    token = tl.program_id(0).to(tl.int64)
    column, slot = tl.arange(0, PADDED), tl.arange(0, SLOTS)
    used, at = slot < TOPK, token * TOPK + slot
    grad, score = tl.load(grads + at, used, other=0.0), tl.load(scores + at, used, other=0.0)
    if TOPK > 1 or SOFTMAX:
        divisor = tl.sum(score) + 1e-20
        grad = (grad - tl.sum(grad * score) / divisor) / divisor
    grad *= score if SOFTMAX else score * (1 - score)
    tl.store(logit_grads + at, grad, used)
    total = tl.zeros((PADDED,), tl.float32)
    for rank in tl.static_range(TOPK):
        row = weight + tl.load(experts + token * TOPK + rank) * HIDDEN
        total += tl.sum(tl.where(slot == rank, grad, 0.0)) * tl.load(row + column, column < HIDDEN, other=0.0)
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)


@triton.jit
def _add_router_gradient(
    logit_grads,
    x,
    buffer,
    order,
    offsets,
    HIDDEN: tl.constexpr,
    TOPK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One expert's row, summed over its tokens in order: no atomics, so the result is repeatable."""
    expert, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(offsets + expert + 1).to(tl.int32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(offsets + expert).to(tl.int32), end, ROWS):
        row = start + tl.arange(0, ROWS)
        place = tl.load(order + row, row < end, other=0).to(tl.int32)
        at = (place // TOPK).to(tl.int64)[:, None] * HIDDEN + column[None, :]
        inputs = tl.load(x + at, (row < end)[:, None] & (column < HIDDEN)[None, :], other=0.0)
        total += tl.load(logit_grads + place, row < end, other=0.0)[:, None] * inputs
    target = buffer + expert * HIDDEN + column
    updated = tl.load(target, column < HIDDEN) + tl.sum(total, 0)
    tl.store(target, updated.to(buffer.dtype.element_ty), column < HIDDEN)


class TritonRoute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_TH: Tensor,
        weight_EH: Tensor,
        bias_E: Tensor | None,
        topk: int,
        softmax: bool,
        groups: Any,
    ) -> Any:
        x_TH, experts = x_TH.contiguous(), len(weight_EH)
        logits_TE = float32_product(x_TH, weight_EH.T)
        weights_TK, scores_TK = (logits_TE.new_empty(len(x_TH), topk) for _ in range(2))
        experts_TK = torch.empty_like(scores_TK, dtype=torch.int64)
        lanes, ctx.slots = padded(experts), padded(topk)
        groups, kept = groups or (1, 1)
        #: Whether the backward pass is that of sigmoid weights.
        ctx.is_plain = not softmax
        _top_k[(len(x_TH),)](
            *(logits_TE, bias_E, weights_TK, scores_TK, experts_TK, experts, lanes, topk, ctx.slots),
            *(LOGIT_SCALE if softmax else None, groups, padded(groups), kept),
            num_warps=max(1, min(8, lanes // 1024)),
        )
        ctx.save_for_backward(x_TH, scores_TK)
        ctx.weight, ctx.experts = weight_EH, experts_TK  # the same object, which remembers its sort
        ctx.mark_non_differentiable(experts_TK)
        ctx.set_materialize_grads(False)
        return weights_TK, experts_TK

    @staticmethod
    def backward(ctx: Any, grad_TK: Tensor, _: Any) -> Any:
        (x_TH, scores_TK), weight = ctx.saved_tensors, ctx.weight
        (experts, hidden), topk = weight.shape, scores_TK.shape[1]
        grad_x, logit_grads = torch.empty_like(x_TH), torch.empty_like(scores_TK)
        lanes = padded(hidden)
        _token_gradient[(len(x_TH),)](
            *(grad_TK.contiguous(), scores_TK, ctx.experts, weight, logit_grads, grad_x),
            *(hidden, lanes, topk, ctx.slots, not ctx.is_plain),
            num_warps=max(1, min(8, lanes // 1024)),
        )
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None, None, None, None
        buffer, chosen = gradient_buffer(weight), sort_assignments(ctx.experts, experts)
        _add_router_gradient[(experts, blocks(hidden, 128))](
            logit_grads, x_TH, buffer, chosen.order, chosen.offsets, hidden, topk, 64, 128
        )
        return grad_x, hand_to_autograd(weight, buffer), None, None, None, None


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply into fp32.

    Tensor cores multiply half-precision inputs exactly and add in fp32, so nothing needs casting.
    """
    if left.is_cpu or left.dtype == torch.float32:
        return left.float() @ right.float()
    return torch.mm(left, right, out_dtype=torch.float32)
