"""Collect the statistics that a rule declares. They travel in the step's one all-reduce."""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import TokenSums
from megatron_patches.balancing.fixed_point import to_floats, to_integers
from megatron_patches.balancing.router_counter import RouterCounter
from megatron_patches.errors import UserError

#: The tally under which a counter holds its part of the table.
STATISTICS = "statistics"


class Collector:
    """Fills this rank's part of an int64 table [R, width], and reads the sum. This one collects nothing."""

    width = 0

    def begin_step(self, rule: Balancer, state: Any, calibrating: bool) -> None:
        """Start a step, or a pass of calibration. `rule` has its gains."""

    def end_attempt(self, table: Tensor) -> None:
        """Fill the table, once the gradients are ready. A step that is run again gets a new one."""

    def read(self, table: Tensor, bias_RE: Tensor) -> Any:
        """The third argument of the rule's `update`. All ranks call this together, after the optimizer."""

    def biases_changed(self, bias_RE: Tensor) -> None:
        """Follow new biases, given as the rows of this rank's biased routers."""


class TokenSumCollector(Collector):
    """Collects `TokenSums` from any router. With padding, picking the real tokens waits for the device."""

    def __init__(
        self, request: TokenSums[Any], counters: list[RouterCounter], experts: int, topk: int
    ) -> None:
        self.measure, self.topk = request.measure, topk
        # A rank without routers needs the shapes too.
        self.example = self.measure(torch.linspace(0, 1, experts)[None], torch.zeros(experts), topk)
        parts = _parts(self.example)
        if not all(isinstance(part, Tensor) for part in parts):
            raise UserError("A rule's TokenSums must measure a tensor, or a named tuple of tensors.")
        self.width = sum(part.numel() for part in parts)
        for counter in counters:
            counter.listener = functools.partial(self._note, counter)

    def begin_step(self, rule: Balancer, state: Any, calibrating: bool) -> None:
        request = rule.statistics()
        assert isinstance(request, TokenSums)
        self.measure = request.measure

    def read(self, table: Tensor, bias_RE: Tensor) -> Any:
        parts = _parts(self.example)
        sums = [
            (to_floats(columns) if part.is_floating_point() else columns).reshape(len(table), *part.shape)
            for part, columns in zip(parts, table.split([part.numel() for part in parts], 1), strict=True)
        ]
        if isinstance(self.example, Tensor):
            return sums[0]
        return getattr(self.example, "_make", tuple)(sums)

    def _note(self, counter: RouterCounter, inputs: Tensor, real_T1: Tensor | None, _: Tensor) -> None:
        if counter.phase.validating or not counter.contributes or counter.bias is None:
            return
        scores_TE = counter.scores(inputs)
        scores_TE = scores_TE if real_T1 is None else scores_TE[real_T1[:, 0]]
        if not len(scores_TE):
            return
        parts = _parts(self.measure(scores_TE, counter.bias, self.topk))
        if [part.shape for part in parts] != [part.shape for part in _parts(self.example)]:
            raise UserError("A rule's TokenSums must be sums over tokens, but their shape depends on these.")
        columns = (to_integers(part) if part.is_floating_point() else part.long() for part in parts)
        counter.sums.tally(STATISTICS, torch.cat([part.flatten() for part in columns]))


def _parts(sums: Any) -> tuple[Tensor, ...]:
    return sums if isinstance(sums, tuple) else (sums,)
