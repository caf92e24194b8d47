"""From attention's projection to its inputs in one Triton kernel each way: the split, QK-norm and RoPE.

The projection is Megatron's [time, batch, groups, 2 * Q + 2, D]: a group's Q queries, their Q gates, its key
and its value. The backward pass writes the projection's whole gradient, so autograd joins nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.gated_norm_triton import NormOptions, norm_backward, norm_scale, reciprocal_rms
from megatron_patches.kernels.partial_sums_triton import add_partial_sums


class AttentionInputs(torch.autograd.Function):
    """Query, key and value as [time, batch, heads, D], and the gate as [time, batch, groups, Q * D].

    `angles` is Megatron's [time, 1 or batch, 1, rotated width], whose two halves are equal, or None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        mixed: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        angles: Tensor | None,
        options: NormOptions,
    ) -> tuple[Tensor, ...]:
        time, batch, groups, heads, dim = mixed.shape
        queries = heads // 2 - 1
        query, key = (mixed.new_empty(time, batch, groups * count, dim) for count in (queries, 1))
        AttentionInputs.fill(query, key, mixed, q_weight, k_weight, angles, options)
        ctx.save_for_backward(mixed, angles)
        ctx.weights, ctx.options = (q_weight, k_weight), options
        return query, key, mixed[:, :, :, -1], mixed[:, :, :, queries:-2].flatten(3)

    @staticmethod
    def fill(query: Tensor, key: Tensor, *inputs: Any) -> None:
        grid, arguments = _arguments(*inputs)
        _attention_inputs[grid](query, key, *arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (mixed, angles), (q_weight, k_weight) = ctx.saved_tensors, ctx.weights
        grid, arguments = _arguments(mixed, q_weight, k_weight, angles, ctx.options)
        grads = tuple(map(backend.unit_stride, grads))
        d_mixed = mixed.new_empty(mixed.shape)
        partials = mixed.new_empty(grid[0] * grid[1], 2 * mixed.shape[4], dtype=torch.float32)
        strides = (grad.stride() for grad in grads)
        _attention_inputs_backward[grid](*grads, *strides, d_mixed, partials, *arguments)
        return d_mixed, *add_partial_sums(partials, *ctx.weights), None, None


def _arguments(
    mixed: Tensor, q_weight: Tensor, k_weight: Tensor, angles: Tensor | None, options: NormOptions
) -> tuple[tuple[int, int], Any]:
    time, batch, groups, heads, dim = mixed.shape
    width, rotated = backend.padded(dim), 0
    strides: tuple[int, ...] = 0, 0
    if angles is not None:
        angles = backend.unit_stride(angles)
        rotated, strides = angles.shape[3], angles.expand(time, batch, 1, -1).stride()[:2]
    height = max(1, 1024 // width)
    tensors = mixed.contiguous(), q_weight, k_weight, angles, strides
    sizes = groups, heads // 2 - 1, dim, rotated, height, width
    grid = backend.blocks(time * batch, height), groups
    return grid, (*tensors, time * batch, batch, options.eps, options.zero_centred, *sizes)


@triton.jit
def _rotation(angles, strides, t, T, batch, d, ROTATED: tl.constexpr):
    """For `y[d] = x[d] * cos + x[partner] * sin`. Past the rotated width the angle is 0."""
    angle = tl.load(
        angles + t // batch * strides[0] + t % batch * strides[1] + d, (t < T) & (d < ROTATED), 0.0
    )
    is_first = d < ROTATED // 2
    partner = tl.where(is_first, d + ROTATED // 2, d - ROTATED // 2)
    return tl.cos(angle.to(tl.float32)), tl.where(is_first, -1, 1) * tl.sin(angle.to(tl.float32)), partner


@triton.jit
def _attention_inputs(
    query, key, mixed, q_weight, k_weight, angles, angle_strides, T, batch, eps, ZERO_CENTRED: tl.constexpr,
    G: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    group, mask = t * G + tl.program_id(1), (t < T) & (d < D)
    if angles is not None:
        cos, sin, partner = _rotation(angles, angle_strides, t, T, batch, d, ROTATED)
    for head in tl.static_range(Q + 1):  # the key comes last
        source = mixed + (group * (2 * Q + 2) + (head if head < Q else 2 * Q)) * D
        weight = q_weight if head < Q else k_weight
        x = tl.load(source + d, mask, 0.0).to(tl.float32)
        y = x * norm_scale(weight, d, d < D, ZERO_CENTRED)
        if angles is not None:
            other = tl.load(source + partner, mask & (d < ROTATED), 0.0)
            y = y * cos + other * norm_scale(weight, partner, d < ROTATED, ZERO_CENTRED) * sin
        target = query + (group * Q + head) * D if head < Q else key + group * D
        tl.store(target + d, y * reciprocal_rms(x, eps, D), mask)


@triton.jit
def _head(base, strides, t, batch, head):
    return base + t // batch * strides[0] + t % batch * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def _attention_inputs_backward(
    d_query, d_key, d_value, d_gate, q_strides, k_strides, v_strides, gate_strides, d_mixed, partials,
    mixed, q_weight, k_weight, angles, angle_strides, T, batch, eps, ZERO_CENTRED: tl.constexpr,
    G: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    group, mask = tl.program_id(1), (t < T) & (d < D)
    first = (t * G + group) * (2 * Q + 2) * D + d
    partials += (tl.program_id(0).to(tl.int64) * G + group) * 2 * D + d
    if angles is not None:
        cos, sin, partner = _rotation(angles, angle_strides, t, T, batch, d, ROTATED)
    d_scale = tl.zeros((BT, BD), tl.float32)
    for head in tl.static_range(Q + 1):
        if head < Q:
            grad, at = _head(d_query, q_strides, t, batch, group * Q + head), first + head * D
            beside = _head(d_gate, gate_strides, t, batch, group) + head * D
        else:
            grad, at = _head(d_key, k_strides, t, batch, group), first + 2 * Q * D
            beside = _head(d_value, v_strides, t, batch, group)
        # A query's gate and the key's value only pass through.
        tl.store(d_mixed + at + (Q * D if head < Q else D), tl.load(beside + d, mask), mask)
        d_y = tl.load(grad + d, mask, 0.0).to(tl.float32)
        if angles is not None:
            d_y = d_y * cos - tl.load(grad + partner, mask & (d < ROTATED), 0.0) * sin
        x = tl.load(mixed + at, mask, 0.0).to(tl.float32)
        factor = tl.where(t < T, reciprocal_rms(x, eps, D), 0.0)
        scale = norm_scale(q_weight if head < Q else k_weight, d, d < D, ZERO_CENTRED)
        tl.store(d_mixed + at, norm_backward(d_y * scale, x * factor, factor, D), mask)
        d_scale += d_y * x * factor
        if head >= Q - 1:
            tl.store(partials + (head - Q + 1) * D, tl.sum(d_scale, 0)[None, :], d < D)
            d_scale = tl.zeros((BT, BD), tl.float32)
