"""Serve `MicrobatchFeedback`: move the biases between micro-batches, and collect its `Evidence`.

After each forward pass of a model chunk, the ranks that share its layers start one all-reduce. The
next forward pass waits for it, so it runs beside the backward pass between the two.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.utils import unwrap_model
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import Evidence, MicrobatchFeedback, Survey
from megatron_patches.balancing import in_backward
from megatron_patches.balancing.fixed_point import to_floats, to_integers
from megatron_patches.balancing.router_stats import Collector
from megatron_patches.errors import UserError
from megatron_patches.hooks.weights import WeightShares
from megatron_patches.integrations.megatron_routers import MegatronRouterCounter

#: One token in this many along each sequence is surveyed.
STRIDE = 16
_SURVEY = len(Survey._fields)


class MicrobatchBias(Collector):
    """Collects `Evidence`. A row of the table holds a router's offset, logit delta and survey."""

    def __init__(self, counters: dict[int, MegatronRouterCounter], experts: int, optimizer: Any) -> None:
        """`counters` are those of this rank's biased routers, by their row."""
        self.experts, self.width = experts, 2 * experts + _SURVEY
        self.shares = WeightShares(optimizer)
        models = {counter.model: None for counter in counters.values()}
        self.chunks = [
            Chunk(model, {row: counter for row, counter in counters.items() if counter.model is model})
            for model in models
        ]
        self._before: dict[Chunk, tuple[Tensor, Tensor]] = {}

    def begin_step(self, rule: Balancer) -> None:
        self._name, feedback = rule.name, rule.statistics()
        assert isinstance(feedback, MicrobatchFeedback)
        for chunk in self.chunks:
            chunk.feedback = feedback

    def end_attempt(self, table: Tensor) -> None:
        for chunk in self.chunks:
            if chunk.was_bypassed:
                raise UserError(
                    f"Balancer '{self._name}' did not see the micro-batches. The forward step must call the "
                    "model as model(...), not its forward method or its parts."
                )
            offset_RE, survey_R3, input_RH = chunk.finish()
            self._before[chunk] = input_RH, self.shares.logits(chunk.routers, input_RH)
            if chunk.group.rank() == 0:
                row = torch.cat((offset_RE, torch.zeros_like(offset_RE), survey_R3), dim=1)
                table.index_copy_(0, chunk.rows, to_integers(row))

    def after_optimizer(self, table: Tensor) -> None:
        for chunk, (input_RH, before_RE) in self._before.items():
            chunk.finish()  # in case another callback has run the model since
            logit_delta_RE = self.shares.logits(chunk.routers, input_RH) - before_RE
            table[:, self.experts : -_SURVEY].index_copy_(0, chunk.rows, to_integers(logit_delta_RE))

    def read(self, table: Tensor) -> Evidence:
        offset_RE, logit_delta_RE, survey_R3 = to_floats(table).split(
            (self.experts, self.experts, _SURVEY), dim=1
        )
        return Evidence(Survey(*survey_R3.T), offset_RE, logit_delta_RE)


