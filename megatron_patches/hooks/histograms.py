"""Collect a `ScoreHistogram` from Megatron's quantile routers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import ScoreHistogram
from megatron_patches.balancing.router_stats import Collector


class Histograms(Collector):
    """Reads the histograms of Megatron's routers, and fills them under a padding mask, which those refuse."""

    def __init__(self, request: ScoreHistogram, counters: dict[int, Any], experts: int) -> None:
        """`counters` are those of this rank's biased routers, by their row."""
        self.request, self.experts, self.width = request, experts, experts * request.bins // 2
        self.routers = {row: counter.router for row, counter in counters.items()}
        self.contributes = all(counter.contributes for counter in counters.values())
        for router in self.routers.values():
            router.routing = self._taking_pads(router, router.routing)

    def _taking_pads(self, router: Any, routing: Callable[..., Any]) -> Callable[..., Any]:
        def route(logits: Tensor, padding_mask: Tensor | None = None, **kwargs: Any) -> Any:
            if padding_mask is None:
                return routing(logits, **kwargs)
            if router.training and torch.is_grad_enabled() and not router.frozen_expert_bias:  # as Megatron
                scores_TE, real_T = logits.detach().flatten(0, -2).float().sigmoid(), ~padding_mask.flatten()
                router.qb_histogram += self.request.measure(
                    scores_TE, router.expert_bias, router.topk, real_T
                )
            # Without the histogram, this router is a plain `topk(sigmoid + bias)`.
            routing_type, router.routing_type = router.routing_type, "none"
            try:
                return routing(logits, padding_mask=padding_mask, **kwargs)
            finally:
                router.routing_type = routing_type

        return route

    def begin_step(self, rule: Balancer, state: Any, calibrating: bool) -> None:
        # Megatron fills these in any forward pass with gradients, also one that a callback ran between steps.
        if self.routers:
            torch._foreach_zero_([router.qb_histogram for router in self.routers.values()])

    def end_attempt(self, table: Tensor) -> None:
        histogram_REB = self._view(table)
        for row, router in self.routers.items() if self.contributes else ():
            histogram_REB[row].copy_(router.qb_histogram)

    def read(self, table: Tensor, bias_RE: Tensor) -> Tensor:
        return self._view(table)

    def _view(self, table: Tensor) -> Tensor:
        """View the table as int32 bins. They travel two to an int64; sums below 2**31 never carry over."""
        return table.view(torch.int32).view(len(table), self.experts, -1)

    def biases_changed(self, bias_RE: Tensor) -> None:
        bounds = self.request.bounds(bias_RE).unbind()
        torch._foreach_copy_([router.qb_bin_bounds for router in self.routers.values()], bounds)
