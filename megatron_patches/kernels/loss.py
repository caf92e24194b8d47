"""A language-model head fused with its cross-entropy, so that the logits never exist all at once.

The gradients are computed chunk by chunk during the forward pass, and scaled in the backward pass.
That takes three matrix products, as the unfused head does; recomputing the logits would take four.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_patches.kernels import backend, loss_triton
from megatron_patches.kernels.argmax import argmax
from megatron_patches.kernels.gradients import add_product, gradient_buffer, hand_to_autograd

MIN_CHUNK, MAX_CHUNK = 1024, 4096
#: On a CPU, a chunk of a small vocabulary has this many logits a thread, so that it stays in the caches.
CACHED_LOGITS, MIN_CACHED_ROWS = 2**18, 64
#: A slice of the vocabulary is given at least this share of the softmax, so that its inverse is finite.
LEAST_SHARE = 1e-9


class Rows(NamedTuple):
    """What the cross-entropy yields for each token."""

    losses: Tensor
    predictions: Tensor
    #: A row of the overwritten logits times its factor is `softmax - onehot`. It is 0 for a token left out.
    factors: Tensor

    @staticmethod
    def like(targets_T: Tensor) -> "Rows":
        losses_T, factors_T = (torch.empty_like(targets_T, dtype=torch.float32) for _ in range(2))
        return Rows(losses_T, torch.empty_like(targets_T), factors_T)


def linear_cross_entropy(
    x_TH: Tensor,
    weight_VH: Tensor,
    targets_T: Tensor,
    last_use: bool = True,
    group: Any = None,
    fused: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's fp32 loss, 0 where its target is negative, and its most likely next token.

    The losses must enter the objective with one common factor, as in any sum or mean; the backward
    pass asserts it. Of several uses of one weight, all but one can pass `last_use=False`, which saves
    autograd from adding up placeholders for Megatron's gradient hook.

    The ranks of `group` hold equal slices of the vocabulary, in order, and the same tokens. Each gets its
    slice's part of the gradient of `x_TH`, which the caller must sum.

    `fused` allows the Triton kernels that have not yet run on a GPU.
    """
    fused = fused and backend.uses_triton(x_TH) and x_TH.dtype != torch.float16
    return _LinearCrossEntropy.apply(
        x_TH, weight_VH, targets_T.contiguous(), torch.is_grad_enabled(), last_use, group, fused
    )


