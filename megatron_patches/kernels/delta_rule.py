"""Gated DeltaNet's operators, with fla's signatures, for machines where fla's own cannot run."""

from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 32


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> tuple[Tensor, None]:
    """SiLU of a depthwise causal convolution; x is [batch, time, channels], weight [channels, width]."""
    width = weight.shape[1]
    # As a 2-d convolution in channels-last layout, which is how x lies in memory.
    image = F.pad(x, (0, 0, width - 1, 0)).transpose(1, 2).unsqueeze(-1)
    out = F.conv2d(image, weight[:, None, :, None], bias, groups=len(weight))
    return F.silu(out.squeeze(-1).transpose(1, 2)), None


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """`S_t = e^{g_t} (I - beta_t k_t k_t') S_{t-1} + beta_t k_t v_t'` and `o_t = S_t' q_t / sqrt(d)`.

    Inputs are [batch, time, heads, ...]. Within a chunk the writes solve one triangular system, which
    Megatron's torch version eliminates row by row in Python.
    """
    batch, length, heads, key_dim = q.shape
    dtype = v.dtype

    def chunked(x: Tensor) -> Tensor:
        """[chunks, batch * heads, CHUNK, dim]"""
        x = F.pad(x.float(), (0, 0, 0, 0, 0, -length % CHUNK)) if length % CHUNK else x.float()
        return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).flatten(1, 2).contiguous()

    q, k, v, g, beta = map(chunked, (q * key_dim**-0.5, k, v, g[..., None], beta[..., None]))
    g = g.cumsum(-2)
    causal = torch.ones(CHUNK, CHUNK, device=q.device).tril()
    # Decays below e^-30 are nothing in fp32, and their products are denormals, which stall a CPU.
    decay = (g - g.mT).clamp(-30, 0).exp() * causal
    from_start, to_end = g.clamp(min=-30).exp(), decay[..., -1, :, None]

    k_beta = k * beta
    system = (k_beta @ k.mT) * decay
    targets = torch.cat((v * beta, k_beta * from_start), dim=-1)
    solved = torch.linalg.solve_triangular(system, targets, upper=False, unitriangular=True)
    writes, erases = solved.split((v.shape[-1], key_dim), dim=-1)

    states, values = [q.new_zeros(batch * heads, key_dim, v.shape[-1])], []
    for write, erase, key, keep in zip(writes, erases, (k * to_end).mT, from_start[..., -1:, :], strict=True):
        values.append(torch.baddbmm(write, erase, states[-1], alpha=-1))
        states.append(torch.baddbmm(states[-1] * keep, key, values[-1]))
    out = (q * from_start) @ torch.stack(states[:-1]) + ((q @ k.mT) * decay) @ torch.stack(values)
    out = out.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return out[:, :length].to(dtype), None


def fla_refuses_gated_backward() -> bool:
    """On Hopper, Triton 3.4 to 3.7.0 miscompiles that kernel; fla then raises unless it has TileLang."""
    from fla import utils

    miscompiles = utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1
    return miscompiles and find_spec("tilelang") is None


def gated_delta_rule_by_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
    """The same rule through fla's KDA kernels, which allow a decay for each channel of a head."""
    from fla.ops.kda import chunk_kda

    return chunk_kda(q, k, v, g[..., None].expand(k.shape).contiguous(), beta)
