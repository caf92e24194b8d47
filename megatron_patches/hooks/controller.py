"""Sum the routers' counts over the world in one all-reduce, and commit one update a step.

Every rank holds the state of all R routers of the model and applies the same update to the same
integers. So the ranks that share a layer agree bit for bit, and the last rank can log every layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from megatron_patches.balancers import AdaptiveBalancer, Balancer, QuantileBalancer
from megatron_patches.balancers.base import select_layers
from megatron_patches.errors import UserError
from megatron_patches.hooks.evidence import Collector, Histograms
from megatron_patches.hooks.steering import Steering
from megatron_patches.hooks.tap import RouterTap, Switch
from megatron_patches.runs.metrics import TALLIES


class Controller:
    def __init__(self, chunks: list[nn.Module], balancer: Balancer, config: Any, optimizer: Any) -> None:
        self.balancer = balancer
        self.experts: int = config.num_moe_experts
        self.device = torch.empty(0, device=torch.cuda.current_device()).device
        self.switch = Switch()
        layers = [(chunk, module) for chunk in chunks for module in chunk.modules() if _has_router(module)]
        self.taps = [RouterTap(chunk, layer, self.switch) for chunk, layer in layers]
        self.routers = [tap.router for tap in self.taps]

        own = [_place(router) for router in self.routers]
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        places = sorted({place for rank in everyone for place in rank})
        if not places:
            raise UserError("There is nothing to balance: the model has no MoE layer with a top-K router.")
        if len(set(own)) < len(own):
            raise UserError("Two routers have the same layer number, so their counts would be mixed.")
        self.description = {
            "is_mtp": [is_mtp for is_mtp, *_ in places],
            "layers": [layer for _, layer, _ in places],
            "experts": self.experts,
            "topk": config.moe_router_topk,
        }
        self.rows = [places.index(place) for place in own]
        self._own_rows = torch.tensor(self.rows, dtype=torch.int64, device=self.device)
        biased = {
            row: tap
            for row, tap in zip(self.rows, self.taps, strict=True)
            if tap.router.expert_bias is not None
        }
        self._biased = [tap.router for tap in biased.values()]
        self._biased_rows = torch.tensor(list(biased), dtype=torch.int64, device=self.device)
        # Without sequence parallelism, tensor-parallel ranks route the same tokens.
        self._contributes = config.sequence_parallel or all(r.tp_group.rank() == 0 for r in self.routers)
        self._shape = (len(places), self.experts + len(TALLIES))
        self._check_routers()
        self._evidence = Collector()
        if isinstance(balancer, QuantileBalancer):
            routers = dict(zip(biased, self._biased, strict=True))
            self._evidence = Histograms(routers, self.experts, balancer.bins, self._contributes)
        elif isinstance(balancer, AdaptiveBalancer):
            self._evidence = Steering(biased, self.experts, self._contributes, optimizer)

        bias_RE = self._with_router_biases(
            torch.full((len(places), self.experts), -torch.inf, device=self.device)
        )
        dist.all_reduce(bias_RE, dist.ReduceOp.MAX)
        self.state = balancer.init(bias_RE.masked_fill(bias_RE.isneginf(), 0))
        self._write_biases()
        self._collected: Tensor | None = None

    def begin_step(self, rule: Balancer, detailed: bool = False) -> None:
        self.switch.training, self.switch.detailed = True, detailed
        self._rule, self._collected = rule, None
        self._evidence.begin_step(rule)

    @contextmanager
    def finishing_gradients(self) -> Iterator[None]:
        """Around Megatron's `finalize_model_grads`, which ends each attempt at a step.

        A step that is run again replaces the first attempt's counts. Megatron's own bias update is
        kept out: it comes before the optimizer, so it would also act on skipped and repeated steps.
        """
        self._collected = self._end_attempt()
        frozen = [router.frozen_expert_bias for router in self.routers]
        for router in self.routers:
            router.frozen_expert_bias = True
        try:
            yield
        finally:
            for router, was_frozen in zip(self.routers, frozen, strict=True):
                router.frozen_expert_bias = was_frozen

    def end_step(self, skipped: bool = False) -> Tensor:
        """Reduce, and update unless the step was skipped. Returns counts and tallies [R, X]."""
        flat = self._end_attempt() if self._collected is None else self._collected
        self.switch.training, self.switch.detailed, self._collected = False, False, None
        sums_RX, table = self._unpack(flat)
        self._evidence.after_optimizer(table)
        dist.all_reduce(flat)
        if not skipped and self.balancer.biased:
            # The routers' buffers are the truth: a checkpoint or another callback may have set them.
            state = self.state._replace(bias=self._with_router_biases(self.state.bias))
            updated = self._rule.update(state, sums_RX[:, : self.experts], self._evidence.read(table))
            self.state = select_layers(
                sums_RX[:, self.experts + TALLIES.index("frozen")] == 0, updated, state
            )
            self._write_biases()
        return sums_RX

    @contextmanager
    def calibrating(self, rule: Balancer) -> Iterator[None]:
        """Around a pass in evaluation mode that moves the bias by `rule`, and leaves no other state."""
        self.begin_step(rule)
        self.switch.validating = True
        yield
        self.switch.validating = False
        self.end_step()
        self.state = self.balancer.init(self.state.bias)

    def end_validation(self) -> Tensor:
        """The counts [R, E] since `switch.validating` was set."""
        self.switch.validating = False
        flat = self._collect(width=0)
        dist.all_reduce(flat)
        return self._unpack(flat)[0][:, : self.experts]

    def _end_attempt(self) -> Tensor:
        flat = self._collect(self._evidence.width)
        self._evidence.end_attempt(self._unpack(flat)[1])
        return flat

    def _collect(self, width: int) -> Tensor:
        """This rank's part of the all-reduce: zeros for the routers of other pipeline stages."""
        routers, columns = self._shape
        flat = torch.zeros(routers * (columns + width), dtype=torch.int64, device=self.device)
        sums_RX = self._unpack(flat)[0]
        taken = [tap.take() for tap in self.taps]
        if not self.taps or not self._contributes:
            return flat
        most, idle_E = max(1, *(len(calls) for calls, _ in taken)), flat.new_zeros(self.experts)
        every_call = [call for calls, _ in taken for call in calls + [idle_E] * (most - len(calls))]
        calls_RCE = torch.stack(every_call).view(len(taken), most, -1)
        counts_RE = calls_RCE.sum(1)
        peaks = (calls_RCE.amax(-1).sum(1, keepdim=True), counts_RE.amax(-1, keepdim=True))
        sums_RX[:, : self.experts + 2].index_copy_(0, self._own_rows, torch.cat((counts_RE, *peaks), dim=1))
        for row, tap, (_, tallies) in zip(self.rows, self.taps, taken, strict=True):
            if tap.is_frozen():
                tallies["frozen"] = 1
            for name, value in tallies.items():
                sums_RX[row, self.experts + TALLIES.index(name)].fill_(value)
        return flat

    def _unpack(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Each router's counts and tallies, and its row of the evidence."""
        routers, columns = self._shape
        sums, rest = flat[: routers * columns], flat[routers * columns :]
        return sums.view(routers, columns), rest.view(routers, len(rest) // routers)

    def _with_router_biases(self, bias_RE: Tensor) -> Tensor:
        if not self._biased:
            return bias_RE
        return bias_RE.index_copy(0, self._biased_rows, torch.stack([r.expert_bias for r in self._biased]))

    def _write_biases(self) -> None:
        if not self._biased:
            return
        own_RE = self.state.bias.index_select(0, self._biased_rows)
        torch._foreach_copy_([router.expert_bias for router in self._biased], own_RE.unbind())
        self._evidence.biases_changed(own_RE)

    def _check_routers(self) -> None:
        for router in self.routers:
            router._maintain_float32_expert_bias()
            wanted = (self.balancer.biased, isinstance(self.balancer, QuantileBalancer))
            if (
                not router.is_hash_layer
                and (router.expert_bias is not None, router.qb_histogram is not None) != wanted
            ):
                raise UserError(
                    f"The routers were not built for balancer '{self.balancer.name}'. Build the model "
                    "from Megatron's run config or arguments, which the callback sets."
                )


def _has_router(module: nn.Module) -> bool:
    return isinstance(module._modules.get("router"), TopKRouter)


def _place(router: Any) -> tuple[bool, int, int]:
    """Sorts the backbone by global layer number, then the MTP modules."""
    if router.is_mtp_layer:
        return True, router.mtp_layer_number or router.layer_number, router.layer_number
    return False, router.layer_number, 0
