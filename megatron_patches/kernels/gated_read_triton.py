"""The kernels of the gated residual's read. `gated_residual_triton.py` launches them.

A tile is BT tokens by BH columns of one stream, or by the rank R, padded to BR. The S gates are padded to
the 16 columns that a matrix product needs. Without a `write` weight, all that belongs to the gates is None.
"""

import triton
import triton.language as tl

from megatron_patches.kernels.partial_sums_triton import add_to


@triton.jit
def _tile(base, rows, row_count, columns, column_count, stride):
    """A tile of a row-major matrix, with zeros outside it."""
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(base + rows[:, None] * stride + columns[None, :], mask, 0.0)


@triton.jit
def _put(base, values, rows, row_count, columns, column_count, stride):
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    tl.store(base + rows[:, None] * stride + columns[None, :], values, mask)


@triton.jit
def _add(base, values, rows, row_count, columns, column_count, stride):
    mask = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    add_to(base + rows[:, None] * stride + columns[None, :], values, mask)


@triton.jit
def _scale(norm, h, H):
    return 1 + tl.load(norm + h, h < H, 0.0).to(tl.float32)[None, :]


@triton.jit
def read_forward(
    streams, norm, down, up, write, x, gates, rstd, lows, gate_lows, before, output, output_gates, T, eps,
    S: tl.constexpr, H: tl.constexpr, R: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    """With `before`, it first makes the streams: it writes the previous sublayer's `output` to those."""
    half: tl.constexpr = down.dtype.element_ty
    t, r, g = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.arange(0, BR), tl.arange(0, 16)
    low, gate_low = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, 16), tl.float32)
    for s in range(S):
        # The products take the stream before its norm, whose factor is known only at the end.
        share, gate_share = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, 16), tl.float32)
        squares = tl.zeros((BT, BH), tl.float32)
        if before is not None:
            output_gate = tl.load(output_gates + t * S + s, t < T, 0.0)[:, None]
        for first in range(0, H, BH):
            h = first + tl.arange(0, BH)
            if before is None:
                stream = _tile(streams + s * H, t, T, h, H, S * H).to(tl.float32)
            else:
                written = _tile(before + s * H, t, T, h, H, S * H) + output_gate * _tile(
                    output, t, T, h, H, H
                )
                _put(streams + s * H, written, t, T, h, H, S * H)
                stream = written.to(streams.dtype.element_ty).to(tl.float32)
            squares += stream * stream
            scaled = (stream * _scale(norm + s * H, h, H)).to(half)
            share = tl.dot(scaled, tl.trans(_tile(down + s * H, r, R, h, H, S * H)), share)
            if write is not None:
                gate_share = tl.dot(scaled, tl.trans(_tile(write + s * H, g, S, h, H, S * H)), gate_share)
        factor = tl.rsqrt(tl.sum(squares, 1) / H + eps)
        tl.store(rstd + t * S + s, factor, t < T)
        share *= factor[:, None] / S
        low += share
        _put(lows + s * R, share, t, T, r, R, S * R)
        if write is not None:
            gate_share *= factor[:, None] / S
            gate_low += gate_share
            _put(gate_lows + s * S, gate_share, t, T, g, S, S * S)
    if write is not None:
        _put(gates, 2 * tl.sigmoid(gate_low), t, T, g, S, S)
    act = (low * tl.sigmoid(low)).to(half)
    tl.debug_barrier()  # other threads read `rstd` and the streams back
    mixed = tl.zeros((BT, BH), tl.float32)
    for step in range(tl.cdiv(H, BH) * S):  # one loop, so that loads run ahead across the streams
        i, h = step % S, step // S * BH + tl.arange(0, BH)
        mix = tl.sigmoid(tl.dot(act, tl.trans(_tile(up + i * H * R, h, H, r, R, R))))
        unit = _tile(streams + i * H, t, T, h, H, S * H) * tl.load(rstd + t * S + i, t < T, 0.0)[:, None]
        mixed = tl.where(i == 0, 0.0, mixed) + mix * unit * _scale(norm + i * H, h, H)
        if i == S - 1:
            _put(x, mixed / S, t, T, h, H, H)


@triton.jit
def read_backward_by_token(
    streams, norm, up, d_x, d_gates, lows, gate_lows, rstd, acts, d_lows, d_gate_lows, dots, T,
    S: tl.constexpr, H: tl.constexpr, R: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    """Writes the activation, the low-rank values' gradients over S, and `dots`.

    `dots` is the mean of a normed stream times its gradient, which the norm's backward pass needs.
    """
    half: tl.constexpr = up.dtype.element_ty
    t, r, g = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.arange(0, BR), tl.arange(0, 16)
    low = _sum_of_shares(lows, t, T, r, R, S)
    act = (low * tl.sigmoid(low)).to(half)
    _put(acts, act, t, T, r, R, R)
    d_act, dot_TS = tl.zeros((BT, BR), tl.float32), tl.zeros((BT, 16), tl.float32)
    for s in range(S):
        factor, products = tl.load(rstd + t * S + s, t < T, 0.0)[:, None] / S, tl.zeros((BT, BH), tl.float32)
        for first in range(0, H, BH):
            h = first + tl.arange(0, BH)
            weight = _tile(up + s * H * R, h, H, r, R, R)
            mix = tl.sigmoid(tl.dot(act, tl.trans(weight)))
            normed = _tile(streams + s * H, t, T, h, H, S * H) * factor * _scale(norm + s * H, h, H)
            product = _tile(d_x, t, T, h, H, H) * normed * mix
            products += product
            d_act = tl.dot((product * (1 - mix)).to(half), weight, d_act)
        dot_TS += tl.where(g[None, :] == s, tl.sum(products, 1)[:, None], 0.0)
    low = _sum_of_shares(lows, t, T, r, R, S)  # again, so that it holds no registers during the loop
    d_low = d_act * tl.sigmoid(low) * (1 + low * (1 - tl.sigmoid(low)))
    _put(d_lows, d_low / S, t, T, r, R, R)
    if gate_lows is not None:
        gate = tl.sigmoid(_sum_of_shares(gate_lows, t, T, g, S, S))
        d_gate_low = _tile(d_gates, t, T, g, S, S) * 2 * gate * (1 - gate)
        _put(d_gate_lows, d_gate_low / S, t, T, g, S, S)
    for i in tl.static_range(S):
        dot = tl.sum(d_low * _tile(lows + i * R, t, T, r, R, S * R), 1)
        if gate_lows is not None:
            dot += tl.sum(d_gate_low * _tile(gate_lows + i * S, t, T, g, S, S * S), 1)
        dot_TS += tl.where(g[None, :] == i, dot[:, None], 0.0)
    _put(dots, dot_TS / H, t, T, g, S, S)


@triton.jit
def _sum_of_shares(shares, t, T, columns, WIDTH: tl.constexpr, S: tl.constexpr):
    total = _tile(shares, t, T, columns, WIDTH, S * WIDTH).to(tl.float32)
    for s in tl.static_range(1, S):
        total += _tile(shares + s * WIDTH, t, T, columns, WIDTH, S * WIDTH)
    return total


@triton.jit
def read_backward_by_column(
    streams, norm, down, up, write, d_x, d_passed, rstd, acts, d_lows, d_gate_lows, dots,
    d_streams, d_norm, d_down, d_up, d_write, T,
    S: tl.constexpr, H: tl.constexpr, R: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    """A program owns its columns of every weight, so it adds their gradients without atomics."""
    half: tl.constexpr = up.dtype.element_ty
    h, s = tl.program_id(0) * BH + tl.arange(0, BH), tl.program_id(1)
    r, g = tl.arange(0, BR), tl.arange(0, 16)
    scale, down_RH = _scale(norm + s * H, h, H), _tile(down + s * H, r, R, h, H, S * H)
    up_RH = tl.trans(_tile(up + s * H * R, h, H, r, R, R))
    if write is not None:
        write_SH = _tile(write + s * H, g, S, h, H, S * H)
    d_down_RH, d_up_RH = tl.zeros((BR, BH), tl.float32), tl.zeros((BR, BH), tl.float32)
    d_write_SH, d_scale = tl.zeros((16, BH), tl.float32), tl.zeros((BT, BH), tl.float32)
    for first in range(0, T, BT):
        t = first + tl.arange(0, BT).to(tl.int64)
        act, d_low = _tile(acts, t, T, r, R, R), _tile(d_lows, t, T, r, R, R)
        factor = tl.load(rstd + t * S + s, t < T, 0.0)[:, None]
        unit = _tile(streams + s * H, t, T, h, H, S * H) * factor
        normed, mix = unit * scale, tl.sigmoid(tl.dot(act, up_RH))
        d_normed = _tile(d_x, t, T, h, H, H) * mix / S
        d_up_RH = tl.dot(tl.trans(act), (d_normed * normed * (1 - mix)).to(half), d_up_RH)
        d_down_RH = tl.dot(tl.trans(d_low), normed.to(half), d_down_RH)
        d_normed = tl.dot(d_low, down_RH, d_normed)
        if write is not None:
            d_gate_low = _tile(d_gate_lows, t, T, g, S, S)
            d_write_SH = tl.dot(tl.trans(d_gate_low), normed.to(half), d_write_SH)
            d_normed = tl.dot(d_gate_low, write_SH, d_normed)
        d_scale += d_normed * unit
        d_stream = (d_normed * scale - unit * tl.load(dots + t * S + s, t < T, 0.0)[:, None]) * factor
        if d_passed is not None:
            d_stream += _tile(d_passed + s * H, t, T, h, H, S * H)
        _put(d_streams + s * H, d_stream, t, T, h, H, S * H)
    add_to(d_norm + s * H + h, tl.sum(d_scale, 0), h < H)
    _add(d_down + s * H, d_down_RH, r, R, h, H, S * H)
    _add(d_up + s * H * R, tl.trans(d_up_RH), h, H, r, R, R)
    if write is not None:
        _add(d_write + s * H, d_write_SH, g, S, h, H, S * H)
