"""The kernels of `kernels: fused`, each against plain float64 autograd."""

import math

import torch
import torch.nn.functional as F

from megatron_patches.kernels import loss_triton
from megatron_patches.kernels.attention_inputs_triton import AttentionInputs
from megatron_patches.kernels.delta_inputs_triton import DeltaInputs, Heads
from megatron_patches.kernels.gated_norm_triton import GatedNorm, NormOptions, ProjectedNorm
from megatron_patches.kernels.gated_residual_triton import TritonRead, TritonWrite
from tests.kernels import fused_moe_cases
from tests.kernels.cases import check_loss, close, leaf

EPS = 1e-3  # large enough to show


def compare(ours, plain, inputs, weights, dtype):
    """Each output and each gradient on its own. `weights` get a `main_grad` that already holds something."""
    before = [torch.randn_like(weight, dtype=torch.float32) for weight in weights]
    for weight, start in zip(weights, before, strict=True):
        weight.main_grad = start.clone()
    exact = [tensor.detach().double().requires_grad_() for tensor in (*inputs, *weights)]
    outputs, expected = ours(*inputs, *weights), plain(*exact)
    for output, reference in zip(outputs, expected, strict=True):
        close(output, reference, dtype)
    # Not contiguous: the first two axes are swapped in memory.
    upstream = [torch.randn_like(x).transpose(0, 1).contiguous().transpose(0, 1) for x in outputs]
    torch.autograd.backward(outputs, upstream)
    torch.autograd.backward(expected, [grad.double() for grad in upstream])
    grads = [tensor.grad for tensor in inputs]
    for weight, start in zip(weights, before, strict=True):
        added = getattr(weight, "grad_added_to_main_grad", False)
        grads.append(weight.main_grad.double() - start if added else weight.grad)
    for grad, reference in zip(grads, exact, strict=True):
        close(grad, reference.grad, dtype)


def unit(x):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


def read_weights(hidden, **kind):
    width, rank = 4 * hidden, hidden // 8
    weights = [leaf(width, scale=0.3, **kind), leaf(rank, width, scale=4 * width**-0.5, **kind)]
    return [
        *weights,
        leaf(width, rank, scale=rank**-0.5, **kind),
        leaf(4, width, scale=4 * width**-0.5, **kind),
    ]


def plain_read(streams, norm, down, up, write=None):
    normed = unit(streams).flatten(1) * (1 + norm)
    x = (torch.sigmoid(F.silu(normed @ down.T / 4) @ up.T) * normed).view_as(streams).mean(1)
    return x, None if write is None else 2 * torch.sigmoid(normed @ write.T / 4)


def check_residual(tokens, hidden, writes, fp32_streams=False, kernels=(TritonRead, TritonWrite), **kind):
    """A read, a sublayer that is a product with `factor`, and the write."""
    torch.manual_seed(0)
    streams = leaf(tokens, 4, hidden, **kind | ({"dtype": torch.float32} if fp32_streams else {}))
    streams.data *= torch.tensor([0.03, 1, 3, 20], device=kind["device"])[:, None]
    weights = read_weights(hidden, **kind)

    def ours(streams, factor, norm, down, up, write=None):
        x, gates, passed = kernels[0].apply(streams, norm, down, up, write, EPS)
        return (x * factor,) if write is None else (x, gates, kernels[1].apply(passed, x * factor, gates))

    def plain(streams, factor, *weights):
        x, gates = plain_read(streams, *weights)
        if gates is None:
            return (x * factor,)
        return x, gates, streams + torch.einsum("ts,th->tsh", gates, x * factor)

    compare(ours, plain, [streams, leaf(tokens, hidden, **kind)], weights[: 3 + writes], kind["dtype"])


def check_write_and_read(tokens, hidden, fp32_streams=False, **kind):
    """One kernel writes a sublayer's output, and reads for the next."""
    torch.manual_seed(0)
    streams = leaf(tokens, 4, hidden, **kind | ({"dtype": torch.float32} if fp32_streams else {}))
    inputs = [streams, leaf(tokens, hidden, **kind), leaf(tokens, 4, **kind | {"dtype": torch.float32})]

    def ours(streams, output, gates, *weights):
        return TritonRead.apply(streams, *weights, EPS, output, gates)

    def plain(streams, output, gates, *weights):
        streams = streams + torch.einsum("ts,th->tsh", gates, output)
        return *plain_read(streams, *weights), streams

    compare(ours, plain, inputs, read_weights(hidden, **kind), kind["dtype"])


