"""The adapter for a router of transformers: a module that returns the indices of each token's experts."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from megatron_patches.balancing import Place, RouterCounter
from megatron_patches.balancing.router_counter import count_assignments
from megatron_patches.integrations.attention_masks import real_tokens
from megatron_patches.integrations.forward_passes import Call, tensors_in
from megatron_patches.integrations.module_hooks import Hook, is_a, replaced
from megatron_patches.integrations.router_probe import SCORE_FUNCTIONS, Routing, route


@dataclass(frozen=True)
class Site:
    """The modules around one routing bias. `owner` holds it, and may be the router or the MoE layer."""

    path: str
    owner: nn.Module
    bias_name: str
    router: nn.Module
    layer: nn.Module
    routing: Routing

    @property
    def bias(self) -> Tensor:
        return getattr(self.owner, self.bias_name)


class TransformersRouterCounter(RouterCounter):
    """Counts the indices that the router hands to the experts, and keeps its bias in fp32."""

    def __init__(self, place: Place, site: Site, hooks: ExitStack, calls: Callable[[], list[Call]]) -> None:
        super().__init__(place)
        self.site, self._calls = site, calls
        #: The real tokens of a call whose layer output is still to be measured.
        self._awaiting_output: list[Tensor | None] = []
        self._widen()
        keeping = functools.partial(_apply_keeping_fp32, site.owner, site.bias_name)
        hooks.enter_context(replaced(site.owner, "_apply", keeping))
        hooks.enter_context(site.owner.register_load_state_dict_post_hook(Hook(self._widen)))
        hooks.enter_context(site.router.register_forward_hook(Hook(self._after_router), with_kwargs=True))
        hooks.enter_context(site.layer.register_forward_hook(Hook(self._after_layer)))

    @property
    def bias(self) -> Tensor:
        return self.site.bias.detach().view(-1)

    def is_frozen(self) -> bool:
        weights = (each for each in self.site.router.parameters() if each is not self.site.bias)
        return not any(weight.requires_grad for weight in weights)

    def scores(self, inputs: Tensor) -> Tensor:
        """`inputs` are the logits that the router has returned."""
        logits_TE = inputs.reshape(-1, self.site.routing.experts).float()
        return SCORE_FUNCTIONS[self.site.routing.score_function](logits_TE)

    def _widen(self, *_: Any) -> None:
        self.site.bias.data = self.site.bias.data.float()

    def _after_router(self, router: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self.is_counting():
            return
        routing, results = self.site.routing, list(tensors_in(output))
        # Selective checkpointing replays saved operations in their order, so it must not see ours.
        with torch.no_grad(), _disable_current_modes():
            chosen_TK = results[routing.chosen_at].reshape(-1, routing.topk)
            real_T1 = real_tokens(self._calls(), len(chosen_TK))
            logits = results[routing.logits_at or 0]
            self.count(count_assignments(chosen_TK, routing.experts, real_T1), logits, real_T1)
            # A router that FSDP shards on its own has already dropped its weights.
            if self.phase.detailed and not any(is_a(each, "DTensor") for each in router.parameters()):
                hidden = next(tensors_in((args, kwargs)))
                unbiased = route(router, hidden, torch.zeros_like(self.bias))[routing.chosen_at]
                self.tally_overridden(chosen_TK, unbiased.reshape(-1, routing.topk), real_T1)
                self._awaiting_output = [real_T1]

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        while self._awaiting_output:
            real_T1, hidden = self._awaiting_output.pop(), next(tensors_in(output))
            if self.is_counting():
                with torch.no_grad(), _disable_current_modes():
                    self.tally_output(
                        hidden if real_T1 is None else hidden.reshape(len(real_T1), -1), real_T1
                    )


def _apply_keeping_fp32(owner: nn.Module, name: str, convert: Any, *args: Any, **kwargs: Any) -> nn.Module:
    """`Module._apply`, through which `to`, `half` and `bfloat16` all go, but it only moves the bias."""
    bias = getattr(owner, name)

    def convert_others(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return tensor.to(converted.device) if tensor is bias and converted.dtype != bias.dtype else converted

    return type(owner)._apply(owner, convert_others, *args, **kwargs)
