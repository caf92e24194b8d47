"""The adapter for the routers of megatron-core 0.16 to 0.21. Older ones lack some of their attributes."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_patches.balancing import Place, RouterCounter
from megatron_patches.balancing.router_counter import count_assignments
from megatron_patches.integrations.module_hooks import is_a, replaced
from megatron_patches.kernels.scores import biased_logits, choice_scores

_CAN_RETURN_INDICES = "dense_output" in inspect.signature(topk_routing_with_score_function).parameters


def find_routers(chunks: Iterable[nn.Module]) -> list["MegatronRouterCounter"]:
    """A counter for each MoE layer of this rank's model chunks."""
    return [MegatronRouterCounter(chunk, layer) for chunk in chunks for layer in moe_layers(chunk)]


def moe_layers(chunk: nn.Module) -> list[Any]:
    """The modules that own a top-K router."""
    return [
        module
        for module in chunk.modules()
        if isinstance(getattr(module, "router", None), TopKRouter)
        and "router" in dict(module.named_children())
    ]


class MegatronRouterCounter(RouterCounter):
    """Counts what the router of one MoE `layer` dispatches, within the model chunk `model`."""

    def __init__(self, model: nn.Module, layer: Any) -> None:
        router = layer.router
        # Without sequence parallelism, tensor-parallel ranks route the same tokens.
        contributes = router.config.sequence_parallel or router.tp_group.rank() == 0
        super().__init__(_place(model, router), contributes)
        self.model, self.router = model, router
        self._logits: Tensor | None = None
        self._real_T1: Tensor | None = None
        router._maintain_float32_expert_bias()
        self._is_hash = getattr(router, "is_hash_layer", False)
        #: Closing it takes the hooks off.
        self.hooks = ExitStack()
        self.hooks.enter_context(router.register_forward_hook(self.after_router, with_kwargs=True))
        self.hooks.enter_context(layer.register_forward_hook(self._after_layer))
        if router.config.moe_expert_capacity_factor is not None:
            self.hooks.enter_context(replaced(router, "routing", self._keeping_logits(router.routing)))

    @property
    def bias(self) -> Tensor | None:
        return self.router.expert_bias

    def is_frozen(self) -> bool:
        router = self.router
        learns = router.training and router.weight.requires_grad
        return bool(getattr(router, "frozen_expert_bias", False) or self._is_hash or not learns)

    def scores(self, inputs: Tensor) -> Tensor:
        return choice_scores(self.router.gating(inputs).flatten(0, -2), self.router.score_function)

    def is_counting(self) -> bool:
        return super().is_counting() and (self.model.training or self.phase.validating or self.phase.staging)

    @torch.no_grad()
    def after_router(self, router: Any, args: Any, kwargs: Any, output: tuple[Tensor, Tensor]) -> None:
        """The router's forward hook."""
        logits, self._logits = self._logits, None
        if not self.is_counting():
            return
        padding = args[1] if len(args) > 1 else kwargs.get("padding_mask")
        real_T1 = self._real_T1 = None if padding is None else ~padding.reshape(-1, 1).bool()
        weights, chosen = output
        if logits is not None and not self._is_hash:
            # The balancer must see what was asked for: capacity hides the overload that it should cure.
            chosen = self._choose(logits, router.expert_bias)
            self.tally("dropped", weights.gather(1, chosen) == 0, real_T1)
        if real_T1 is None and hasattr(chosen, "assignments"):  # our router has sorted its choices already
            self.count(chosen.assignments.counts(), args[0], None)
        else:
            self.count(count_assignments(chosen, router.num_experts, real_T1), args[0], real_T1)
        if self.phase.detailed and router.expert_bias is not None:
            unbiased_TK = self._choose(router.gating(args[0]) if logits is None else logits, None)
            self.tally_overridden(chosen, unbiased_TK, real_T1)

    @torch.no_grad()
    def _after_layer(self, layer: nn.Module, args: Any, output: tuple[Tensor, ...]) -> None:
        if self.phase.detailed and self.is_counting():
            self.tally_output(output[0], self._real_T1)

    def _keeping_logits(self, routing: Callable[..., Any]) -> Callable[..., Any]:
        def routing_and_keep(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._logits = logits.detach()
            return routing(logits, *args, **kwargs)

        return routing_and_keep

    def _choose(self, logits: Tensor, bias_E: Tensor | None) -> Tensor:
        config = self.router.config
        if bias_E is not None and self.router.score_function == "softmax":
            logits, bias_E = biased_logits(logits, bias_E), None
        chosen = topk_routing_with_score_function(
            logits.flatten(0, -2),
            self.router.topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            num_groups=config.moe_router_num_groups,
            group_topk=config.moe_router_group_topk,
            score_function=self.router.score_function,
            expert_bias=bias_E,
            **({"dense_output": True} if _CAN_RETURN_INDICES else {}),
        )[1]
        return chosen if _CAN_RETURN_INDICES else chosen.int().topk(self.router.topk).indices


def _place(model: nn.Module, router: Any) -> Place:
    if not hasattr(router, "mtp_layer_number"):
        modules: list[Any] = [
            module for module in model.modules() if is_a(module, "MultiTokenPredictionLayer")
        ]
        for module in modules:
            if router in module.modules():
                return Place(True, module.layer_number, router.layer_number)
    elif router.is_mtp_layer:
        return Place(True, router.mtp_layer_number or router.layer_number, router.layer_number)
    return Place(False, router.layer_number)
