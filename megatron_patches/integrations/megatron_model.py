"""`attach`'s adapter for a model of megatron-core 0.16 to 0.21."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from megatron.core import __version__
from megatron.core.utils import get_model_config
from torch import Tensor, nn

from megatron_patches.balancers import Balancer
from megatron_patches.balancing import RouterCounter
from megatron_patches.compat.softmax_bias import choose_with_softmax_bias
from megatron_patches.integrations.forward_passes import Call
from megatron_patches.integrations.megatron_routers import find_routers, moe_layers
from megatron_patches.integrations.model_adapter import ModelAdapter
from megatron_patches.integrations.module_hooks import replaced

OLDEST, NEWEST = "0.16", "0.21"
#: The ways to balance that choose experts without the bias, or that move it themselves.
_OWN_BALANCING = ("sinkhorn", "quantile_balancing")


class MegatronModel(ModelAdapter):
    name = "MegatronModel"
    logging_rank = -1

    def __init__(self, chunks: list[nn.Module]) -> None:
        super().__init__(chunks)
        if not _release(OLDEST) <= _release(__version__) <= _release(NEWEST):
            raise self.refusal(f"megatron-core {__version__} is not one of {OLDEST} to {NEWEST}.")
        self._routers = [layer.router for chunk in chunks for layer in moe_layers(chunk)]
        self.routers = list(self._routers)
        configs = [router.config for router in self._routers]
        self.shapes = {(router.num_experts, router.topk) for router in self._routers}
        # A softmax router's scores are scaled logits here, which suit every rule as sigmoids do.
        self.score_functions = {router.score_function for router in self._routers} - {"softmax"}
        self.is_group_limited = any(config.moe_router_group_topk for config in configs)
        for config in configs or [get_model_config(chunks[0])]:
            self.expert_ranks = config.expert_model_parallel_size
            if config.cuda_graph_impl != "none":
                raise self.refusal("a router in a CUDA graph cannot be counted. Set cuda_graph_impl=none.")
            if config.moe_router_load_balancing_type in _OWN_BALANCING:
                kind = config.moe_router_load_balancing_type
                raise self.refusal(f"{kind} is a balancer itself. Set moe_router_load_balancing_type=none.")

    def biases(self) -> list[Tensor]:
        return [router.expert_bias for router in self._routers if router.expert_bias is not None]

    def check_rule(self, rule: Balancer) -> None:
        if rule.biased and any(router.score_function != "softmax" for router in self._without_bias()):
            raise self.refusal(
                "its routers have no bias. Build it with moe_router_enable_expert_bias=True, or only record "
                "its loads, with balancer none."
            )
        super().check_rule(rule)

    def add_biases(self) -> None:
        """Megatron builds no softmax router with a bias. One of zero leaves its routing as it is."""
        self.given_a_bias = self._without_bias()
        for router in self.given_a_bias:
            del router.expert_bias
            router.register_buffer(
                "expert_bias", router.weight.new_zeros(router.num_experts, dtype=torch.float32)
            )
        if any(router.score_function == "softmax" for router in self._routers):
            choose_with_softmax_bias()

    def remove_added_biases(self) -> None:
        for router in self.given_a_bias:
            del router.expert_bias
            router.expert_bias = None

    def _without_bias(self) -> list[Any]:
        learned = (router for router in self._routers if not getattr(router, "is_hash_layer", False))
        return [router for router in learned if router.expert_bias is None]

    def install(self, hooks: ExitStack, calls: Callable[[], list[Call]]) -> Sequence[RouterCounter]:
        counters = find_routers(self.chunks)
        for counter in counters:
            hooks.enter_context(counter.hooks)
            # The router then counts nothing for Megatron's own update, which so adds sign(0) to the bias.
            hooks.enter_context(replaced(counter.router, "enable_expert_bias", False))
            if counter.router.local_tokens_per_expert is not None:
                counter.router.local_tokens_per_expert.zero_()
        return counters

    def note_loss(self, call: Call, output: Any) -> None:
        """The model returns each token's loss. Those that the script's mask keeps get a gradient."""
        labels, staged = call.argument("labels"), call.staged
        if not call.is_model or staged is None or labels is None or not isinstance(output, Tensor):
            return
        if output.requires_grad and output.shape == labels.shape and getattr(call.module, "post_process", 1):
            losses = output.detach().clone()
            output.register_hook(
                lambda grad: staged.tally_loss(losses.where(grad != 0, 0).double().sum(), (grad != 0).sum())
            )


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]
