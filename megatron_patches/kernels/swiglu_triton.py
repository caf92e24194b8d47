"""The experts' activation in Triton. The reference is in swiglu.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.backend import blocks, padded


@triton.jit
def _swiglu_backward(
    grads, gate_up, scales, order, out, scale_grads, activation, rows,
    N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """From the gradient of `scale * silu(gate) * up` to those of gate, up and the scale."""
    row, column = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.arange(0, BN)
    mask = (row < rows)[:, None] & (column < N)[None, :]
    place, gate_at = tl.load(order + row, row < rows, other=0), row[:, None] * (2 * N) + column[None, :]
    grad = tl.load(grads + row[:, None] * N + column[None, :], mask, other=0.0).to(tl.float32)
    gate = tl.load(gate_up + gate_at, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + gate_at + N, mask, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(scale_grads + place, tl.sum(grad * gate * sigmoid * up, 1), row < rows)
    scaled = tl.load(scales + place)[:, None] * sigmoid
    grad *= scaled
    tl.store(out + gate_at, (grad * up * (1 + gate * (1 - sigmoid))).to(out.dtype.element_ty), mask)
    tl.store(out + gate_at + N, (grad * gate).to(out.dtype.element_ty), mask)
    if activation is not None:
        again = (scaled * gate * up).to(out.dtype.element_ty)
        tl.store(activation + row[:, None] * N + column[None, :], again, mask)


@triton.jit
def _gated_swiglu(
    gate_up, x, gate_weight, scales, out,
    N: tl.constexpr, BN: tl.constexpr, HIDDEN: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """One token's `scale * silu(gate) * up`, where the scale is `sigmoid(x @ gate_weight)`."""
    token, lane, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, BN)
    inputs = tl.load(x + token * HIDDEN + lane, lane < HIDDEN, other=0.0).to(tl.float32)
    scale = tl.sigmoid(tl.sum(inputs * tl.load(gate_weight + lane, lane < HIDDEN, other=0.0).to(tl.float32)))
    gate = tl.load(gate_up + token * (2 * N) + column, column < N, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * (2 * N) + N + column, column < N, other=0.0).to(tl.float32)
    tl.store(scales + token, scale)
    activation = scale * tl.sigmoid(gate) * gate * up
    tl.store(out + token * N + column, activation.to(out.dtype.element_ty), column < N)


@triton.jit
def _gate_backward(
    scale_grads, scales, gate_weight, logit_grads, x_grads, HIDDEN: tl.constexpr, PADDED: tl.constexpr
):
    """From the gradient of one token's scale to those of its logit and of x."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    scale = tl.load(scales + token)
    kind = x_grads.dtype.element_ty
    grad = tl.load(scale_grads + token) * scale * (1 - scale)
    tl.store(logit_grads + token, grad.to(kind))
    weight = tl.load(gate_weight + lane, lane < HIDDEN, other=0.0).to(tl.float32)
    tl.store(x_grads + token * HIDDEN + lane, (grad * weight).to(kind), lane < HIDDEN)


def gate_backward(grad_T1: Tensor, scales_T1: Tensor, gate_1H: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gate's logits [T, 1] and of its input [T, H]."""
    tokens, hidden = len(grad_T1), gate_1H.shape[1]
    logit_grads, x_grads = gate_1H.new_empty(tokens, 1), gate_1H.new_empty(tokens, hidden)
    _gate_backward[(tokens,)](grad_T1, scales_T1, gate_1H, logit_grads, x_grads, hidden, padded(hidden))
    return logit_grads, x_grads


def gated_swiglu(gate_up: Tensor, x_TH: Tensor, gate_1H: Tensor) -> tuple[Tensor, Tensor]:
    """The shared expert's activation, and its scales [T, 1]."""
    (tokens, hidden), width = x_TH.shape, gate_up.shape[1] // 2
    out, scales_T1 = gate_up.new_empty(tokens, width), gate_up.new_empty((tokens, 1), dtype=torch.float32)
    _gated_swiglu[(tokens,)](
        gate_up, x_TH, gate_1H, scales_T1, out, width, padded(width), hidden, padded(hidden)
    )
    return out, scales_T1


def swiglu_backward(
    grad_AF: Tensor, gate_up: Tensor, scales: Tensor, order_A: Tensor, activation: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Row `a` has the scale `order_A[a]`. An activation that was not saved is computed again."""
    out, scale_grads, (count, width) = torch.empty_like(gate_up), torch.empty_like(scales), grad_AF.shape
    rows, recomputes = max(1, 2048 // padded(width)), activation is None
    activation = torch.empty_like(grad_AF) if activation is None else activation
    _swiglu_backward[(blocks(count, rows),)](
        *(grad_AF, gate_up, scales, order_A, out, scale_grads, activation if recomputes else None),
        *(count, width, rows, padded(width)),
    )
    return out, scale_grads, activation
