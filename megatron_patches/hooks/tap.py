"""Count what one router dispatches, on any Megatron router, without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from torch import Tensor, nn

from megatron_patches.runs.metrics import OUTPUT_UNIT


@dataclass
class Switch:
    """Shared by all taps: what the model is doing now."""

    training: bool = False
    validating: bool = False
    #: Also compute the costly signals.
    detailed: bool = False


def in_backward() -> bool:
    """Every kind of recompute runs inside the backward pass, whatever it does with grad mode."""
    return torch._C._current_graph_task_id() != -1


class RouterTap:
    """Collects the counts of each call of a router, and its tallies, until they are taken."""

    def __init__(self, model: nn.Module, layer: Any, switch: Switch) -> None:
        self.model = model
        self.router: Any = layer.router
        self.switch = switch
        self.calls: list[Tensor] = []
        self.tallies: dict[str, Any] = {}
        #: Called with each counted call's input, mask of real tokens and counts.
        self.listener: Callable[[Tensor, Tensor | None, Tensor], None] | None = None
        self._logits: Tensor | None = None
        self._real_T1: Tensor | None = None
        self._drops = self.router.config.moe_expert_capacity_factor is not None
        self.router.register_forward_hook(self._after_router, with_kwargs=True)
        layer.register_forward_hook(self._after_layer)
        if self._drops:
            self.router.routing = self._keeping_logits(self.router.routing)

    def take(self) -> tuple[list[Tensor], dict[str, Any]]:
        taken, self.calls, self.tallies = (self.calls, self.tallies), [], {}
        return taken

    def is_frozen(self) -> bool:
        """A router that was frozen in any of the usual ways keeps its bias, and is still counted."""
        router = self.router
        learns = router.training and router.weight.requires_grad
        return bool(router.frozen_expert_bias or router.is_hash_layer or not learns)

    def is_counting(self) -> bool:
        return self.switch.validating or (self.switch.training and self.model.training and not in_backward())

    def _keeping_logits(self, routing: Callable[..., Any]) -> Callable[..., Any]:
        def routing_and_keep(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._logits = logits.detach()
            return routing(logits, *args, **kwargs)

        return routing_and_keep

    @torch.no_grad()
    def _after_router(self, router: Any, args: Any, kwargs: Any, output: tuple[Tensor, Tensor]) -> None:
        logits, self._logits = self._logits, None
        if not self.is_counting():
            return
        padding = args[1] if len(args) > 1 else kwargs.get("padding_mask")
        real_T1 = self._real_T1 = None if padding is None else ~padding.reshape(-1, 1).bool()
        weights, chosen = output
        if logits is not None and not router.is_hash_layer:
            # The balancer must see what was asked for: capacity hides the overload that it should cure.
            chosen = self._choose(logits, router.expert_bias)
            self._tally("dropped", weights.gather(1, chosen) == 0, real_T1)
        self.calls.append(self._count(chosen, real_T1))
        if self.listener is not None:
            self.listener(args[0], real_T1, self.calls[-1])
        if self.switch.detailed and router.expert_bias is not None:
            unbiased_TK = self._choose(router.gating(args[0]) if logits is None else logits, None)
            if chosen.dtype == torch.bool:
                kept_TK = chosen.gather(1, unbiased_TK)
            else:
                kept_TK = (unbiased_TK[:, :, None] == chosen[:, None]).any(-1)
            self._tally("overridden", ~kept_TK, real_T1)

    @torch.no_grad()
    def _after_layer(self, layer: nn.Module, args: Any, output: tuple[Tensor, ...]) -> None:
        if not (self.switch.detailed and self.is_counting()):
            return
        calls: Any = 1
        if (real_T1 := self._real_T1) is None:
            magnitude = output[0].abs().mean(dtype=torch.float32)
        else:
            magnitude_T1 = output[0].abs().mean(-1, dtype=torch.float32).view(-1, 1)
            magnitude, calls = magnitude_T1.where(real_T1, 0).sum() / real_T1.sum(), real_T1.any().long()
        self._tally("output_sum", (magnitude.nan_to_num(0, 0).double() / OUTPUT_UNIT).long(), None)
        self.tallies["output_calls"] = self.tallies.get("output_calls", 0) + calls

    def _count(self, chosen: Tensor, real_T1: Tensor | None) -> Tensor:
        """`chosen` is a [T, E] mask, or [T, K] indices in which -1 is no expert."""
        if real_T1 is None and hasattr(chosen, "assignments"):
            return chosen.assignments.counts()  # our router has sorted its choices already
        if chosen.dtype == torch.bool:
            return (chosen if real_T1 is None else chosen & real_T1).sum(0)
        valid_TK = chosen >= 0 if real_T1 is None else (chosen >= 0) & real_T1
        counts_E = torch.zeros(self.router.num_experts, dtype=torch.int64, device=chosen.device)
        return counts_E.scatter_add_(0, chosen.flatten().long().clamp(min=0), valid_TK.flatten().long())

    def _choose(self, logits: Tensor, bias_E: Tensor | None) -> Tensor:
        config = self.router.config
        return topk_routing_with_score_function(
            logits.flatten(0, -2),
            self.router.topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            num_groups=config.moe_router_num_groups,
            group_topk=config.moe_router_group_topk,
            score_function=self.router.score_function,
            expert_bias=bias_E,
            dense_output=True,
        )[1]

    def _tally(self, name: str, values: Tensor, real_T1: Tensor | None) -> None:
        self.tallies[name] = (
            self.tallies.get(name, 0) + (values if real_T1 is None else values & real_T1).sum()
        )
