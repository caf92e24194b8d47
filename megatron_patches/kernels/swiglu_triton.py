"""The experts' activation in Triton. The reference is in swiglu.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.backend import blocks, padded


@triton.jit
def store_swiglu_gradients(grad, gates, out, scales, scale_grads, real, mask, N: tl.constexpr):
    """From the gradient of `scale * silu(gate) * up` to those of gate, up and the scale.

    `gates` and `out` point at the gate's half. It returns the activation.
    """
    gate = tl.load(gates, mask, other=0.0).to(tl.float32)
    up = tl.load(gates + N, mask, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(scale_grads, tl.sum(grad * gate * sigmoid * up, 1), real)
    scaled = tl.load(scales)[:, None] * sigmoid
    grad *= scaled
    tl.store(out, (grad * up * (1 + gate * (1 - sigmoid))).to(out.dtype.element_ty), mask)
    tl.store(out + N, (grad * gate).to(out.dtype.element_ty), mask)
    return scaled * gate * up


@triton.jit
def _swiglu_backward(
    grads, gate_up, scales, order, out, scale_grads, rows, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    row, column = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.arange(0, BN)
    mask = (row < rows)[:, None] & (column < N)[None, :]
    place, at = tl.load(order + row, row < rows, other=0), row[:, None] * (2 * N) + column[None, :]
    grad = tl.load(grads + row[:, None] * N + column[None, :], mask, other=0.0).to(tl.float32)
    store_swiglu_gradients(
        grad, gate_up + at, out + at, scales + place, scale_grads + place, row < rows, mask, N
    )


def swiglu_backward(
    grad_AF: Tensor, gate_up: Tensor, scales: Tensor, order_A: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `gate_up` and of the scales. Row `a` has the scale `order_A[a]`."""
    out, scale_grads, (count, width) = torch.empty_like(gate_up), torch.empty_like(scales), grad_AF.shape
    rows = max(1, 2048 // padded(width))
    _swiglu_backward[(blocks(count, rows),)](
        grad_AF, gate_up, scales, order_A, out, scale_grads, count, width, rows, padded(width)
    )
    return out, scale_grads
