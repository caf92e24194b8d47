"""What every balancer shares.

Shapes in names: L layers, E experts, T tokens, B histogram bins.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor


class BiasState(NamedTuple):
    """The state of a rule that remembers nothing but the bias."""

    bias: Tensor


@dataclass(frozen=True)
class Balancer:
    """A pure rule over a named tuple of fp32 tensors, each with the layers on its first axis.

    A token takes the K experts with the largest `sigmoid(logits) + state.bias`. Nothing here
    changes its arguments, communicates or waits for the device.
    """

    name: ClassVar[str]
    #: Whether the routers add a bias to their scores.
    biased: ClassVar[bool] = True
    #: The fields that a gain schedule multiplies.
    gains: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise ValueError(f"{field.name} must be finite and not negative, got {value}")

    def init(self, bias_LE: Tensor) -> Any:
        """The state before the first step, from a starting bias."""
        return BiasState(bias_LE.detach().to(torch.float32, copy=True))

    @torch.no_grad()
    def update(self, state: Any, counts_LE: Tensor, evidence: Any = None) -> Any:
        """The state after one optimizer step.

        `counts_LE` holds the step's assignments, summed over micro-batches and ranks. A layer that
        saw no token keeps its state. Only `quantile` and `adaptive` need further `evidence`.
        """
        if counts_LE.shape != state.bias.shape:
            raise ValueError(f"counts have shape {list(counts_LE.shape)}, the bias {list(state.bias.shape)}")
        if counts_LE.dtype in (torch.float16, torch.bfloat16):
            raise ValueError(f"{counts_LE.dtype} cannot hold exact counts; count in int64")
        return select_layers(counts_LE.sum(-1) > 0, self.step(state, counts_LE, evidence), state)

    def step(self, state: Any, counts_LE: Tensor, evidence: Any) -> Any:
        """The rule itself. What it returns for a layer without tokens is discarded."""
        return state

    def scaled(self, factor: float) -> Self:
        """This rule with its gains multiplied by `factor`."""
        return replace(self, **{gain: getattr(self, gain) * factor for gain in self.gains})


def select_layers(mask_L: Tensor, chosen: Any, other: Any) -> Any:
    """A state with `chosen`'s layers where the mask is set and `other`'s elsewhere."""
    return type(other)(
        *(
            torch.where(mask_L.reshape(mask_L.shape + (1,) * (old.dim() - mask_L.dim())), new, old)
            for new, old in zip(chosen, other, strict=True)
        )
    )


def load_error(counts_LE: Tensor) -> Tensor:
    """`e = (m - n) / m` with `m = mean(n)`; negative when an expert is overloaded.

    Its sign is exact: the numerator is a difference of integers that float64 holds.
    """
    counts_LE = counts_LE.double()
    total_L1 = counts_LE.sum(-1, keepdim=True)
    return ((total_L1 - counts_LE * counts_LE.shape[-1]) / total_L1).float()


def centred(bias_LE: Tensor) -> Tensor:
    return bias_LE - bias_LE.mean(-1, keepdim=True)
