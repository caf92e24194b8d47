"""The gated residual in Triton: a kernel for the read with its matrix products, and one for the write.

The read keeps only its input, each stream's 1 / RMS, and each stream's share of the R + S low-rank values.
Its backward pass goes over the streams twice: by tokens, for the gradient of those values; then by
columns, for the gradients of the streams and of all four weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.gated_read_triton import (
    read_backward_by_column,
    read_backward_by_token,
    read_forward,
)
from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd


class TritonRead(torch.autograd.Function):
    """`gated_residual.read`, with `norm` as [S * H]. It also passes the streams on, for the write.

    The gradient that comes back that way is then added in the read's kernel, and not by autograd.
    With a sublayer's output and gates, the same kernel first does that sublayer's write.
    """

    @staticmethod
    def forward(
        ctx: Any,
        streams_TSH: Tensor,
        norm: Tensor,
        down: Tensor,
        up: Tensor,
        write: Tensor | None,
        eps: float,
        *written: Tensor,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        streams_TSH, *to_write = (x.contiguous() for x in (streams_TSH, *written))
        before, streams_TSH = (streams_TSH, torch.empty_like(streams_TSH)) if written else (None, streams_TSH)
        tokens, count, hidden = streams_TSH.shape
        x_TH, rstd_TS = down.new_empty(tokens, hidden), down.new_empty(tokens, count, dtype=torch.float32)
        lows_TSR, gates_TS, gate_lows_TSS = down.new_empty(tokens, count, len(down)), None, None
        if write is not None:
            gates_TS, gate_lows_TSS = torch.empty_like(rstd_TS), rstd_TS.new_empty(tokens, count, count)
        tiles = _tiles(streams_TSH, len(down))
        read_forward[(backend.blocks(tokens, tiles["BT"]),)](
            *(streams_TSH, norm, down, up, write, x_TH, gates_TS, rstd_TS, lows_TSR, gate_lows_TSS),
            *(before, *(to_write or (None, None)), tokens, eps),
            **tiles,
        )
        ctx.save_for_backward(streams_TSH, rstd_TS, lows_TSR, gate_lows_TSS, *to_write)
        ctx.weights = norm, down, up, write
        ctx.set_materialize_grads(False)
        return x_TH, gates_TS, streams_TSH

    @staticmethod
    def backward(ctx: Any, d_x: Tensor | None, d_gates: Tensor | None, d_passed: Tensor | None) -> Any:
        streams_TSH, rstd_TS, lows_TSR, gate_lows_TSS, *written = ctx.saved_tensors
        norm, down, up, write = ctx.weights
        tokens, count, hidden = streams_TSH.shape
        d_x = down.new_zeros(tokens, hidden) if d_x is None else d_x.contiguous()
        d_gate_low = None
        if write is not None:
            d_gates = torch.zeros_like(rstd_TS) if d_gates is None else d_gates.contiguous()
            d_gate_low = down.new_empty(tokens, count)
        act_TR, d_low_TR = (down.new_empty(tokens, len(down)) for _ in range(2))
        dots_TS, d_streams = torch.empty_like(rstd_TS), torch.empty_like(streams_TSH)
        between = rstd_TS, act_TR, d_low_TR, d_gate_low, dots_TS
        tiles = _tiles(streams_TSH, len(down))
        read_backward_by_token[(backend.blocks(tokens, tiles["BT"]),)](
            streams_TSH, norm, up, d_x, d_gates, lows_TSR, gate_lows_TSS, *between, tokens, **tiles
        )
        buffers = [None if weight is None else gradient_buffer(weight) for weight in ctx.weights]
        tiles = _tiles(streams_TSH, len(down), by_column=True)
        read_backward_by_column[(backend.blocks(hidden, tiles["BH"]), count)](
            *(streams_TSH, norm, down, up, write, d_x, None if d_passed is None else d_passed.contiguous()),
            *(*between, d_streams, *buffers, tokens),
            **tiles,
        )
        pairs = zip(ctx.weights, buffers, strict=True)
        return (
            d_streams,
            *(None if buffer is None else hand_to_autograd(w, buffer) for w, buffer in pairs),
            None,
            *(_write_gradients(d_streams, *written) if written else ()),
        )


def _tiles(streams_TSH: Tensor, rank: int, by_column: bool = False) -> dict[str, int]:
    """A tile spans the whole rank, so its other sides shrink as the rank grows."""
    ranks = max(16, backend.padded(rank))
    tokens = max(16, min(64, (8192 if by_column else 16384) // ranks))
    columns = max(16, min(32 if by_column else 64, 8192 // ranks))
    stage = 4 * ranks * (tokens if by_column else columns) + 8 * tokens * columns
    stages = max(1, backend.fitting_stages(streams_TSH, 4, stage) - 1)
    sizes = {"S": streams_TSH.shape[1], "H": streams_TSH.shape[2], "R": rank}
    # Unless it is asked for 255 registers, ptxas gives a kernel that needs more only 32.
    options = {"num_warps": 8, "num_stages": stages, "maxnreg": 255}
    return sizes | {"BT": tokens, "BH": columns, "BR": ranks, **options}


class TritonWrite(torch.autograd.Function):
    """`gated_residual.write`."""

    @staticmethod
    def forward(ctx: Any, streams_TSH: Tensor, output_TH: Tensor, gates_TS: Tensor) -> Tensor:
        streams_TSH, output_TH, gates_TS = (x.contiguous() for x in (streams_TSH, output_TH, gates_TS))
        tokens, count, hidden = streams_TSH.shape
        result = torch.empty_like(streams_TSH)
        _write[(tokens,)](streams_TSH, output_TH, gates_TS, result, count, hidden, backend.padded(hidden))
        ctx.save_for_backward(output_TH, gates_TS)
        return result

    @staticmethod
    def backward(ctx: Any, grad_TSH: Tensor) -> Any:
        return grad_TSH, *_write_gradients(grad_TSH, *ctx.saved_tensors)


def _write_gradients(grad_TSH: Tensor, output_TH: Tensor, gates_TS: Tensor) -> list[Tensor]:
    (tokens, count, hidden), grads = grad_TSH.shape, [torch.empty_like(x) for x in (output_TH, gates_TS)]
    sizes = count, hidden, backend.padded(hidden)
    _write_backward[(tokens,)](grad_TSH.contiguous(), output_TH, gates_TS, *grads, *sizes)
    return grads


@triton.jit
def _write(streams, output, gates, result, S: tl.constexpr, H: tl.constexpr, BH: tl.constexpr):
    t, h = tl.program_id(0).to(tl.int64), tl.arange(0, BH)
    y = tl.load(output + t * H + h, h < H).to(tl.float32)
    for s in tl.static_range(S):
        at = (t * S + s) * H + h
        tl.store(result + at, tl.load(streams + at, h < H) + tl.load(gates + t * S + s) * y, h < H)


@triton.jit
def _write_backward(
    grad, output, gates, d_output, d_gates, S: tl.constexpr, H: tl.constexpr, BH: tl.constexpr
):
    t, h = tl.program_id(0).to(tl.int64), tl.arange(0, BH)
    y, d_y = tl.load(output + t * H + h, h < H, 0.0).to(tl.float32), tl.zeros((BH,), tl.float32)
    for s in tl.static_range(S):
        d_stream = tl.load(grad + (t * S + s) * H + h, h < H, 0.0).to(tl.float32)
        d_y += tl.load(gates + t * S + s) * d_stream
        tl.store(d_gates + t * S + s, tl.sum(d_stream * y))
    tl.store(d_output + t * H + h, d_y, h < H)
