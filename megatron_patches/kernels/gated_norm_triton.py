"""RMSNorm times a gate, in one Triton kernel each way. Either factor can be left out.

Tensors are [time, batch, heads, D], with any strides but the last, so a transposed input or a gate that lies
inside a projection is read in place. The result is contiguous.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.gradients import add_product, weight_gradient
from megatron_patches.kernels.partial_sums_triton import add_partial_sums

#: The backward pass has at most this many programs, each with a partial sum of the weight's gradient.
PROGRAMS = 1024


class NormOptions(NamedTuple):
    eps: float = 0.0
    #: Scale by `1 + weight`.
    zero_centred: bool = False
    #: The gate goes through SiLU, and not a sigmoid.
    silu: bool = False


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, options: NormOptions
    ) -> Tensor:
        out = x.new_empty(x.shape, dtype=(x if weight is None else weight).dtype)
        GatedNorm.fill(out, x, gate, weight, options)
        ctx.save_for_backward(x, gate)
        ctx.weight, ctx.options = weight, options
        return out

    @staticmethod
    def fill(
        out: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, options: NormOptions
    ) -> None:
        blocks, arguments = _arguments(x, gate, weight, options)
        _gated_norm[(blocks,)](out, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, gate), weight = ctx.saved_tensors, ctx.weight
        return *_backward(grad, None, x, gate, weight, ctx.options), None


class ProjectedNorm(torch.autograd.Function):
    """`gated @ projection.T` as [time, batch, ...], where `gated` is `GatedNorm` of the other arguments.

    It does not keep `gated`: the norm's backward kernel writes it again, for the projection's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        gated: Tensor,
        projection: Tensor,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor | None,
        options: NormOptions,
    ) -> Tensor:
        ctx.save_for_backward(x, gate)
        ctx.projection, ctx.weight, ctx.options = projection, weight, options
        out = gated.new_empty(*gated.shape[:2], len(projection))
        torch.mm(gated.flatten(2).flatten(0, 1), projection.T, out=out.flatten(0, 1))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, gate), grad = ctx.saved_tensors, grad.flatten(0, 1)
        d_gated = grad @ ctx.projection
        gated = torch.empty_like(d_gated)
        grads = _backward(d_gated, gated, x, gate, ctx.weight, ctx.options)
        return None, weight_gradient(ctx.projection, add_product, grad.T, gated), *grads, None


def _backward(
    grad: Tensor, out: Tensor | None, x: Tensor, gate: Tensor | None, weight: Any, options: NormOptions
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the gate and the weight. With `out`, it also writes the result again."""
    blocks, arguments = _arguments(x, gate, weight, options)
    programs = blocks if weight is None else min(blocks, PROGRAMS)
    d_x = torch.empty_like(backend.unit_stride(x))
    d_gate = None if gate is None else gate.new_empty(gate.shape)
    partials = None if weight is None else x.new_empty(programs, x.shape[3], dtype=torch.float32)
    _gated_norm_backward[(programs,)](grad.contiguous(), out, d_x, d_x.stride(), d_gate, partials, *arguments)
    return d_x, d_gate, None if partials is None else add_partial_sums(partials, weight)[0]


def _arguments(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, options: NormOptions
) -> tuple[int, Any]:
    x, gate = backend.unit_stride(x), None if gate is None else backend.unit_stride(gate)
    rows, width = x.shape[:3].numel(), backend.padded(x.shape[3])
    height = max(1, 2048 // width)
    strides = (x if gate is None else gate).stride()
    arguments = x, x.stride(), gate, strides, weight, rows, *options, *x.shape[1:], height, width
    return backend.blocks(rows, height), arguments


@triton.jit
def _at(strides, row, batch, HEADS: tl.constexpr):
    return row // HEADS // batch * strides[0] + row // HEADS % batch * strides[1] + row % HEADS * strides[2]


@triton.jit
def norm_scale(weight, d, mask, ZERO_CENTRED: tl.constexpr):
    return tl.load(weight + d, mask, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)


@triton.jit
def reciprocal_rms(x, eps, D: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]


@triton.jit
def norm_backward(d_unit, unit, factor, D: tl.constexpr):
    """The gradient of x, where `unit = x * factor` and `factor = reciprocal_rms(x, eps, D)`."""
    return (d_unit - unit * (tl.sum(d_unit * unit, 1) / D)[:, None]) * factor


@triton.jit
def _gated_norm(
    out, x, x_strides, gate, gate_strides, weight, rows, eps, ZERO_CENTRED: tl.constexpr, SILU: tl.constexpr,
    batch, HEADS: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR)[:, None], tl.arange(0, BD)[None, :]
    mask = (row < rows) & (d < D)
    y = tl.load(x + _at(x_strides, row, batch, HEADS) + d, mask, 0.0).to(tl.float32)
    if weight is not None:
        y *= reciprocal_rms(y, eps, D) * norm_scale(weight, d, d < D, ZERO_CENTRED)
    if gate is not None:
        z = tl.load(gate + _at(gate_strides, row, batch, HEADS) + d, mask, 0.0).to(tl.float32)
        y *= z * tl.sigmoid(z) if SILU else tl.sigmoid(z)
    tl.store(out + row * D + d, y, mask)


@triton.jit
def _gated_norm_backward(
    grad, out, d_x, d_x_strides, d_gate, partials,
    x, x_strides, gate, gate_strides, weight, rows, eps, ZERO_CENTRED: tl.constexpr, SILU: tl.constexpr,
    batch, HEADS: tl.constexpr, D: tl.constexpr, BR: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    d, d_scale = tl.arange(0, BD)[None, :], tl.zeros((BR, BD), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, BR), tl.num_programs(0)):
        row = tl.cast(block, tl.int64) * BR + tl.arange(0, BR)[:, None]
        mask = (row < rows) & (d < D)
        y = tl.load(x + _at(x_strides, row, batch, HEADS) + d, mask, 0.0).to(tl.float32)
        d_y = tl.load(grad + row * D + d, mask, 0.0).to(tl.float32)
        if weight is not None:
            factor = tl.where(row < rows, reciprocal_rms(y, eps, D), 0.0)
            unit, scale = y * factor, norm_scale(weight, d, d < D, ZERO_CENTRED)
            y = unit * scale
        if gate is not None:
            z = tl.load(gate + _at(gate_strides, row, batch, HEADS) + d, mask, 0.0).to(tl.float32)
            sigmoid = tl.sigmoid(z)
            slope = sigmoid * (1 + z * (1 - sigmoid)) if SILU else sigmoid * (1 - sigmoid)
            tl.store(d_gate + row * D + d, d_y * y * slope, mask)
            opened = z * sigmoid if SILU else sigmoid
            y, d_y = y * opened, d_y * opened
        if out is not None:
            tl.store(out + row * D + d, y, mask)
        if weight is not None:
            d_scale += d_y * unit
            d_y = norm_backward(d_y * scale, unit, factor, D)
        tl.store(d_x + _at(d_x_strides, row, batch, HEADS) + d, d_y, mask)
    if weight is not None:
        tl.store(partials + tl.program_id(0) * D + d, tl.sum(d_scale, 0)[None, :], d < D)
