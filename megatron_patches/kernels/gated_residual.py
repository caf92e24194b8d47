"""The arithmetic of Qwen3.8-Next's gated residual."""

import torch
import torch.nn.functional as F
from torch import Tensor


def read(
    streams_TSH: Tensor, norm_SH: Tensor, down: Tensor, up: Tensor, write: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    """A sublayer's input [T, H], and the gates [T, S] with which its output is written back.

    N = RMSNorm of each stream
    x = mean_i(sigmoid(up silu(down vec(N) / S))_i * N_i)
    gates = 2 sigmoid(write vec(N) / S)
    """
    count = streams_TSH.shape[1]
    normed_TSH = F.rms_norm(streams_TSH.float(), norm_SH.shape[1:], eps=eps) * (1 + norm_SH.float())
    normed_TSH = normed_TSH.to(down.dtype)
    flat = normed_TSH.flatten(1)
    mix_TSH = torch.sigmoid(F.linear(F.silu(F.linear(flat, down) / count), up)).view_as(normed_TSH)
    gates_TS = None if write is None else 2 * torch.sigmoid(F.linear(flat, write) / count)
    return (mix_TSH * normed_TSH).mean(1), gates_TS


def write(streams_TSH: Tensor, output_TH: Tensor, gates_TS: Tensor) -> Tensor:
    """`R_i + gate_i * output` for each stream."""
    return torch.addcmul(streams_TSH, gates_TS[:, :, None], output_TH[:, None])
