"""Stands in for `transformer_engine_torch`, Transformer Engine's compiled extension, in plain torch.

It has the calls of fp32 and bf16 training. Each is as strict as the compiled one about layouts and types,
and any other call raises an error that names it.
"""

import enum
import functools

import torch
import torch.nn.functional as F

DType = enum.IntEnum(
    "DType",
    {"kByte": 0, "kInt32": 2, "kFloat32": 4, "kFloat16": 5, "kBFloat16": 6}
    | {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat4E2M1": 10},
)
_TORCH_DTYPES = {DType.kFloat32: torch.float32, DType.kFloat16: torch.half, DType.kBFloat16: torch.bfloat16}


class _OpenEnum(type):
    """A compiled class or enum. Its members are made when TE first asks for them."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return vars(cls)[name]


@functools.cache
def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    if name[0].isupper():
        return _OpenEnum(name, (), {})

    def missing(*args, **kwargs):
        raise NotImplementedError(f"{__file__} has no stand-in for transformer_engine_torch.{name}.")

    return missing


def get_cudnn_version():
    return 92000


def get_cublasLt_version():
    return 130000


def get_num_cublas_streams():
    return 1


def get_fused_attn_backend(*problem):
    """None, so TE takes its unfused attention, which is Python."""
    return __getattr__("NVTE_Fused_Attn_Backend").NVTE_No_Backend


def _dense(*tensors):
    """The kernels take a pointer and a shape, so they would misread any other strides."""
    assert all(x.is_contiguous() for x in tensors), [(x.shape, x.stride()) for x in tensors]
    return [x.float() for x in tensors]


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS counts columns first, so its A times B is torch's B times A."""
    assert a.dtype == b.dtype, (a.dtype, b.dtype)
    a, b = _dense(a, b)
    a = a.flatten(0, -2)
    return (b.flatten(0, -2).T if transpose_b else b) @ (a.T if transpose_a else a)


def _store(out, value, accumulate):
    return out.copy_(value.view_as(out) + out if accumulate else value.view_as(out))


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, *options, alpha, **_):
    _, gelu, _, is_backward, _, _, accumulate, _ = options
    assert quantizer is None and not gelu
    value, bias_grad = alpha * _product(a, transpose_a, b, transpose_b), None
    if bias is not None and is_backward:
        bias_grad = b.float().flatten(0, -2).sum(0).to(bias.dtype)
    elif bias is not None:
        value += bias
    if out is None:
        out, accumulate = torch.empty_like(value, dtype=_TORCH_DTYPES.get(dtype, a.dtype)), False
    return _store(out, value, accumulate), bias_grad, None, None


def te_general_grouped_gemm(all_a, transpose_a, all_b, transpose_b, outs, _, rows, biases, *options):
    _, is_one_output, _, is_backward, _, _, accumulate, _, _ = options
    outs = outs[0].split(rows) if is_one_output else outs
    for a, b, out, bias in zip(all_a, all_b, outs, biases, strict=True):
        value = _product(a, transpose_a, b, transpose_b)
        if bias.numel() and is_backward:
            bias.copy_(b.sum(0))
        elif bias.numel():
            value += bias
        _store(out, value, accumulate)
    return biases


def _norm(x, weight, eps, dtype, zero_centred, bias=None):
    x, weight = _dense(x, weight)
    mean = None if bias is None else x.mean(-1)
    x = x if bias is None else x - mean[..., None]
    inverse = (x.square().mean(-1) + eps).rsqrt()
    y = x * inverse[..., None] * (weight + zero_centred)
    return (y if bias is None else y + bias).to(_TORCH_DTYPES[dtype]), mean, inverse


def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centred):
    assert out is None and quantizer is None
    return _norm(x, weight, eps, dtype, zero_centred)


def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centred):
    assert out is None and quantizer is None
    return _norm(x, weight, eps, dtype, zero_centred, bias)


def _norm_backward(grad, x, mean, inverse, weight, zero_centred):
    grad = grad.float().reshape(x.shape)
    unit = (x.float() if mean is None else x - mean[..., None]) * inverse[..., None]
    scaled = grad * (weight.float() + zero_centred)
    along = unit * (scaled * unit).mean(-1, keepdim=True)
    if mean is not None:
        along += scaled.mean(-1, keepdim=True)
    sums = (part.flatten(0, -2).sum(0).to(weight.dtype) for part in (grad * unit, grad))
    return ((scaled - along) * inverse[..., None]).to(x.dtype), *sums


def rmsnorm_bwd(grad, x, inverse, weight, margin, zero_centred):
    return _norm_backward(grad, x, None, inverse, weight, zero_centred)[:2]


def layernorm_bwd(grad, x, mean, inverse, weight, margin, zero_centred):
    return _norm_backward(grad, x, mean, inverse, weight, zero_centred)


def _rotate(direction, x_SBHD, angles, starts, layout, interleaved, cu_seqlens, cp_size, cp_rank):
    assert starts is None and cu_seqlens is None and not interleaved and cp_size == 1
    assert angles.dtype == torch.float32 and angles.shape[1:3] == (1, 1), "one table for the whole batch"
    half = angles.shape[-1] // 2
    first, second, rest = x_SBHD.float().tensor_split((half, 2 * half), -1)
    turned = torch.complex(first, second) * torch.exp(1j * direction * angles[: len(x_SBHD), ..., :half])
    return torch.cat((turned.real, turned.imag, rest), -1).to(x_SBHD.dtype)


fused_rope_forward, fused_rope_backward = functools.partial(_rotate, 1), functools.partial(_rotate, -1)


def convert_thd_to_bshd(x_THD, cu_seqlens, batch, length):
    assert cu_seqlens.dtype == torch.int32 and len(cu_seqlens) == batch + 1
    rows = x_THD.split(cu_seqlens.diff().tolist())
    assert max(map(len, rows)) <= length
    return torch.stack([F.pad(row, (0, 0, 0, 0, 0, length - len(row))) for row in rows])


def convert_bshd_to_thd(x_BSHD, cu_seqlens, tokens):
    assert tokens == cu_seqlens[-1]
    return torch.cat([row[:length] for row, length in zip(x_BSHD, cu_seqlens.diff(), strict=True)])


def _columns(lists):
    """The multi-tensor kernels take one type for each list, and one size for each column."""
    assert all(len({x.dtype for x in tensors}) == 1 for tensors in lists)
    for column in zip(*lists, strict=True):
        assert len({x.numel() for x in _dense(*column)}) == 1
        yield [x.detach().view(-1) for x in column]


def multi_tensor_l2norm(chunk, skip, lists, per_tensor):
    norms = torch.stack([x.float().norm() for (x,) in _columns(lists)])
    return norms.norm()[None], norms if per_tensor else norms[:0]


def multi_tensor_scale(chunk, skip, lists, scale):
    for source, target in _columns(lists):
        target.copy_(source.float() * scale)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_adam(chunk, skip, lists, lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay):
    assert type(step) is int, f"pybind11 takes no {type(step).__name__} for an int"
    for grad, weight, mean, square in _columns(lists):
        grad = grad if decoupled else grad + decay * weight
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        first, second = (1 - beta1**step, 1 - beta2**step) if corrects_bias else (1, 1)
        move = mean / first / ((square / second).sqrt() + eps)
        weight -= lr * (move + decay * weight if decoupled else move)