def check_projected_norm(shape, width, normed, **kind):
    """The input is transposed."""
    torch.manual_seed(0)
    (time, batch, heads, dim), options = shape, NormOptions(EPS, True)

    def ours(x, gate, projection, weight=None):
        inputs = x.transpose(0, 1), gate, weight, options
        return (ProjectedNorm.apply(GatedNorm.apply(*inputs).detach(), projection, *inputs),)

    def plain(x, gate, projection, weight=None):
        y = x.transpose(0, 1) if weight is None else unit(x.transpose(0, 1)) * (1 + weight)
        return ((y * gate.sigmoid()).flatten(2) @ projection.T,)

    weights = [leaf(width, heads * dim, scale=(heads * dim) ** -0.5, **kind), leaf(dim, **kind)]
    inputs = [leaf(batch, time, heads, dim, **kind), leaf(*shape, **kind)]
    compare(ours, plain, inputs, weights[: 1 + normed], kind["dtype"])


def check_loss_factors(**kind):
    """No token counts; the gradient is NaN or infinite; two tokens have different ones."""
    device = kind["device"]

    def scaled(grads, row_factors):
        grad_x = torch.ones(len(grads), 8, **kind)
        grads, row_factors = (
            torch.tensor(x, dtype=torch.float32, device=device) for x in (grads, row_factors)
        )
        common, is_common = loss_triton.scale_gradient(grads, row_factors, grad_x)
        return common.item(), is_common.item(), grad_x[:, 0].tolist()

    assert scaled([math.nan, 2, 2], [0, 0.5, 0.25]) == (2, True, [0, 1, 0.5])
    assert scaled([3, 5], [0, 0]) == (0, True, [0, 0])
    assert scaled([math.inf, math.inf], [1, 1])[:2] == (math.inf, True)
    assert not scaled([2, 2, 3], [1, 1, 1])[1]
    late = (torch.arange(1030, device=device) == 1029).float()
    assert not loss_triton.scale_gradient(late, torch.ones_like(late), None)[1]
    common, is_common, _ = scaled([math.nan, math.nan], [1, 1])
    assert math.isnan(common) and is_common


def check_gated_norm(shape, gate, zero_centred, **kind):
    """`zero_centred=None` leaves the norm out. The input is transposed, and the gate a slice."""
    torch.manual_seed(0)
    time, batch, heads, dim = shape
    options = NormOptions(EPS, bool(zero_centred), gate == "silu")
    inputs = [leaf(batch, time, heads, dim, **kind), leaf(time, batch, heads * dim + 24, **kind)]

    def ours(x, wide=None, weight=None):
        z = None if wide is None else wide[..., 16:-8].unflatten(2, (heads, dim))
        return (GatedNorm.apply(x.transpose(0, 1), z, weight, options),)

    def plain(x, wide=None, weight=None):
        y = x.transpose(0, 1) if weight is None else unit(x.transpose(0, 1)) * (weight + zero_centred)
        if wide is not None:
            y = y * getattr(F, gate)(wide[..., 16:-8].reshape(shape))
        return (y,)

    weights = [] if zero_centred is None else [leaf(dim, **kind)]
    if gate:
        compare(ours, plain, inputs, weights, kind["dtype"])
    else:
        both = (lambda x, weight, f=f: f(x, None, weight) for f in (ours, plain))
        compare(*both, inputs[:1], weights, kind["dtype"])


