"""Top-K routing as [tokens, K] indices, with a sparse backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.argmax import top_indices
from megatron_patches.kernels.gradients import add_rows, gradient_buffer, hand_to_autograd
from megatron_patches.kernels.routing_triton import TritonRoute
from megatron_patches.kernels.scores import LOGIT_SCALE, choice_scores, within_best_groups

#: The reference scores this many tokens a thread at a time, which keeps the scores in a CPU's caches.
ROWS = 128


def route(
    x_TH: Tensor,
    weight_EH: Tensor,
    bias_E: Tensor | None,
    topk: int,
    softmax: bool = False,
    groups: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's fp32 weights [T, K] and experts [T, K]: those with the largest `choice_scores + bias`.

    The weights have no bias. They are the chosen sigmoids, which as in Megatron sum to 1 unless K is 1, or
    the `softmax` of the chosen logits. `groups` are their number, and how many of them a token may use.
    """
    if backend.uses_triton(x_TH):
        return TritonRoute.apply(x_TH, weight_EH, bias_E, topk, softmax, groups)
    scores_TK, experts_TK = _Route.apply(x_TH, weight_EH, bias_E, topk, softmax, groups)
    if softmax:
        return (scores_TK / LOGIT_SCALE).softmax(-1), experts_TK
    return scores_TK / (scores_TK.sum(-1, keepdim=True) + 1e-20) if topk > 1 else scores_TK, experts_TK


class _Route(torch.autograd.Function):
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
        def choose(x: Tensor) -> tuple[Tensor, Tensor]:
            logits, keys = torch.mm(x, weight_HE, out=scratch[0, : len(x)]), scratch[1, : len(x)]
            scores = choice_scores(logits, "softmax") if softmax else logits.sigmoid_()
            keys = keys.copy_(scores) if bias_E is None else torch.add(scores, bias_E, out=keys)
            experts = top_indices(within_best_groups(keys, topk, *groups) if groups else keys, topk)
            return scores.gather(1, experts), experts

        weight_HE = weight_EH.float().T.contiguous()
        parts = x_TH.float().split(len(x_TH) if x_TH.is_cuda else ROWS * torch.get_num_threads())
        scratch = weight_HE.new_empty(2, len(parts[0]), len(weight_EH))  # new memory would not be cached
        scores_TK, experts_TK = map(torch.cat, zip(*map(choose, parts), strict=True))
        ctx.save_for_backward(x_TH, scores_TK, experts_TK)
        ctx.weight, ctx.softmax = weight_EH, softmax
        ctx.mark_non_differentiable(experts_TK)
        return scores_TK, experts_TK

    @staticmethod
    def backward(ctx: Any, grad_TK: Tensor, _: Any) -> Any:
        x_TH, scores_TK, experts_TK = ctx.saved_tensors
        grad_TK = grad_TK * LOGIT_SCALE if ctx.softmax else grad_TK * scores_TK * (1 - scores_TK)
        grad_x = F.embedding_bag(experts_TK, ctx.weight.float(), per_sample_weights=grad_TK, mode="sum")
        grad_weight = None
        if ctx.needs_input_grad[1]:
            buffer = gradient_buffer(ctx.weight)
            add_rows(buffer, experts_TK.flatten(), (grad_TK[..., None] * x_TH[:, None]).flatten(0, 1))
            grad_weight = hand_to_autograd(ctx.weight, buffer)
        return grad_x.to(x_TH.dtype), grad_weight, None, None, None, None
