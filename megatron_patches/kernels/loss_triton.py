"""Cross-entropy and its gradient in one pass over a chunk of bf16 logits. The reference is in loss.py.

A softmax needs two passes only to find its scale. bf16 has fp32's range, so the rows are left
unnormalised, and the caller applies each row's factor to the far smaller hidden vectors.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.backend import padded

BLOCK, WARPS = 4096, 8
#: How far a logit may exceed the row's reference before what was written is scaled down.
HEADROOM = tl.constexpr(30.0)


@triton.jit
def _scale_row(source, target, token, factor, HIDDEN: tl.constexpr):
    for start in range(0, HIDDEN, 1024):
        column = start + tl.arange(0, 1024)
        at = token.to(tl.int64) * HIDDEN + column
        tl.store(target + at, tl.load(source + at, column < HIDDEN, other=0.0) * factor, column < HIDDEN)


@triton.jit
def _cross_entropy(
    logits, targets, losses, predictions, factors, x, scaled,
    VOCAB: tl.constexpr, GRADIENT: tl.constexpr, BLOCK: tl.constexpr, HIDDEN: tl.constexpr,
):  # fmt: skip
    """With `x`, it also writes the token's row of that, times its factor, to `scaled`."""
    token = tl.program_id(0)
    row, lane = logits + token.to(tl.int64) * VOCAB, tl.arange(0, BLOCK)
    target = tl.load(targets + token)
    target_logit = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    tl.debug_barrier()  # every thread has read it before one overwrites it
    reference, peak, best = float("-inf"), float("-inf"), 0
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        inside = start + lane < VOCAB
        values = tl.load(row + start + lane, inside, other=float("-inf")).to(tl.float32)
        highest = tl.max(values)
        if highest > peak:
            peak, best = highest, start + tl.min(tl.where(values == highest, lane, BLOCK))
        if highest > reference + HEADROOM:
            shrink = tl.exp(reference - highest)
            totals, reference = totals * shrink, highest
            if GRADIENT:
                tl.debug_barrier()
                for written in range(0, start, BLOCK):
                    shrunk = tl.load(row + written + lane).to(tl.float32) * shrink
                    tl.store(row + written + lane, shrunk.to(logits.dtype.element_ty))
        values = tl.exp(values - reference)
        totals += values
        if GRADIENT:
            tl.store(row + start + lane, values.to(logits.dtype.element_ty), inside)
    total = tl.sum(totals)
    tl.store(predictions + token, best)
    tl.store(losses + token, tl.where(target >= 0, reference + tl.log(total) - target_logit, 0.0))
    factor = tl.where(target >= 0, 1 / total, 0.0)
    tl.store(factors + token, factor)
    if x is not None:
        _scale_row(x, scaled, token, factor, HIDDEN)
    if GRADIENT:
        tl.debug_barrier()
        at_target = tl.exp(target_logit - reference) - total
        tl.store(row + tl.maximum(target, 0), at_target.to(logits.dtype.element_ty))


@triton.jit
def _scale_gradient(
    grads, row_factors, grad_x, common, is_common, T, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
):
    """Scale one token's row. The first program also finds the counted tokens' common gradient."""
    token = tl.program_id(0)
    if token == 0:
        least, most = (
            tl.full((BLOCK,), float("inf"), tl.float32),
            tl.full((BLOCK,), float("-inf"), tl.float32),
        )
        nans = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, T, BLOCK):
            other = start + tl.arange(0, BLOCK)
            counts = tl.load(row_factors + other, other < T, other=0.0) != 0
            grad = tl.load(grads + other, counts, other=0.0)
            is_number = grad == grad
            least = tl.where(counts & is_number, tl.minimum(least, grad), least)
            most = tl.where(counts & is_number, tl.maximum(most, grad), most)
            nans = tl.where(is_number, nans, grad)  # they are passed on, for Megatron's check
        low, high = tl.min(least), tl.max(most)
        tl.store(common, tl.where(low <= high, high, 0.0) + tl.sum(nans))
        tl.store(is_common, low >= high)
    if grad_x is not None:
        factor = tl.load(row_factors + token)
        _scale_row(grad_x, grad_x, token, tl.load(grads + token, factor != 0, other=0.0) * factor, HIDDEN)


def cross_entropy(
    logits_TV: Tensor, targets_T: Tensor, gradient: bool, out: Sequence[Tensor], x_TH: Tensor | None = None
) -> Tensor | None:
    """With `x_TH`, which only `kernels: fused` passes, it returns each of its rows times the row's factor."""
    block = min(BLOCK, padded(logits_TV.shape[1]))
    scaled = None if x_TH is None else x_TH.new_empty(x_TH.shape)
    _cross_entropy[(len(logits_TV),)](
        *(logits_TV, targets_T, *out, None if x_TH is None else x_TH.contiguous(), scaled),
        *(logits_TV.shape[1], gradient, block, 0 if x_TH is None else x_TH.shape[1]),
        num_warps=max(1, WARPS * block // BLOCK),
    )
    return scaled


def scale_gradient(grad_T: Tensor, row_factors_T: Tensor, grad_x: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scale `grad_x` in place. Returns the counted tokens' gradient [1], and whether they all have it."""
    common, is_common = row_factors_T.new_empty(1), row_factors_T.new_empty(1, dtype=torch.bool)
    programs, hidden = (1, 0) if grad_x is None else grad_x.shape
    _scale_gradient[(programs,)](
        grad_T.contiguous(), row_factors_T, grad_x, common, is_common, len(grad_T), hidden, 1024
    )
    return common, is_common
