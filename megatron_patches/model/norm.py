"""RMSNorm where Transformer Engine's is missing."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.jit import jit_fuser
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_patches.kernels import backend, norm_cpu
from megatron_patches.kernels.gated_norm_triton import GatedNorm, NormOptions


def replicated_parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    """Zeros that every tensor-parallel rank holds; under sequence parallelism their gradients are summed."""
    parameter = nn.Parameter(
        torch.zeros(shape, dtype=config.params_dtype, device=torch.cuda.current_device())
    )
    parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return parameter


def norm_weight(config: TransformerConfig, size: int) -> nn.Parameter:
    """An RMSNorm's weight, marked so that `rmsnorm_weight_decay_mult` finds it."""
    weight = replicated_parameter(config, size)
    weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]
    return weight


def norm_options(config: TransformerConfig) -> NormOptions:
    return NormOptions(config.layernorm_epsilon, config.layernorm_zero_centered_gamma)


class RMSNorm(nn.Module):
    """Scales by `1 + weight` when the config asks for zero-centred norms."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.fused = getattr(config, "fused_kernels", False)  # Megatron's own models lack the setting
        self.weight = norm_weight(config, hidden_size)
        nn.init.constant_(self.weight, 0 if self.zero_centered_gamma else 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and backend.uses_triton(self.weight) and not torch.compiler.is_compiling():
            options = NormOptions(self.eps, self.zero_centered_gamma)
            return GatedNorm.apply(x.reshape(-1, 1, 1, x.shape[-1]), None, self.weight, options).view(x.shape)
        return _rms_norm(x, self.weight, self.zero_centered_gamma, self.eps)


@jit_fuser
def _rms_norm(x: Tensor, weight: Tensor, zero_centred: bool, eps: float) -> Tensor:
    scale = weight.float() + 1 if zero_centred else weight.float()
    if x.is_cpu:
        return norm_cpu.rms_norm(x.float(), scale, eps).to(weight.dtype)
    return F.rms_norm(x.float(), scale.shape, scale, eps).to(weight.dtype)
