"""The adapter through which the controller knows a router, and the counting that all adapters share.

Shapes in names: T tokens, E experts, K choices a token.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_patches.tallies import RESOLUTION


class Place(NamedTuple):
    """A router's position in the whole model. It sorts the backbone first, and then the MTP modules."""

    is_mtp: bool
    #: The layer's or the MTP module's number, from 1.
    layer: int
    #: Tells apart the routers of one layer or module.
    part: int = 0


@dataclass
class Phase:
    """What the model is doing now. The controller and all its counters share one."""

    training: bool = False
    validating: bool = False
    #: Count whatever the mode: the trainer decides later whether this forward pass belongs to a step.
    staging: bool = False
    #: Also compute the costly signals.
    detailed: bool = False


@dataclass
class RouterSums:
    """What one rank has seen of a router."""

    #: The counts [E] of each call.
    calls: list[Tensor] = field(default_factory=list)
    #: By the names in `TALLIES`, and `statistics` for the rule's own.
    tallies: dict[str, Any] = field(default_factory=dict)

    def tally(self, name: str, value: Any) -> None:
        self.tallies[name] = self.tallies.get(name, 0) + value

    def add(self, other: "RouterSums") -> None:
        self.calls += other.calls
        for name, value in other.tallies.items():
            self.tally(name, value)


def in_backward() -> bool:
    """Whether this call is a recomputation: every kind runs inside the backward pass."""
    return torch._C._current_graph_task_id() != -1


class RouterCounter(ABC):
    """Counts one router's assignments without waiting for the device.

    An adapter supplies the three abstract members. From a hook on its router it calls `count`, if
    `is_counting()`. `real_T1` marks the tokens that are not padding, and is None without any.
    """

    def __init__(self, place: Place, contributes: bool = True) -> None:
        """`contributes` is false on a rank that routes the same tokens as one that does."""
        self.place, self.contributes = place, contributes
        self.phase, self.sums = Phase(), RouterSums()
        #: Called with each counted call's input, mask of real tokens and counts.
        self.listener: Callable[[Tensor, Tensor | None, Tensor], None] | None = None

    @property
    @abstractmethod
    def bias(self) -> Tensor | None:
        """The fp32 tensor [E] that the router adds to its scores. The controller writes to it in place."""

    @abstractmethod
    def is_frozen(self) -> bool:
        """Whether the router keeps its bias. It is still counted."""

    @abstractmethod
    def scores(self, inputs: Tensor) -> Tensor:
        """The fp32 scores [T, E], without the bias, for what the adapter passed to `count`."""

    def is_counting(self) -> bool:
        phase = self.phase
        return phase.validating or phase.staging or (phase.training and not in_backward())

    def take(self) -> RouterSums:
        taken, self.sums = self.sums, RouterSums()
        return taken

    def count(self, counts_E: Tensor, inputs: Tensor, real_T1: Tensor | None) -> None:
        self.sums.calls.append(counts_E)
        if self.listener is not None:
            self.listener(inputs, real_T1, counts_E)

    def tally(self, name: str, flags_TK: Tensor, real_T1: Tensor | None) -> None:
        """Count the real tokens' assignments that are flagged."""
        self.sums.tally(name, (flags_TK if real_T1 is None else flags_TK & real_T1).sum())

    def tally_overridden(self, chosen: Tensor, unbiased_TK: Tensor, real_T1: Tensor | None) -> None:
        """Count the choices that the router would have made without its bias, and did not."""
        if chosen.dtype == torch.bool:
            kept_TK = chosen.gather(1, unbiased_TK)
        else:
            kept_TK = (unbiased_TK[:, :, None] == chosen[:, None]).any(-1)
        self.tally("overridden", ~kept_TK, real_T1)

    def tally_output(self, output: Tensor, real_T1: Tensor | None) -> None:
        """Note the mean magnitude of the MoE layer's output [..., hidden]."""
        calls: Any = 1
        if real_T1 is None:
            magnitude = output.abs().mean(dtype=torch.float32)
        else:
            magnitude_T1 = output.abs().mean(-1, dtype=torch.float32).view(-1, 1)
            magnitude, calls = magnitude_T1.where(real_T1, 0).sum() / real_T1.sum(), real_T1.any().long()
        self.sums.tally("output_sum", (magnitude.nan_to_num(0, 0).double() / RESOLUTION).long())
        self.sums.tally("output_calls", calls)


def count_assignments(chosen: Tensor, experts: int, real_T1: Tensor | None) -> Tensor:
    """The counts [E] of a [T, E] mask, or of [T, K] indices in which -1 is no expert."""
    if chosen.dtype == torch.bool:
        return (chosen if real_T1 is None else chosen & real_T1).sum(0)
    valid_TK = chosen >= 0 if real_T1 is None else (chosen >= 0) & real_T1
    counts_E = torch.zeros(experts, dtype=torch.int64, device=chosen.device)
    return counts_E.scatter_add_(0, chosen.flatten().long().clamp(min=0), valid_TK.flatten().long())
