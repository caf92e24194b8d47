"""Cross-entropy and its gradient over a chunk of logits, in place. The reference is in loss.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 16384, 32


@triton.jit
def _cross_entropy(  # type: ignore[no-untyped-def]
    logits, targets, losses, predictions, VOCAB: tl.constexpr, GRADIENT: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0)
    row, lane = logits + token.to(tl.int64) * VOCAB, tl.arange(0, BLOCK)
    target = tl.load(targets + token)
    target_logit = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    peak, peak_block, total = float("-inf"), 0, 0.0
    for start in range(0, VOCAB, BLOCK):
        values = tl.load(row + start + lane, start + lane < VOCAB, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak_block, peak = tl.where(higher > peak, start, peak_block), higher
    values = tl.load(row + peak_block + lane, peak_block + lane < VOCAB, other=float("-inf"))
    tl.store(predictions + token, peak_block + tl.min(tl.where(values == peak, lane, BLOCK)))
    normaliser = peak + tl.log(total)
    tl.store(losses + token, tl.where(target >= 0, normaliser - target_logit, 0.0))
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit
        BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
        for block in range(BLOCKS):  # backwards: the end of the row is still in the cache
            word = (BLOCKS - 1 - block) * BLOCK + lane
            values = tl.load(row + word, word < VOCAB, other=0.0, eviction_policy="evict_first")
            gradient = tl.exp(values.to(tl.float32) - normaliser) - (word == target.to(tl.int32)).to(
                tl.float32
            )
            tl.store(
                row + word, tl.where(target >= 0, gradient, 0.0).to(logits.dtype.element_ty), word < VOCAB
            )


def cross_entropy(logits_TV: Tensor, targets_T: Tensor, gradient: bool) -> tuple[Tensor, Tensor]:
    losses_T, predictions_T = torch.empty_like(targets_T, dtype=torch.float32), torch.empty_like(targets_T)
    block = min(BLOCK, triton.next_power_of_2(logits_TV.shape[1]))
    _cross_entropy[(len(logits_TV),)](
        *(logits_TV, targets_T, losses_T, predictions_T, logits_TV.shape[1], gradient, block),
        num_warps=max(1, WARPS * block // BLOCK),
    )
    return losses_T, predictions_T
