"""Top-K routing as [tokens, K] indices, with a sparse backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd


def count(experts_TK: Tensor, experts: int) -> Tensor:
    """Assignments per expert. `bincount` would wait for the device."""
    experts_A = experts_TK.reshape(-1)
    return experts_A.new_zeros(experts).scatter_add_(
        0, experts_A, experts_A.new_ones(()).expand_as(experts_A)
    )


def route(x_TH: Tensor, weight_EH: Tensor, bias_E: Tensor | None, topk: int) -> tuple[Tensor, Tensor]:
    """The fp32 sigmoid scores [T, K] and the indices [T, K] of the K largest `score + bias`."""
    return _Route.apply(x_TH, weight_EH, bias_E, topk)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TH: Tensor, weight_EH: Tensor, bias_E: Tensor | None, topk: int) -> Any:
        scores_TE = F.linear(x_TH.float(), weight_EH.float()).sigmoid_()
        experts_TK = (scores_TE if bias_E is None else scores_TE + bias_E).topk(topk).indices
        scores_TK = scores_TE.gather(1, experts_TK)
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
            rows_AH = (grad_TK[..., None] * x_TH[:, None]).flatten(0, 1)
            buffer.index_add_(0, experts_TK.flatten(), rows_AH.to(buffer.dtype))
            grad_weight = hand_to_autograd(ctx.weight, buffer)
        return grad_x.to(x_TH.dtype), grad_weight, None, None
