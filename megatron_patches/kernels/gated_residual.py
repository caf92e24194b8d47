"""The arithmetic of Qwen3.8-Next's gated residual. On a GPU the model compiles it into fused kernels."""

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
    count, rank = streams_TSH.shape[1], len(down)
    streams_TSH = streams_TSH.float()
    mean_square = torch.linalg.vecdot(streams_TSH, streams_TSH)[..., None] / streams_TSH.shape[2]
    normed_TSH = (streams_TSH * torch.rsqrt(mean_square + eps) * (1 + norm_SH.float())).to(down.dtype)
    if write is not None:
        # One product for both, padded to the multiple of 8 columns that tensor cores need.
        down = torch.cat((down, write, write.new_zeros(-(rank + count) % 8, write.shape[1])))
    low = F.linear(normed_TSH.flatten(1), down) / count
    mix_TSH = torch.sigmoid(F.linear(F.silu(low[:, :rank]), up)).view_as(normed_TSH)
    gates_TS = None if write is None else 2 * torch.sigmoid(low[:, rank : rank + count])
    return (mix_TSH * normed_TSH).sum(1) / count, gates_TS


def write(streams_TSH: Tensor, output_TH: Tensor, gates_TS: Tensor) -> Tensor:
    """`R_i + gate_i * output` for each stream."""
    return torch.addcmul(streams_TSH, gates_TS[:, :, None], output_TH[:, None])
