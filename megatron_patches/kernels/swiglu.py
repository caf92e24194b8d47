"""`scale * silu(gate) * up` with one scale a row, and its backward. `gate_up` is [A, 2F], gate first."""

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(gate_up: Tensor, scales_A1: Tensor) -> Tensor:
    gate_AF, up_AF = _halves(gate_up)
    return F.silu(gate_AF).mul_(up_AF).mul_(scales_A1)


def swiglu_backward(grad_AF: Tensor, gate_up: Tensor, scales_A1: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate_up` and of the scales, and the activation, computed again."""
    gate_AF, up_AF = _halves(gate_up.float())
    silu_AF, grad_AF, out = F.silu(gate_AF), grad_AF.float(), torch.empty_like(gate_up)
    unscaled_AF = silu_AF * up_AF
    scale_grads_A1 = torch.linalg.vecdot(grad_AF, unscaled_AF)[:, None]
    grad_AF, (gate_grads_AF, up_grads_AF) = grad_AF * scales_A1, out.chunk(2, dim=1)
    torch.mul(grad_AF, silu_AF, out=up_grads_AF)
    torch.mul(torch.ops.aten.silu_backward(grad_AF, gate_AF), up_AF, out=gate_grads_AF)
    return out, scale_grads_A1, unscaled_AF.mul_(scales_A1).to(gate_up.dtype)


def _halves(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    gate_AF, up_AF = gate_up.chunk(2, dim=1)
    # On a CPU, `exp` is not vectorised over short rows that are apart.
    return gate_AF.contiguous() if gate_up.is_cpu else gate_AF, up_AF
