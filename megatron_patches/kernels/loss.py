"""A language-model head fused with its cross-entropy, so that the logits never exist all at once.

The gradients are computed chunk by chunk during the forward pass, and scaled in the backward pass.
That takes three matrix products, as the unfused head does; recomputing the logits would take four.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_patches.kernels import backend, loss_triton
from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd

MIN_CHUNK, MAX_CHUNK = 1024, 4096


def linear_cross_entropy(
    x_TH: Tensor, weight_VH: Tensor, targets_T: Tensor, last_use: bool = True
) -> tuple[Tensor, Tensor]:
    """Each token's fp32 loss, 0 where its target is negative, and its most likely next token.

    The losses must enter the objective with one common factor, as in any sum or mean; the backward
    pass asserts it. Of several uses of one weight, all but one can pass `last_use=False`, which saves
    autograd from adding up placeholders for Megatron's gradient hook.
    """
    return _LinearCrossEntropy.apply(
        x_TH, weight_VH, targets_T.contiguous(), torch.is_grad_enabled(), last_use
    )


def chunk_rows(tokens: int) -> int:
    """The rows of a chunk. Each reads and writes the whole fp32 weight gradient, so it is not small."""
    return min(MAX_CHUNK, max(MIN_CHUNK, tokens // 4))


def cross_entropy(logits_TV: Tensor, targets_T: Tensor, gradient: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The losses, the predictions, and a factor for each row.

    With `gradient`, the logits are overwritten so that a row times its factor is `softmax - onehot`.
    """
    if backend.uses_triton(logits_TV) and logits_TV.dtype != torch.float16:
        return loss_triton.cross_entropy(logits_TV, targets_T, gradient)
    counted_T, targets_T1 = (targets_T >= 0).float(), targets_T.clamp(min=0)[:, None]
    log_probs_TV = logits_TV.log_softmax(-1, dtype=torch.float32)
    losses_T, predictions_T = -log_probs_TV.gather(1, targets_T1).squeeze(1), logits_TV.argmax(-1)
    if gradient:
        logits_TV.copy_(log_probs_TV.exp_().scatter_add_(1, targets_T1, -counted_T[:, None]))
    return losses_T * counted_T, predictions_T, counted_T


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x_TH: Tensor, weight: Tensor, targets_T: Tensor, training: bool, last_use: bool
    ) -> Any:
        for_x, for_weight = (training and needed for needed in ctx.needs_input_grad[:2])
        rows = chunk_rows(len(x_TH))
        scratch = x_TH.new_empty(min(rows, len(x_TH)), len(weight))
        ctx.grad_x = torch.empty_like(x_TH, memory_format=torch.contiguous_format) if for_x else None
        ctx.grad_weight = torch.empty_like(weight, dtype=torch.float32) if for_weight else None
        results = []
        for start in range(0, len(x_TH), rows):
            x = x_TH[start : start + rows]
            logits = torch.mm(x, weight.T, out=scratch[: len(x)])
            results.append(cross_entropy(logits, targets_T[start : start + rows], for_x or for_weight))
            if for_x:
                torch.mm(logits, weight, out=ctx.grad_x[start : start + rows])
            if for_weight:
                _add_product(
                    ctx.grad_weight, logits.T, (x * results[-1][2][:, None]).to(x.dtype), keep=start > 0
                )
        losses_T, predictions_T, ctx.row_factors = map(torch.cat, zip(*results, strict=True))
        ctx.weight, ctx.counted, ctx.last_use = weight, targets_T >= 0, last_use
        ctx.mark_non_differentiable(predictions_T)
        return losses_T, predictions_T

    @staticmethod
    def backward(ctx: Any, grad_T: Tensor, _: Any) -> Any:
        factor = (grad_T * ctx.counted).gather(0, ctx.counted.byte().argmax(0, keepdim=True))
        is_common = (grad_T == factor) | ~ctx.counted | grad_T.isnan()
        torch._assert_async(is_common.all(), "The fused loss needs one weight for all counted tokens.")
        grad_x, grad_weight = ctx.grad_x, None
        if grad_x is not None:
            grad_x = (grad_x * (factor * ctx.row_factors)[:, None]).to(grad_x.dtype)
        if ctx.grad_weight is not None:
            buffer = gradient_buffer(ctx.weight).addcmul_(ctx.grad_weight, factor)
            ctx.grad_weight = None
            if ctx.last_use or buffer is not getattr(ctx.weight, "main_grad", None):
                grad_weight = hand_to_autograd(ctx.weight, buffer)
        ctx.grad_x = None
        return grad_x, grad_weight, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, keep: bool) -> None:
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(keep), out=total)
    else:
        total.addmm_(left.float(), right.float(), beta=int(keep))
