"""Run Megatron's `gradient_accumulation_fusion` without Apex."""

import types

from torch import Tensor

from megatron_patches.compat.patch import replace
from megatron_patches.kernels.gradients import add_product


def accumulate_gradients_without_apex() -> None:
    """Give Megatron's linear layers the two functions of Apex that add a product to a gradient buffer.

    Both are one call of cuBLAS, which torch can make too.
    """
    from megatron.core.tensor_parallel import layers

    if layers._grad_accum_fusion_available:
        return

    def accumulate(inputs: Tensor, grad: Tensor, buffer: Tensor) -> None:
        add_product(buffer, grad.flatten(0, -2).T, inputs.flatten(0, -2))

    replace(layers, "_grad_accum_fusion_available", True)
    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )
