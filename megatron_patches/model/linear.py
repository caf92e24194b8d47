"""Linear layers that Megatron has only through Transformer Engine, and when a kernel may replace one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import TERowParallelLinear
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_patches.model.norm import replicated_parameter


def is_hooked(module: nn.Module) -> bool:
    """Whether something records the module's output or gradient, as `save_activations_interval` does."""
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def is_plain_product(module: Any) -> bool:
    """Whether a row-parallel layer only multiplies by its weight, so that a kernel can do it instead."""
    if type(module) not in (RowParallelLinear, TERowParallelLinear) or is_hooked(module):
        return False
    config = module.config
    return config.tensor_model_parallel_size == 1 and not (
        config.add_bias_linear
        or config.fp8
        or config.fp4
        or config.quant_recipe
        or config.delay_wgrad_compute
        or config.cpu_offloading
        or config.fine_grained_activation_offloading
    )


class ReplicatedLinear(nn.Module):
    """A linear layer that every tensor-parallel rank holds whole: `TELinear` in its `duplicated` mode."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: Callable[[Tensor], Tensor],
        bias: bool,
        **_: Any,
    ) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, output_size, input_size)
        self.bias = replicated_parameter(config, output_size) if bias else None
        if config.perform_initialization:
            # Drawn from the CPU generator, which is the same on all tensor-parallel ranks.
            self.weight.data.copy_(init_method(torch.empty(self.weight.shape)))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return F.linear(x, self.weight, self.bias), None


class NormLinearWeights(ColumnParallelLinear):
    """The weights of Transformer Engine's fused norm and linear layer, to be counted. It cannot run."""

    def __init__(self, input_size: int, output_size: int, *, config: TransformerConfig, **kwargs: Any):
        super().__init__(input_size, output_size, config=config, **kwargs)
        self.layer_norm_weight = replicated_parameter(config, input_size)
        if config.normalization != "RMSNorm":
            self.layer_norm_bias = replicated_parameter(config, input_size)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("This layer needs Transformer Engine.")