def check_attention_inputs(time, batch, groups, queries, dim, rotated, angles_by_row, **kind):
    torch.manual_seed(0)
    half = 100 * torch.rand(time, batch if angles_by_row else 1, 1, rotated // 2, device=kind["device"])
    angles = torch.cat((half, half), -1) if rotated else None

    def rotate(x):
        """As complex numbers, whose real parts are the first half of the rotated width."""
        z = torch.complex(x[..., : rotated // 2], x[..., rotated // 2 : rotated]) * (1j * half.double()).exp()
        return torch.cat((z.real, z.imag, x[..., rotated:]), -1)

    def plain(mixed, q_weight, k_weight):
        query, gate, key, value = mixed.split((queries, queries, 1, 1), 3)
        query, key = unit(query.flatten(2, 3)) * (1 + q_weight), unit(key[:, :, :, 0]) * (1 + k_weight)
        return rotate(query), rotate(key), value[:, :, :, 0], gate.flatten(3)

    compare(
        lambda *tensors: AttentionInputs.apply(*tensors, angles, NormOptions(EPS, True)),
        plain,
        [leaf(time, batch, groups, 2 * queries + 2, dim, **kind)],
        [leaf(dim, scale=0.3, **kind) for _ in range(2)],
        kind["dtype"],
    )


def check_delta_inputs(time, batch, heads, taps, documents, **kind):
    torch.manual_seed(0)
    heads, device = Heads(*heads), kind["device"]
    keys, values = heads.keys * heads.key_dim, heads.values * heads.value_dim
    starts = torch.rand(batch, time, device=device) < 0.3 * documents
    document = starts.cumsum(1) if documents else None

    def plain(projected, conv, a_log, dt_bias):
        x, gate, beta, alpha = projected.transpose(0, 1).split(
            (2 * keys + values, values, heads.values, heads.values), 2
        )
        rows = []
        for row, is_start in zip(x, starts, strict=True):
            pieces = (piece for piece in row.tensor_split(is_start.nonzero()[:, 0].tolist()) if len(piece))
            padded = (F.pad(piece.T, (taps - 1, 0)) for piece in pieces)
            rows.append(torch.cat([F.conv1d(piece, conv, groups=len(conv)).T for piece in padded]))
        q, k, v = F.silu(torch.stack(rows)).split((keys, keys, values), 2)
        q, k = (y.unflatten(2, heads[:2]) for y in (q, k))
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        g = -a_log.exp() * F.softplus(alpha + dt_bias)
        return q, k, v.unflatten(2, heads[2:]), gate.unflatten(2, heads[2:]), beta.sigmoid(), g

    weights = [leaf(2 * keys + values, 1, taps, **kind), *(leaf(heads.values, **kind) for _ in range(2))]
    projected = leaf(time, batch, 2 * keys + 2 * values + 2 * heads.values, **kind)
    projected.data[0, 0, -1], projected.data[-1, 0, -1] = 100, -100  # past what `exp` can hold
    compare(lambda *x: DeltaInputs.apply(*x, document, heads), plain, [projected], weights, kind["dtype"])


CHECKS = {
    **fused_moe_cases.CHECKS,
    "residual, whole tiles": (check_residual, (64, 128, True)),
    "residual, sizes that divide no tile": (check_residual, (70, 72, True)),
    "residual, one token": (check_residual, (1, 32, True)),
    "residual, fp32 streams": (check_residual, (5, 40, True, True)),
    "residual, the final read": (check_residual, (9, 24, False)),
    "write and read": (check_write_and_read, (67, 72)),
    "write and read, fp32 streams": (check_write_and_read, (5, 24, True)),
    "projected norm": (check_projected_norm, ((37, 3, 5, 24), 16, True)),
    "projected gate": (check_projected_norm, ((5, 2, 2, 40), 24, False)),
    "loss": (check_loss, (5, 100, 1032, True)),
    "loss, unusual factors": (check_loss_factors, ()),
    "gated norm, sigmoid": (check_gated_norm, ((37, 3, 5, 24), "sigmoid", True)),
    "gated norm, SiLU": (check_gated_norm, ((5, 2, 3, 128), "silu", False)),
    "gated norm, only the gate": (check_gated_norm, ((3, 2, 2, 2100), "sigmoid", None)),
    "gated norm, only the norm": (check_gated_norm, ((7, 1, 1, 1000), None, True)),
    "attention inputs, a quarter rotated": (check_attention_inputs, (37, 2, 2, 3, 24, 6, False)),
    "attention inputs, angles by row": (check_attention_inputs, (5, 3, 1, 1, 16, 16, True)),
    "attention inputs, no RoPE": (check_attention_inputs, (4, 1, 3, 2, 8, 0, False)),
    "delta inputs, several tiles": (check_delta_inputs, (67, 2, (1, 12, 2, 20), 4, False)),
    "delta inputs, documents": (check_delta_inputs, (61, 2, (2, 8, 2, 8), 4, True)),
    "delta inputs, shorter than the convolution": (check_delta_inputs, (2, 1, (1, 16, 1, 8), 5, False)),
}
#: At the widths of Small, and of Large where those differ.
FULL_SIZE = {
    **fused_moe_cases.FULL_SIZE,
    "residual, Small": (check_residual, (1100, 1024, True)),
    "residual, Large": (check_residual, (300, 2048, True)),
    "residual, twice Large, fp32 streams": (check_residual, (100, 4096, True, True)),
    "residual, Small, fp32 streams": (check_residual, (100, 1024, True, True)),
    "the final read": (check_residual, (300, 1024, False)),
    "write and read, Small": (check_write_and_read, (1100, 1024)),
    "write and read, Large": (check_write_and_read, (300, 2048)),
    "write and read, twice Large, fp32 streams": (check_write_and_read, (100, 4096, True)),
    "projected norm, Small": (check_projected_norm, ((600, 2, 32, 128), 1024, True)),
    "projected gate, Small": (check_projected_norm, ((600, 2, 2, 2048), 1024, False)),
    "loss, Small": (check_loss, (1100, 248_320, 1024, True)),
    "gated norm": (check_gated_norm, ((600, 2, 32, 128), "sigmoid", True)),
    "attention's gate": (check_gated_norm, ((600, 2, 2, 2048), "sigmoid", None)),
    "norm": (check_gated_norm, ((1200, 1, 1, 4096), None, True)),
    "attention inputs": (check_attention_inputs, (600, 2, 2, 8, 256, 64, False)),
    "delta inputs": (check_delta_inputs, (600, 2, (8, 128, 32, 128), 4, False)),
    "delta inputs, documents": (check_delta_inputs, (100, 2, (8, 128, 32, 128), 4, True)),
}
