"""Read the routers' weights right after the optimizer's step, when no rank may have all of them."""

from typing import Any

import torch
from megatron.training import get_run_config
from torch import Tensor, nn


class WeightShares:
    """Gives each element of a weight to the rank that is sure to have its new value.

    With `overlap_param_gather` that is the rank whose optimizer shard holds it: the others receive it
    during the next forward pass. Otherwise every rank has it, and the first one speaks for all.
    """

    def __init__(self, optimizer: Any) -> None:
        config = get_run_config()
        self._optimizers = getattr(optimizer, "chained_optimizers", [optimizer])
        self._is_sharded = optimizer is not None and config.optimizer.overlap_param_gather
        self._copies = config.ddp.num_distributed_optimizer_instances if self._is_sharded else 1

    @torch.no_grad()
    def logits(self, routers: list[Any], input_RH: Tensor) -> Tensor:
        """[R, E]: this rank's term of each router's logits for one input. The terms add over all ranks."""
        weight_REH = torch.stack([self._own(router, router.weight) for router in routers])
        logits_RE = (weight_REH * input_RH[:, None]).sum(-1)
        if routers[0].bias is not None:
            logits_RE += torch.stack([self._own(router, router.bias) for router in routers])
        return logits_RE / self._copies

    def _own(self, router: Any, parameter: nn.Parameter) -> Tensor:
        """The parameter, with zeros for the elements of other ranks."""
        if not self._is_sharded and router.tp_dp_cp_group.rank() == 0:
            return parameter
        own = torch.zeros_like(parameter)
        for optimizer in self._optimizers if self._is_sharded and router.tp_group.rank() == 0 else ():
            if parameter in getattr(optimizer, "model_param_gbuf_map", ()):
                span = optimizer._get_model_param_range_map(parameter)["param"]
                own.view(-1)[span.start : span.end] = parameter.view(-1)[span.start : span.end]
        return own
