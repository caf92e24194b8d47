"""Normalisation with its backward pass written out. On a CPU, torch's RMSNorm leaves that to autograd."""

from typing import Any

import torch
from torch import Tensor


def dots(left: Tensor, right: Tensor, dim: int) -> Tensor:
    return (left * right).sum(dim, keepdim=True)


class CpuL2Norm(torch.autograd.Function):
    """`x / sqrt(sum(x^2) + eps)` along `dim`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, eps: float) -> Tensor:
        factors, ctx.dim = dots(x, x, dim).add_(eps).rsqrt_(), dim
        ctx.save_for_backward(unit := x * factors, factors)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        unit, factors = ctx.saved_tensors
        return torch.addcmul(grad, unit, dots(grad, unit, ctx.dim), value=-1).mul_(factors), None, None


def rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    return CpuL2Norm.apply(x, -1, eps * x.shape[-1]) * (scale * x.shape[-1] ** 0.5)