def chunk_rows(tokens: int) -> int:
    """The rows of a chunk. Each reads and writes the whole fp32 weight gradient, so it is not small."""
    return min(MAX_CHUNK, max(MIN_CHUNK, tokens // 4))


def cross_entropy(logits_TV: Tensor, targets_T: Tensor, gradient: bool, out: Rows | None = None) -> Rows:
    """It overwrites the logits; with `gradient`, as `Rows.factors` says."""
    out = out or Rows.like(targets_T)
    if backend.uses_triton(logits_TV) and logits_TV.dtype != torch.float16:
        loss_triton.cross_entropy(logits_TV, targets_T, gradient, out)
        return out
    values_TV, counted_T, targets_T1 = logits_TV.float(), targets_T >= 0, targets_T.clamp(min=0)[:, None]
    out.predictions.copy_(argmax(values_TV))
    at_target_T1 = values_TV.sub_(values_TV.gather(1, out.predictions[:, None])).gather(1, targets_T1)
    totals_T1 = values_TV.exp_().sum(1, keepdim=True)
    torch.mul((totals_T1.log() - at_target_T1)[:, 0], counted_T, out=out.losses)
    torch.div(counted_T, totals_T1[:, 0], out=out.factors)
    if gradient:
        values_TV.scatter_add_(1, targets_T1, -totals_T1)
    if gradient and values_TV is not logits_TV:  # normalised, as fp16 cannot hold a total
        torch.div(values_TV, totals_T1, out=logits_TV)
        out.factors.copy_(counted_T)
    return out


def _sliced_cross_entropy(
    x_TH: Tensor, weight_VH: Tensor, logits_TV: Tensor, targets_T: Tensor, group: Any, out: Rows
) -> None:
    """`cross_entropy` of one slice of the vocabulary: its own softmax, scaled by its share of the whole."""
    words = len(weight_VH)
    local_T = targets_T - group.rank() * words
    nearest_T = local_T.clamp(0, words - 1)
    is_here_T, logit_T = nearest_T == local_T, logits_TV.gather(1, nearest_T[:, None])[:, 0].float()
    own = cross_entropy(logits_TV, nearest_T, gradient=True)
    own_log_total_T = own.losses + logit_T
    peak_T = torch.linalg.vecdot(x_TH.float(), weight_VH[own.predictions].float())
    sent = torch.stack((own_log_total_T, logit_T * is_here_T, peak_T, own.predictions.float()))
    gathered = sent.new_empty(group.size(), *sent.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), sent, group)
    log_totals_RT, logits_RT, peaks_RT, best_RT = gathered.unbind(1)

    log_total_T, counted_T, winner_1T = log_totals_RT.logsumexp(0), targets_T >= 0, peaks_RT.argmax(0)[None]
    torch.mul(log_total_T - logits_RT.sum(0), counted_T, out=out.losses)
    torch.add(best_RT.gather(0, winner_1T)[0].long(), winner_1T[0], alpha=words, out=out.predictions)
    factors_T = own.factors * (own_log_total_T - log_total_T).exp().clamp(min=LEAST_SHARE)
    nearest_entry_T = ((logit_T - log_total_T).exp() - is_here_T.float()) / factors_T
    logits_TV.scatter_(1, nearest_T[:, None], nearest_entry_T[:, None].to(logits_TV.dtype))
    torch.mul(factors_T, counted_T, out=out.factors)


def _scale_gradient(grad_T: Tensor, row_factors_T: Tensor, grad_x: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scale `grad_x` in place. Returns a counted token's gradient [1], and whether all of them have it."""
    factor = grad_T.gather(0, row_factors_T.argmax(0, keepdim=True))
    if grad_x is not None:
        grad_x.mul_((factor * row_factors_T)[:, None])
    return factor, ((grad_T - factor) * row_factors_T).abs_().nansum() == 0


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_TH: Tensor,
        weight: Tensor,
        targets_T: Tensor,
        training: bool,
        last_use: bool,
        group: Any,
        fused: bool,
    ) -> Any:
        for_x, for_weight = (training and needed for needed in ctx.needs_input_grad[:2])
        rows, cached_rows = chunk_rows(len(x_TH)), CACHED_LOGITS // len(weight)
        if x_TH.is_cpu and cached_rows >= MIN_CACHED_ROWS:
            rows = min(rows, cached_rows * torch.get_num_threads())
        scratch, results = x_TH.new_empty(min(rows, len(x_TH)), len(weight)), Rows.like(targets_T)
        ctx.grad_x = torch.empty_like(x_TH, memory_format=torch.contiguous_format) if for_x else None
        ctx.grad_weight = torch.empty_like(weight, dtype=torch.float32) if for_weight else None
        for start in range(0, len(x_TH), rows):
            chunk = slice(start, start + rows)
            x, out = x_TH[chunk], Rows(*(result[chunk] for result in results))
            logits = torch.mm(x, weight.T, out=scratch[: len(x)])
            scaled = None
            if group is not None and group.size() > 1:
                _sliced_cross_entropy(x, weight, logits, targets_T[chunk], group, out)
            elif fused and for_weight:
                scaled = loss_triton.cross_entropy(logits, targets_T[chunk], True, out, x)
            else:
                cross_entropy(logits, targets_T[chunk], for_x or for_weight, out)
            if for_x:
                torch.mm(logits, weight, out=ctx.grad_x[chunk])
            if for_weight:
                if scaled is None:
                    scaled = torch.mul(x, out.factors[:, None], out=x.new_empty(x.shape))
                add_product(ctx.grad_weight, logits.T, scaled, keep=start > 0)
        ctx.weight, ctx.row_factors, ctx.last_use, ctx.fused = weight, results.factors, last_use, fused
        ctx.mark_non_differentiable(results.predictions)
        ctx.set_materialize_grads(False)
        return results.losses, results.predictions

    @staticmethod
    def backward(ctx: Any, grad_T: Tensor, _: Any) -> Any:
        grad_x, grad_weight = ctx.grad_x, None
        scale = loss_triton.scale_gradient if ctx.fused else _scale_gradient
        factor, is_common = scale(grad_T, ctx.row_factors, grad_x)
        torch._assert_async(is_common, "The fused loss needs one weight for all counted tokens.")
        if ctx.grad_weight is not None:
            buffer = gradient_buffer(ctx.weight).addcmul_(ctx.grad_weight, factor)
            ctx.grad_weight = None
            if ctx.last_use or buffer is not getattr(ctx.weight, "main_grad", None):
                grad_weight = hand_to_autograd(ctx.weight, buffer)
        ctx.grad_x = None
        return grad_x, grad_weight, None, None, None, None, None
