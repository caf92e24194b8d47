"""SwiGLU experts as batched matrix products over tiles of tokens.

Every expert owns one tile of equal height, so one `bmm` reads the stacked weights in place. Tokens
that do not fit go to overflow tiles, for which the weights are gathered.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.assignments import Assignments, sort_assignments
from megatron_patches.kernels.experts_triton import TritonExperts
from megatron_patches.kernels.gradients import add_rows, gradient_buffer, hand_to_autograd


def routed_experts(x_TH: Tensor, experts_TK: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor) -> Tensor:
    """[T, H]: each token's weighted sum over its experts. fc1 is [E, 2F, H], gate first; fc2 [E, H, F]."""
    if backend.uses_triton(x_TH) and not len(x_TH):
        # A rank without rows takes its peers' path, so that all reduce their gradients in one order.
        x_1H, experts_1K, weights_1K = (F.pad(t, (0, 0, 0, 1)) for t in (x_TH, experts_TK, weights_TK))
        return routed_experts(x_1H, experts_1K, weights_1K, fc1, fc2)[:0]
    assignments = sort_assignments(experts_TK, len(fc1))
    if backend.uses_triton(x_TH):
        return TritonExperts.apply(x_TH, weights_TK, fc1, fc2, assignments)
    slots_TK, height, overflow = _tile(experts_TK, assignments)
    tiles = len(fc1) + len(overflow)
    x = _Spread.apply(x_TH, slots_TK, tiles * height).unflatten(0, (tiles, height))
    gate, up = _TiledLinear.apply(x, fc1, overflow).chunk(2, dim=-1)
    y = _TiledLinear.apply(F.silu(gate) * up, fc2, overflow).flatten(0, 1)
    y_TKH = y.index_select(0, slots_TK.flatten()).unflatten(0, slots_TK.shape)
    return (y_TKH * weights_TK[..., None]).sum(1).to(x_TH.dtype)


def _tile(experts_TK: Tensor, assignments: Assignments) -> tuple[Tensor, int, Tensor]:
    """Each assignment's row among all tiles, the height of a tile, and each overflow tile's expert."""
    order_A, counts_E = assignments.order, assignments.counts()
    experts, sorted_A = len(counts_E), experts_TK.flatten()[order_A]
    height = 2 * (3 * len(order_A) // (4 * experts) + 1)  # about 1.5 mean loads
    place_A = torch.arange(len(order_A), device=order_A.device) - assignments.offsets[sorted_A]
    extra_E = (counts_E - 1).clamp(min=0) // height
    first_extra_E = experts + extra_E.cumsum(0) - extra_E
    rows_A = place_A + height * torch.where(place_A < height, sorted_A, first_extra_E[sorted_A] - 1)
    slots_A = torch.empty_like(rows_A).scatter_(0, order_A, rows_A)
    return slots_A.view_as(experts_TK), height, torch.repeat_interleave(extra_E)


class _Spread(torch.autograd.Function):
    """Copy each token to its K slots among `rows` rows of zeros."""

    @staticmethod
    def forward(ctx: Any, x_TH: Tensor, slots_TK: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(slots_TK)
        source = slots_TK.new_full((rows,), len(x_TH))
        source[slots_TK] = torch.arange(len(x_TH), device=x_TH.device)[:, None]
        return F.pad(x_TH, (0, 0, 0, 1)).index_select(0, source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return F.embedding_bag(ctx.saved_tensors[0], grad, mode="sum"), None, None


class _TiledLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, overflow: Tensor) -> Tensor:
        ctx.save_for_backward(x, overflow)
        ctx.weight = weight
        return _tiled_product(x, weight.mT, weight.index_select(0, overflow).mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, overflow), weight = ctx.saved_tensors, ctx.weight
        grad_x = _tiled_product(grad, weight, weight.index_select(0, overflow))
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None
        buffer, own = gradient_buffer(weight), len(weight)
        grad, x = grad.to(buffer.dtype).mT, x.to(buffer.dtype)
        add_rows(buffer.baddbmm_(grad[:own], x[:own]), overflow, grad[own:] @ x[own:])
        return grad_x, hand_to_autograd(weight, buffer), None


def _tiled_product(x: Tensor, own: Tensor, gathered: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:2], own.shape[2])
    torch.bmm(x[: len(own)], own, out=out[: len(own)])
    torch.bmm(x[len(own) :], gathered, out=out[len(own) :])
    return out
