"""The gated residual with its backward pass written out, for a CPU, where nothing fuses its operators.

It makes fewer passes over the streams than autograd makes through `gated_residual.py`. The few numbers that a
token has besides its streams are kept with the tokens last, where their operators are vectorised.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class CpuRead(torch.autograd.Function):
    """As `TritonRead`, in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        streams_TSH: Tensor,
        norm: Tensor,
        down: Tensor,
        up: Tensor,
        write: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        (_, count, hidden), rank = streams_TSH.shape, len(down)
        rstd_TS1 = torch.linalg.vector_norm(streams_TSH, dim=2, keepdim=True).square_()
        unit = (streams_TSH * rstd_TS1.div_(hidden).add_(eps).rsqrt_()).flatten(1)
        # The norm's scale goes into the small factors, and never multiplies the streams on its own.
        scale, both = (1 + norm) / count, down if write is None else torch.cat((down, write))
        low = (both * scale) @ unit.T
        act, gates_ST = F.silu(low[:rank]), None if write is None else low[rank:].sigmoid().mul_(2)
        mix = (act.T @ up.T).sigmoid_()
        x_TH = _weighted_sum((mix * unit).view_as(streams_TSH).unbind(1), scale.view(count, -1).unbind())
        ctx.save_for_backward(unit, rstd_TS1, mix, low, act, gates_ST, scale, both, up)
        ctx.set_materialize_grads(False)
        return x_TH, None if gates_ST is None else gates_ST.T, streams_TSH

    @staticmethod
    def backward(ctx: Any, d_x: Tensor | None, d_gates: Tensor | None, d_passed: Tensor | None) -> Any:
        unit, rstd_TS1, mix, low, act, gates_ST, scale, both, up = ctx.saved_tensors
        (tokens, count, _), rank = rstd_TS1.shape, len(act)
        shape = tokens, count, len(scale) // count
        d_normed = torch.zeros_like(mix) if d_x is None else (mix.view(shape) * d_x[:, None]).flatten(1)
        scratch = d_normed * unit
        d_mix = scratch.addcmul_(scratch, mix, value=-1)  # of the mix before its sigmoid, over the scale
        d_up, d_low = (act @ d_mix * scale).T, torch.zeros_like(low)
        d_low[:rank] = torch.ops.aten.silu_backward((up.T.contiguous() * scale) @ d_mix.T, low[:rank])
        if d_gates is not None:
            torch.addcmul(gates_ST, gates_ST, gates_ST, value=-0.5, out=d_low[rank:]).mul_(d_gates.T)
        d_both = d_low @ unit * scale
        products = torch.mul(d_normed.addmm_(d_low.T, both), unit, out=scratch)
        d_norm = products.sum(0) / count
        dots_TS1 = (torch.block_diag(*scale.view(count, -1) / shape[2]) @ products.T).T[..., None]
        d_unit = d_normed.mul_(scale).view(shape).addcmul_(unit.view(shape), dots_TS1, value=-1)
        if d_passed is None:
            d_streams = d_unit.mul_(rstd_TS1)
        else:
            d_streams = torch.addcmul(d_passed, d_unit, rstd_TS1, out=d_unit)
        return d_streams, d_norm, d_both[:rank], d_up, None if gates_ST is None else d_both[rank:], None


class CpuWrite(torch.autograd.Function):
    """`gated_residual.write`."""

    @staticmethod
    def forward(ctx: Any, streams_TSH: Tensor, output_TH: Tensor, gates_TS: Tensor) -> Tensor:
        ctx.save_for_backward(output_TH, gates_TS)
        return torch.addcmul(streams_TSH, gates_TS[:, :, None], output_TH[:, None])

    @staticmethod
    def backward(ctx: Any, grad_TSH: Tensor) -> Any:
        output_TH, gates_TS = ctx.saved_tensors
        d_output = _weighted_sum(grad_TSH.unbind(1), gates_TS[:, :, None].unbind(1))
        return grad_TSH, d_output, torch.bmm(grad_TSH, output_TH[:, :, None])[:, :, 0]


def _weighted_sum(parts: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    total = parts[0] * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total.addcmul_(part, weight)
    return total
