"""What every balancer shares.

Shapes in names: L layers, E experts, T tokens, B histogram bins.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor

from megatron_patches.balancers.statistics import Statistics


class BiasState(NamedTuple):
    """The state of a rule that remembers nothing but the bias."""

    bias: Tensor


@dataclass(frozen=True)
class Balancer[State, Stats]:
    """A pure rule. `State` is a named tuple of fp32 tensors, each with the layers on its first axis.

    A token takes the K experts with the largest `scores + state.bias`. `Stats` is what `statistics` asks
    for, or None. Nothing here changes its arguments, communicates or waits for the device.
    """

    #: Names the rule's state in checkpoints. A subclass that sets none gets its class's name.
    name: ClassVar[str]
    #: Whether the routers add a bias to their scores.
    biased: ClassVar[bool] = True
    #: The routers', unless the user or a checkpoint names another.
    score_function: ClassVar[str] = "sigmoid"
    #: The fields that a gain schedule multiplies.
    gains: ClassVar[tuple[str, ...]] = ()
    #: What an alarm advises if the rule lags or overshoots. By default, to raise or lower its gains.
    if_lagging: ClassVar[str] = ""
    if_overshooting: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    def __post_init__(self) -> None:
        for field in fields(self):
            value, written = getattr(self, field.name), getattr(type(self), field.name, None)
            if isinstance(written, int | float | str) and written != field.default:
                raise ValueError(
                    f"{field.name} = {written!r} in {type(self).__name__} would be ignored. Give it a type, "
                    "and put @dataclass(frozen=True) on the class"
                )
            if isinstance(value, int | float) and not (math.isfinite(value) and value >= 0):
                raise ValueError(f"{field.name} must be finite and not negative, got {value}")

    @property
    def aux_loss_coefficient(self) -> float:
        """The weight of the Switch Transformer's loss, which the trainer adds."""
        return 0.0

    def statistics(self) -> Statistics[Stats] | None:
        """What `step` needs besides the counts."""
        return None

    def init(self, bias_LE: Tensor) -> State:
        """The state before the first step, from a starting bias."""
        return cast(State, BiasState(own_copy(bias_LE)))

    @torch.no_grad()
    def update(self, state: State, counts_LE: Tensor, stats: Stats | None = None) -> State:
        """The state after one optimizer step.

        `counts_LE` holds the step's assignments, summed over micro-batches and ranks. A layer that
        saw no token keeps its state.
        """
        shape = cast(BiasState, state).bias.shape
        if counts_LE.shape != shape:
            raise ValueError(f"counts have shape {list(counts_LE.shape)}, the bias {list(shape)}")
        if counts_LE.dtype in (torch.float16, torch.bfloat16):
            raise ValueError(f"{counts_LE.dtype} cannot hold exact counts; count in int64")
        return select_layers(counts_LE.sum(-1) > 0, self.step(state, counts_LE, cast(Stats, stats)), state)

    def step(self, state: State, counts_LE: Tensor, stats: Stats) -> State:
        """Apply the rule to all layers. What it returns for a layer without tokens is discarded."""
        return state

    def scaled(self, factor: float) -> Self:
        """This rule with its gains multiplied by `factor`."""
        return replace(self, **{gain: getattr(self, gain) * factor for gain in self.gains})


def own_copy(bias_LE: Tensor) -> Tensor:
    """An fp32 copy, which a state can keep."""
    return bias_LE.detach().to(torch.float32, copy=True)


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
    """Each layer less its mean, which changes no routing."""
    return bias_LE - bias_LE.mean(-1, keepdim=True)
