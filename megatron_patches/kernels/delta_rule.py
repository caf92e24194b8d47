"""Gated DeltaNet's operators, with fla's signatures, for machines where fla's own cannot run."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels.delta_decays import chunk_decays
from megatron_patches.kernels.delta_rule_cpu import CpuConvolution, CpuDeltaRule
from megatron_patches.kernels.norm_cpu import CpuL2Norm

#: That of fla's `l2norm`.
L2_EPS = 1e-6


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str = "silu",
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """SiLU of a depthwise causal convolution; x is [batch, time, channels], weight [channels, width].

    `cu_seqlens` bounds the documents, with the rows counted one after the other.
    """
    _refuse(options | {"activation": activation not in ("silu", "swish")})
    width = weight.shape[1]
    if cu_seqlens is not None:
        # With a window of zeros between them, documents cannot reach each other.
        tokens, gap = x.flatten(0, 1), width - 1
        place_T = torch.arange(len(tokens), device=x.device) + gap * document_of(x, cu_seqlens).flatten()
        spaced = x.new_zeros(len(tokens) + gap * len(cu_seqlens), x.shape[-1]).index_copy(0, place_T, tokens)
        return causal_conv1d(spaced[None], weight, bias)[0][0].index_select(0, place_T).view(x.shape), None
    if x.is_cpu:
        out = CpuConvolution.apply(x.float(), weight.float(), None if bias is None else bias.float())
        return out.to(x.dtype), None
    # As a 2-d convolution in channels-last layout, which is how x lies in memory.
    image = F.pad(x, (0, 0, width - 1, 0)).transpose(1, 2).unsqueeze(-1)
    out = F.conv2d(image, weight[:, None, :, None], bias, groups=len(weight))
    return F.silu(out.squeeze(-1).transpose(1, 2)), None


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """`S_t = e^{g_t} (I - beta_t k_t k_t') S_{t-1} + beta_t k_t v_t'` and `o_t = S_t' q_t / sqrt(d)`.

    Inputs are [batch, time, heads, ...]; several value heads may share a query and key head.
    `use_qk_l2norm_in_kernel` is implemented on a CPU.

    Within a chunk the writes solve one triangular system, which
    Megatron's torch version eliminates row by row in Python. The state is zero at the start of each
    row, and of each document of `cu_seqlens`, which counts the rows one after the other.
    """
    normalises = q.is_cpu and options.pop("use_qk_l2norm_in_kernel", False)
    _refuse(options)
    if (repeats := v.shape[2] // q.shape[2]) > 1:
        q, k = q.repeat_interleave(repeats, 2), k.repeat_interleave(repeats, 2)
    batch, length, heads, key_dim = q.shape
    # With narrow heads, a CPU spends its time on the [chunk, chunk] matrices, and not on the loop.
    dtype, chunk = v.dtype, 16 if q.is_cpu and key_dim <= 16 else 32

    def chunked(x: Tensor) -> Tensor:
        """[chunks, batch * heads, chunk, dim], and on a CPU with the last two swapped."""
        x = F.pad(x.float(), (0, 0, 0, 0, 0, -length % chunk)) if length % chunk else x.float()
        x = x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4)
        return (x.mT if x.is_cpu else x).contiguous().flatten(1, 2)

    document = None
    if cu_seqlens is not None:
        document = document_of(q, cu_seqlens)
        # The last document also fills the last chunk.
        document = torch.cat((document, document[:, -1:].expand(-1, -length % chunk)), dim=1)
        document = document.unflatten(1, (-1, chunk, 1)).transpose(0, 1).repeat_interleave(heads, dim=1)
    if q.is_cpu:
        q, k, *rest = map(chunked, (q, k, v, g[..., None], beta[..., None]))
        if normalises:
            q, k = (CpuL2Norm.apply(x, -2, L2_EPS) for x in (q, k))
        out = CpuDeltaRule.apply(q, k, *rest, document).mT
    else:
        q, k, v, g, beta = map(chunked, (q * key_dim**-0.5, k, v, g[..., None], beta[..., None]))
        out = rule_on_chunks(q, k, v, g, beta, document)
    out = out.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return (out[:, :length] if length % chunk else out).to(dtype), None


def rule_on_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, document: Tensor | None
) -> Tensor:
    """The rule for scaled queries, through autograd. All are [chunks, rows, chunk, dim]."""
    (_, decay, from_start, to_end), (_, rows, _, key_dim) = chunk_decays(g, document), k.shape
    k_beta = k * beta
    system = (k_beta @ k.mT) * decay
    targets = torch.cat((v * beta, k_beta * from_start), dim=-1)
    solved = torch.linalg.solve_triangular(system, targets, upper=False, unitriangular=True)
    writes, erases = solved.split((v.shape[-1], key_dim), dim=-1)

    states, values = [q.new_zeros(rows, key_dim, v.shape[-1])], []
    for write, erase, key, keep in zip(writes, erases, (k * to_end).mT, from_start[..., -1:, :], strict=True):
        values.append(torch.baddbmm(write, erase, states[-1], alpha=-1))
        states.append(torch.baddbmm(states[-1] * keep, key, values[-1]))
    return (q * from_start) @ torch.stack(states[:-1]) + ((q @ k.mT) * decay) @ torch.stack(values)


def fla_rule(fastest: bool) -> Callable[..., Any]:
    """fla's gated delta rule. It takes FlashQLA's kernels where they are installed, but only if `fastest`.

    Otherwise its further back ends are off unless the environment asks for them, and Hopper with Triton 3.4
    to 3.7.0 goes through KDA: those releases have miscompiled fla's backward pass for a decay by head.
    """
    from fla import utils
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if fastest:
        return chunk_gated_delta_rule
    asked = [os.environ.setdefault(name, "0") != "0" for name in ("FLA_FLASH_QLA", "FLA_TILELANG")]
    miscompiles = utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1
    return gated_delta_rule_by_kda if miscompiles and not any(asked) else chunk_gated_delta_rule


def gated_delta_rule_by_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    """The same rule through fla's KDA kernels, which allow a decay for each channel of a head."""
    from fla.ops.kda import chunk_kda

    return chunk_kda(q, k, v, g[..., None].expand(k.shape).contiguous(), beta, **options)


def document_of(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """[batch, time]: a number for each token's document."""
    tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device, dtype=cu_seqlens.dtype)
    return torch.bucketize(tokens, cu_seqlens, right=True).view(x.shape[:2])


def _refuse(options: dict[str, Any]) -> None:
    """Refuse any of fla's other options that is on. Megatron passes some, switched off."""
    if used := [name for name, value in options.items() if value is not None and value is not False]:
        raise NotImplementedError(f"Gated DeltaNet's torch operators do not implement this {used[0]}.")
