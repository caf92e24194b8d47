"""Sum the routers' counts over the ranks in one all-reduce, and commit one update a step.

Every rank holds the state of all R routers of the model and applies the same update to the same
integers. So the ranks that share a layer agree bit for bit, and any rank can log every layer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.base import select_layers
from megatron_patches.balancers.statistics import Statistics, TokenSums
from megatron_patches.balancing.router_counter import Phase, RouterCounter
from megatron_patches.balancing.router_stats import STATISTICS, Collector, TokenSumCollector
from megatron_patches.errors import UserError
from megatron_patches.tallies import TALLIES

#: Given a rule's request and this rank's biased routers by row, a trainer's own collector, if it has one.
Collectors = Callable[[Statistics[Any], dict[int, Any]], Collector | None]


class Controller:
    """Balances all routers. The ranks of `group`, if any, make one and call its methods together."""

    def __init__(
        self,
        counters: list[RouterCounter],
        balancer: Balancer,
        experts: int,
        topk: int,
        device: torch.device,
        group: Any = None,
        collectors: Collectors = lambda request, counters: None,
    ) -> None:
        self.counters, self.balancer, self.experts, self.topk = counters, balancer, experts, topk
        self.device, self.group, self.phase = device, group, Phase()
        for counter in counters:
            counter.phase = self.phase
        own = [counter.place for counter in counters]
        everyone: list[Any] = [own]
        if dist.is_initialized():
            everyone *= dist.get_world_size(group)
            dist.all_gather_object(everyone, own, group)
        places = sorted({place for rank in everyone for place in rank})
        if not places:
            raise UserError("There is nothing to balance: the model has no MoE layer with a top-K router.")
        if len(set(own)) < len(own):
            raise UserError("Two routers have the same layer number, so their counts would be mixed.")
        self.description = {
            "is_mtp": [place.is_mtp for place in places],
            "layers": [place.layer for place in places],
            "experts": experts,
            "topk": topk,
            "biased": balancer.biased,
        }
        self._rows = [places.index(place) for place in own]
        self._own_rows = torch.tensor(self._rows, dtype=torch.int64, device=device)
        biased = {row: c for row, c in zip(self._rows, counters, strict=True) if c.bias is not None}
        self._biased = list(biased.values())
        self._biased_rows = torch.tensor(list(biased), dtype=torch.int64, device=device)
        self._shape = (len(places), experts + len(TALLIES))
        self.collector = self._make_collector(collectors, biased)

        earlier = everyone[: dist.get_rank(group)] if dist.is_initialized() else []
        held_earlier = {place for rank in earlier for place in rank}
        self._held_earlier_R1 = torch.tensor([[place in held_earlier] for place in places], device=device)

        self.state = balancer.init(self.gather_biases())
        _check_state(balancer, self.state)
        self.write_biases()
        self._collected: Tensor | None = None

    def gather_biases(self) -> Tensor:
        """The biases [R, E] in the routers now. Like DDP, it takes each from the first rank that has it."""
        none_RE = torch.full((self._shape[0], self.experts), -torch.inf, device=self.device)
        bias_RE = self._with_router_biases(none_RE).masked_fill(self._held_earlier_R1, -torch.inf)
        self._all_reduce(bias_RE, dist.ReduceOp.MAX)
        return bias_RE.masked_fill(bias_RE.isneginf(), 0)

    def begin_step(self, rule: Balancer, detailed: bool = False, calibrating: bool = False) -> None:
        """Start counting. `rule` is the balancer with this step's gains."""
        self.phase.training, self.phase.detailed = True, detailed
        self._rule, self._collected = rule, None
        self.collector.begin_step(rule, self.state, calibrating)

    def end_attempt(self) -> None:
        """Make the counts so far the step's. If the step is run again, the next call replaces them."""
        self._collected = self._collect(self.collector.width)
        self.collector.end_attempt(self._unpack(self._collected)[1])

    def end_step(self, skipped: bool = False) -> Tensor:
        """Reduce, and update unless the step was skipped. Returns each router's counts and `TALLIES`."""
        if self._collected is None:
            self.end_attempt()
        flat, self._collected = self._collected, None
        assert flat is not None
        self.phase.training = self.phase.detailed = False
        sums_RX, table = self._unpack(flat)
        self._all_reduce(flat)
        if not skipped and self.balancer.biased:
            # The routers' buffers are the truth: a checkpoint or another callback may have set them.
            state = self.state._replace(bias=self._with_router_biases(self.state.bias))
            statistics = self.collector.read(table, state.bias)
            updated = self._rule.update(state, sums_RX[:, : self.experts], statistics)
            learning_R = sums_RX[:, self.experts + TALLIES.index("frozen")] == 0
            self.state = select_layers(learning_R, updated, state)
            self.write_biases()
        return sums_RX

    @contextmanager
    def calibrating(self, rule: Balancer) -> Iterator[None]:
        """Around a pass in evaluation mode that moves the bias by `rule`, and leaves no other state."""
        self.begin_step(rule, calibrating=True)
        self.phase.validating = True
        yield
        self.phase.validating = False
        self.end_step()
        self.state = self.balancer.init(self.state.bias)

    def begin_validation(self) -> None:
        self.phase.validating = True

    def end_validation(self) -> Tensor:
        """The counts [R, E] since `begin_validation`."""
        self.phase.validating = False
        flat = self._collect(width=0)
        self._all_reduce(flat)
        return self._unpack(flat)[0][:, : self.experts]

    def saved_state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the routers' biases. Loading fills these in place."""
        state = self.state._asdict()
        return {f"{self.balancer.name}.{key}": value for key, value in state.items() if key != "bias"}

    def _make_collector(self, collectors: Collectors, biased: dict[int, RouterCounter]) -> Collector:
        if (request := self.balancer.statistics()) is None:
            return Collector()
        if own := collectors(request, biased):
            return own
        if isinstance(request, TokenSums):
            return TokenSumCollector(request, self._biased, self.experts, self.topk)
        raise UserError(
            f"Balancer '{self.balancer.name}' needs {type(request).__name__}, which this trainer cannot "
            "collect. Use a rule that needs only counts or TokenSums, or Megatron's pretrain."
        )

    def _collect(self, width: int) -> Tensor:
        """This rank's part of the all-reduce: zeros for the routers of other pipeline stages."""
        routers, columns = self._shape
        flat = torch.zeros(routers * (columns + width), dtype=torch.int64, device=self.device)
        sums_RX, table = self._unpack(flat)
        taken = [counter.take() for counter in self.counters]
        if not any(counter.contributes for counter in self.counters):
            return flat
        most, idle_E = max(1, *(len(sums.calls) for sums in taken)), flat.new_zeros(self.experts)
        every_call = [call for sums in taken for call in sums.calls + [idle_E] * (most - len(sums.calls))]
        calls_RCE = torch.stack(every_call).view(len(taken), most, -1)
        counts_RE = calls_RCE.sum(1)
        peaks = (calls_RCE.amax(-1).sum(1, keepdim=True), counts_RE.amax(-1, keepdim=True))
        sums_RX[:, : self.experts + 2].index_copy_(0, self._own_rows, torch.cat((counts_RE, *peaks), dim=1))
        for row, counter, sums in zip(self._rows, self.counters, taken, strict=True):
            if counter.is_frozen():
                sums.tallies["frozen"] = 1
            if (statistics := sums.tallies.pop(STATISTICS, None)) is not None and width:
                table[row] = statistics
            for name, value in sums.tallies.items():
                sums_RX[row, self.experts + TALLIES.index(name)].fill_(value)
        return flat

    def _unpack(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Each router's counts and tallies, and its row of the rule's statistics."""
        routers, columns = self._shape
        sums, rest = flat[: routers * columns], flat[routers * columns :]
        return sums.view(routers, columns), rest.view(routers, len(rest) // routers)

    def _all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        if dist.is_initialized():
            dist.all_reduce(tensor, op, self.group)

    def _router_biases(self) -> list[Tensor]:
        return [bias for counter in self._biased if (bias := counter.bias) is not None]

    def _with_router_biases(self, bias_RE: Tensor) -> Tensor:
        if not self._biased:
            return bias_RE
        return bias_RE.index_copy(0, self._biased_rows, torch.stack(self._router_biases()))

    def write_biases(self) -> None:
        """Give this rank's routers the state's biases."""
        if not self._biased:
            return
        own_RE = self.state.bias.index_select(0, self._biased_rows)
        torch._foreach_copy_(self._router_biases(), own_RE.unbind())
        self.collector.biases_changed(own_RE)


def _check_state(balancer: Balancer, state: Any) -> None:
    is_named = isinstance(state, tuple) and "bias" in getattr(state, "_fields", ())
    if not is_named or not all(isinstance(x, Tensor) and x.shape[:1] == state.bias.shape[:1] for x in state):
        raise UserError(
            f"The state of balancer '{balancer.name}' must be a named tuple of tensors, one of them `bias`, "
            "each with the layers on its first axis."
        )
