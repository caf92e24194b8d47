"""Cross-entropy and its gradient in one pass over a chunk of bf16 logits. The reference is in loss.py.

A softmax needs two passes only to find its scale. bf16 has fp32's range, so the rows are left
unnormalised, and the caller applies each row's factor to the far smaller hidden vectors.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.backend import padded

BLOCK, WARPS = 4096, 8
#: How far a logit may exceed the row's reference before what was written is scaled down.
HEADROOM = tl.constexpr(30.0)


@triton.jit
def _cross_entropy(
    logits, targets, losses, predictions, factors,
    VOCAB: tl.constexpr, GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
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
    tl.store(factors + token, tl.where(target >= 0, 1 / total, 0.0))
    if GRADIENT:
        tl.debug_barrier()
        at_target = tl.exp(target_logit - reference) - total
        tl.store(row + tl.maximum(target, 0), at_target.to(logits.dtype.element_ty))


def cross_entropy(logits_TV: Tensor, targets_T: Tensor, gradient: bool, out: Sequence[Tensor]) -> None:
    block = min(BLOCK, padded(logits_TV.shape[1]))
    _cross_entropy[(len(logits_TV),)](
        logits_TV,
        targets_T,
        *out,
        logits_TV.shape[1],
        gradient,
        block,
        num_warps=max(1, WARPS * block // BLOCK),
    )
