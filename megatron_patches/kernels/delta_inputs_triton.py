"""From Gated DeltaNet's projection to the delta rule's inputs, in one Triton kernel each way.

That is the causal convolution with its SiLU, the L2 norm of query and key, both gates, and the transpose.
The projection is Megatron's [time, batch, query | key | value | output gate | beta | alpha], with HK heads
of DK for query and key, and HV heads of DV for the value. A program takes BT steps of one head of one row.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.gated_norm_triton import norm_backward, reciprocal_rms
from megatron_patches.kernels.partial_sums_triton import add_partial_sums

#: The L2 norm's epsilon, as in fla and Megatron.
EPS = tl.constexpr(1e-6)


class Heads(NamedTuple):
    keys: int
    key_dim: int
    values: int
    value_dim: int


class DeltaInputs(torch.autograd.Function):
    """Query, key, value, output gate, beta and log-decay, each [batch, time, heads, ...].

    Query and key keep their own number of heads. `conv` is [channels, 1, width]. `document` is None, or
    [batch, time] with a number for each token's document, which the convolution then stays within.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        document: Tensor | None,
        heads: Heads,
    ) -> tuple[Tensor, ...]:
        time, batch, _ = projected.shape
        q, k, v = (projected.new_empty(batch, time, *shape) for shape in (heads[:2], heads[:2], heads[2:]))
        beta, g = (projected.new_empty(batch, time, heads.values, dtype=torch.float32) for _ in range(2))
        DeltaInputs.fill(q, k, v, projected, conv, a_log, dt_bias, document, heads, gates=(beta, g))
        ctx.save_for_backward(projected, document)
        ctx.weights, ctx.heads = (conv, a_log, dt_bias), heads
        gate = projected[:, :, len(conv) : -2 * heads.values].unflatten(2, heads[2:]).transpose(0, 1)
        return q, k, v, gate, beta, g

    @staticmethod
    def fill(q: Tensor, k: Tensor, v: Tensor, *inputs: Any, gates: Any = (None, None)) -> None:
        grid, arguments = _arguments(False, *inputs)
        _delta_inputs[grid](q, k, v, *gates, *arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (projected, document), (conv, a_log, dt_bias) = ctx.saved_tensors, ctx.weights
        grid, arguments = _arguments(True, projected, conv, a_log, dt_bias, document, ctx.heads)
        d_q, d_k, d_v, d_gate, d_beta, d_g = grads
        d_gate, d_projected = backend.unit_stride(d_gate), projected.new_empty(projected.shape)
        width = sum(weight.numel() for weight in ctx.weights)
        partials = projected.new_empty(grid[0] * grid[2], width, dtype=torch.float32)
        dense = (grad.contiguous() for grad in (d_q, d_k, d_v, d_beta, d_g))
        _delta_inputs_backward[grid](
            *dense, d_gate, d_gate.stride(), d_projected, partials, *arguments, num_warps=8
        )
        return d_projected, *add_partial_sums(partials, *ctx.weights), None, None


def _arguments(
    overlap: bool,
    projected: Tensor,
    conv: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    document: Tensor | None,
    heads: Heads,
) -> tuple[tuple[int, ...], Any]:
    """With `overlap`, a program's last steps serve only as the later neighbours of its own."""
    (time, batch, _), taps = projected.shape, conv.shape[2]
    width = backend.padded(max(heads.key_dim, heads.value_dim))
    height = max(backend.padded(2 * taps), min(32, (4096 if overlap else 2048) // width))
    grid = backend.blocks(time, height - overlap * (taps - 1)), 2 * heads.keys + heads.values, batch
    tensors = projected.contiguous(), conv.contiguous(), a_log, dt_bias, document
    return grid, (*tensors, time, *heads, taps, height, width)


@triton.jit
def _reaches(document, t, other, T):
    """Whether step `other` exists, and is in the document of step `t`."""
    reaches = (other >= 0) & (other < T) & (t < T)
    if document is not None:
        row = document + tl.program_id(2).to(tl.int64) * T
        reaches &= tl.load(row + t, reaches, 0) == tl.load(row + other, reaches, 0)
    return reaches


@triton.jit
def _earlier(x, stride, document, t, steps, T, live):
    """The head's input `steps` before `t`."""
    return tl.load(x + (t - steps) * stride, live & _reaches(document, t, t - steps, T), 0.0).to(tl.float32)


@triton.jit
def _convolve(x, stride, taps, document, t, T, live, W: tl.constexpr):
    total = _earlier(x, stride, document, t, 0, T, live) * tl.load(taps + W - 1, live, 0.0)
    for steps in tl.static_range(1, W):
        total += _earlier(x, stride, document, t, steps, T, live) * tl.load(taps + W - 1 - steps, live, 0.0)
    return total


@triton.jit
def _softplus(x):
    """`log(1 + e^x)`. The quotient undoes the rounding of `1 + small`, as `log1p` would."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * small / (rounded + 1e-30))


@triton.jit
def _delta_inputs(
    q, k, v, beta, g, projected, conv, a_log, dt_bias, document, T,
    HK: tl.constexpr, DK: tl.constexpr, HV: tl.constexpr, DV: tl.constexpr,
    W: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * HK * DK + 2 * HV * DV + 2 * HV
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    slot, row, stride = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.num_programs(2) * WIDTH
    token, projected = row * T + t, projected + row * WIDTH
    if slot < 2 * HK:
        channel = slot * DK + d
        y = _convolve(projected + channel, stride, conv + channel * W, document, t, T, d < DK, W)
        y *= tl.sigmoid(y)
        target = (q if slot < HK else k) + (token * HK + slot % HK) * DK + d
        tl.store(target, y * reciprocal_rms(y, EPS, 1), (t < T) & (d < DK))
    else:
        head = slot - 2 * HK
        channel = 2 * HK * DK + head * DV + d
        y = _convolve(projected + channel, stride, conv + channel * W, document, t, T, d < DV, W)
        tl.store(v + (token * HV + head) * DV + d, y * tl.sigmoid(y), (t < T) & (d < DV))
        if beta is not None:
            logits = projected + t * stride + WIDTH - 2 * HV + head
            tl.store(beta + token * HV + head, tl.sigmoid(tl.load(logits, t < T, 0.0).to(tl.float32)), t < T)
            alpha = tl.load(logits + HV, t < T, 0.0).to(tl.float32) + tl.load(dt_bias + head)
            rate = tl.exp(tl.load(a_log + head).to(tl.float32))
            tl.store(g + token * HV + head, -rate * _softplus(alpha), t < T)


@triton.jit
def _head_backward(
    grad, x, d_x, stride, taps, d_taps, document, t, T, own, live,
    NORMED: tl.constexpr, W: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    y = _convolve(x, stride, taps, document, t, T, live, W)
    sigmoid, d_y = tl.sigmoid(y), tl.load(grad, live & (t < T), 0.0).to(tl.float32)
    if NORMED:
        factor = reciprocal_rms(y * sigmoid, EPS, 1)
        d_y = norm_backward(d_y, y * sigmoid * factor, factor, 1)
    d_y *= sigmoid * (1 + y * (1 - sigmoid))
    total = d_y * tl.load(taps + W - 1, live, 0.0)
    for steps in tl.static_range(W):
        products = tl.where(own, d_y * _earlier(x, stride, document, t, steps, T, live), 0.0)
        tl.store(d_taps + W - 1 - steps, tl.sum(products, 0)[None, :], live)
        if steps > 0:
            later = tl.broadcast_to(tl.minimum(tl.arange(0, BT) + steps, BT - 1)[:, None], (BT, BD))
            d_later = tl.where(_reaches(document, t, t + steps, T), tl.gather(d_y, later, 0), 0.0)
            total += d_later * tl.load(taps + W - 1 - steps, live, 0.0)
    tl.store(d_x + t * stride, total, own & live)


@triton.jit
def _delta_inputs_backward(
    d_q, d_k, d_v, d_beta, d_g, d_gate, gate_strides, d_projected, partials,
    projected, conv, a_log, dt_bias, document, T,
    HK: tl.constexpr, DK: tl.constexpr, HV: tl.constexpr, DV: tl.constexpr,
    W: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * HK * DK + HV * DV
    WIDTH: tl.constexpr = CHANNELS + HV * DV + 2 * HV
    step, d = tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    t = tl.program_id(0).to(tl.int64) * (BT - W + 1) + step
    slot, row, stride = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.num_programs(2) * WIDTH
    token, own = row * T + t, (step < BT - W + 1) & (t < T)
    projected, d_projected = projected + row * WIDTH, d_projected + row * WIDTH
    partials += (row * tl.num_programs(0) + tl.program_id(0)) * (CHANNELS * W + 2 * HV)
    if slot < 2 * HK:
        c = slot * DK + d
        _head_backward(
            (d_q if slot < HK else d_k) + (token * HK + slot % HK) * DK + d, projected + c, d_projected + c,
            stride, conv + c * W, partials + c * W, document, t, T, own, d < DK, True, W, BT, BD,
        )  # fmt: skip
    else:
        head = slot - 2 * HK
        c = 2 * HK * DK + head * DV + d
        _head_backward(
            d_v + (token * HV + head) * DV + d, projected + c, d_projected + c,
            stride, conv + c * W, partials + c * W, document, t, T, own, d < DV, False, W, BT, BD,
        )  # fmt: skip
        passed = d_gate + row * gate_strides[0] + t * gate_strides[1] + head * gate_strides[2] + d
        tl.store(d_projected + t * stride + c + HV * DV, tl.load(passed, own & (d < DV)), own & (d < DV))
        at = t * stride + WIDTH - 2 * HV + head
        beta = tl.sigmoid(tl.load(projected + at, own, 0.0).to(tl.float32))
        tl.store(d_projected + at, tl.load(d_beta + token * HV + head, own, 0.0) * beta * (1 - beta), own)
        alpha = tl.load(projected + at + HV, own, 0.0).to(tl.float32) + tl.load(dt_bias + head)
        d_softplus = -tl.exp(tl.load(a_log + head).to(tl.float32)) * tl.load(
            d_g + token * HV + head, own, 0.0
        )
        d_alpha = d_softplus * tl.sigmoid(alpha)
        tl.store(d_projected + at + HV, d_alpha, own)
        tl.store(partials + CHANNELS * W + head, tl.sum(d_softplus * _softplus(alpha)))
        tl.store(partials + CHANNELS * W + HV + head, tl.sum(d_alpha))