class Chunk:
    """The R biased routers of one model chunk. A row of sums holds counts, a survey and summed inputs."""

    feedback: MicrobatchFeedback

    def __init__(self, model: nn.Module, counters: dict[int, MegatronRouterCounter]) -> None:
        self.counters = list(counters.values())
        self.contributes = self.counters[0].contributes
        self.routers = [counter.router for counter in self.counters]
        self.group, device = self.routers[0].tp_dp_cp_group, self.routers[0].weight.device
        self.rows = torch.tensor(list(counters), device=device)
        experts, hidden = self.routers[0].weight.shape
        self._columns = (experts, _SURVEY, hidden)
        self._zeros_RX = torch.zeros(len(counters), sum(self._columns), dtype=torch.int64, device=device)
        self._start_RE: Tensor | None = None
        self._pending: tuple[Any, Tensor] | None = None
        self._reset()
        for index, counter in enumerate(self.counters):
            counter.listener = functools.partial(self._note, index)
        unwrap_model(model).register_forward_pre_hook(self.before_forward)
        unwrap_model(model).register_forward_hook(self.after_forward)

    @property
    def was_bypassed(self) -> bool:
        """Whether routers have run outside the model's hooks only, which leaves no survey."""
        return self._has_routed and self._start_RE is None

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        """Put the step's first bias back. Returns the mean offset, the survey and the mean input."""
        self._receive()
        if self._start_RE is not None:
            self._write(self._start_RE)
        counts_RE, survey_R3, input_RH = self._sums_RX.split(self._columns, dim=1)
        survey_R3 = to_floats(survey_R3)
        offset_RE = self._applied_RE / counts_RE.sum(1, keepdim=True).clamp(min=1)
        self._reset()
        return offset_RE, survey_R3, to_floats(input_RH) / survey_R3[:, :1].clamp(min=1)

    def _reset(self) -> None:
        self._start_RE, self._sums_RX, self._has_routed = None, self._zeros_RX, False
        self._offset_RE = self._applied_RE = self._zeros_RX[:, : self._columns[0]].float()
        self._seen: list[list[tuple[Tensor, Tensor]]] | None = None

    def _is_in_a_step(self) -> bool:
        return self.counters[0].phase.training and self.counters[0].is_counting() and not in_backward()

    @torch.no_grad()
    def before_forward(self, *_: Any) -> None:
        if not self._is_in_a_step():
            return
        if self._start_RE is None:
            self._start_RE = torch.stack([router.expert_bias for router in self.routers])
        self._receive()
        self._write(self._start_RE + self._offset_RE)
        self._seen = [[] for _ in self.counters]

    def _note(self, index: int, x_SBH: Tensor, real_T1: Tensor | None, counts_E: Tensor) -> None:
        self._has_routed |= self._is_in_a_step()
        if self._seen is None or not self.contributes:
            return
        router, (x_TH, surveyed_T1) = self.routers[index], _surveyed(x_SBH, real_T1)
        terms_T3 = self.feedback.survey(self.counters[index].scores(x_TH), router.expert_bias, router.topk)
        terms_TX = torch.cat((terms_T3, x_TH), dim=1)
        if surveyed_T1 is not None:
            terms_TX = terms_TX.where(surveyed_T1, 0)
        self._seen[index].append((counts_E, terms_TX.sum(0)))

    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._seen is None or self._start_RE is None:
            return
        seen, self._seen = self._seen, None
        idle = self._zeros_RX[0, : self._columns[0]], self._zeros_RX[0, self._columns[0] :].float()
        sums = [
            [functools.reduce(torch.add, part) for part in zip(*calls or [idle], strict=True)]
            for calls in seen
        ]
        counts_RE, floats_RX = map(torch.stack, zip(*sums, strict=True))
        sums_RX = torch.cat((counts_RE, to_integers(floats_RX)), dim=1)
        self._pending = dist.all_reduce(sums_RX, group=self.group, async_op=True), sums_RX
        # A recomputed forward pass must see this bias, whichever micro-batches a pipeline has begun since.
        bias_RE = self._start_RE + self._offset_RE
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: self._write(bias_RE))

    def _receive(self) -> None:
        if self._pending is None:
            return
        (work, sums_RX), self._pending = self._pending, None
        work.wait()
        counts_RE = sums_RX[:, : self._columns[0]]
        self._sums_RX = self._sums_RX + sums_RX
        self._applied_RE = self._applied_RE + self._offset_RE * counts_RE.sum(1, keepdim=True)
        survey = Survey(*to_floats(self._sums_RX.split(self._columns, dim=1)[1]).T)
        nudge_RE = self.feedback.nudge(counts_RE, survey, get_num_microbatches())
        for nudge_E, counter in zip(nudge_RE, self.counters, strict=True):
            if counter.is_frozen():
                nudge_E.zero_()
        self._offset_RE = self._offset_RE + nudge_RE

    def _write(self, bias_RE: Tensor) -> None:
        torch._foreach_copy_([router.expert_bias for router in self.routers], bias_RE.unbind())


def _surveyed(x_SBH: Tensor, real_T1: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The last real token of each stride, and which strides have one.

    Counting from a sequence's end picks the same tokens however the sequence is split. Fixed places
    would not do: in data that is padded to one length, they may all be pads.
    """
    picked = slice((len(x_SBH) - 1) % STRIDE, None, STRIDE)
    if real_T1 is None:
        return x_SBH[picked].flatten(0, -2).contiguous(), None  # Transformer Engine takes no strides
    place_S1 = torch.arange(len(x_SBH), device=x_SBH.device)[:, None]
    last_SB = place_S1.where(real_T1.view(len(x_SBH), -1), -STRIDE).cummax(0).values[picked]
    x_TH = x_SBH.take_along_dim(last_SB.clamp(min=0)[..., None], dim=0).flatten(0, -2)
    return x_TH, (last_SB > place_S1[picked] - STRIDE).view(-1, 1)
