"""Top-K routing as [tokens, K] indices, with a sparse backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.argmax import top_indices
from megatron_patches.kernels.gradients import add_rows, gradient_buffer, hand_to_autograd
from megatron_patches.kernels.routing_triton import TritonRoute

#: The reference scores this many tokens at a time, which keeps the dense scores in a CPU's cache.
ROWS = 128


def route(x_TH: Tensor, weight_EH: Tensor, bias_E: Tensor | None, topk: int) -> tuple[Tensor, Tensor]:
    """Each token's fp32 weights [T, K] and experts [T, K]: those with the largest `sigmoid + bias`.

    The weights are the scores without the bias. As in Megatron, they sum to 1 unless K is 1.
    """
    if backend.uses_triton(x_TH):
        return TritonRoute.apply(x_TH, weight_EH, bias_E, topk)
    scores_TK, experts_TK = _Route.apply(x_TH, weight_EH, bias_E, topk)
    return scores_TK / (scores_TK.sum(-1, keepdim=True) + 1e-20) if topk > 1 else scores_TK, experts_TK


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TH: Tensor, weight_EH: Tensor, bias_E: Tensor | None, topk: int) -> Any:
        def choose(x: Tensor) -> tuple[Tensor, Tensor]:
            scores = (x @ weight_HE).sigmoid_()
            experts = top_indices(scores.clone() if bias_E is None else scores + bias_E, topk)
            return scores.gather(1, experts), experts

        weight_HE = weight_EH.float().T.contiguous()
        chosen = map(choose, x_TH.float().split(len(x_TH) if x_TH.is_cuda else ROWS))
        scores_TK, experts_TK = map(torch.cat, zip(*chosen, strict=True))
        ctx.save_for_backward(x_TH, scores_TK, experts_TK)
        ctx.weight = weight_EH
        ctx.mark_non_differentiable(experts_TK)
        return scores_TK, experts_TK

    @staticmethod
    def backward(ctx: Any, grad_TK: Tensor, _: Any) -> Any:
        x_TH, scores_TK, experts_TK = ctx.saved_tensors
        grad_TK = grad_TK * scores_TK * (1 - scores_TK)
        grad_x = F.embedding_bag(experts_TK, ctx.weight.float(), per_sample_weights=grad_TK, mode="sum")
        grad_weight = None
        if ctx.needs_input_grad[1]:
            buffer = gradient_buffer(ctx.weight)
            add_rows(buffer, experts_TK.flatten(), (grad_TK[..., None] * x_TH[:, None]).flatten(0, 1))
            grad_weight = hand_to_autograd(ctx.weight, buffer)
        return grad_x.to(x_TH.dtype), grad_weight, None, None
