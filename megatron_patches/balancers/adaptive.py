"""Our own rule, which measures what the optimizer has done to the routing before any token pays for it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.balancers.base import Balancer, centred, load_error, own_copy
from megatron_patches.balancers.drift import Drift
from megatron_patches.balancers.statistics import LookAhead

#: The counts move a bias at most this many units. A load is exponential in its bias, so four are enough.
LARGEST_MOVE = 4.0
FIRST_RATE, LOWEST_RATE = 0.7, 0.15
#: An optimizer's momentum makes its next step much like its last: this share of a drift comes again.
TREND_DECAY = 0.85
#: The threshold doubles with every so many looks in about the last so many steps. That bounds their cost.
LOOKS_TO_DOUBLE, LOOKS_REMEMBERED = 50, 1000


class AdaptiveState(NamedTuple):
    bias: Tensor
    #: The last measured drift, decayed since.
    trend: Tensor
    #: The last step's shift, `u`; none if the bias was held.
    shift: Tensor
    #: The bias less that from before the last look. Noise cancels in it, and a drift adds up.
    moved: Tensor
    #: This and the next are one number a layer: the share of a shift that is applied.
    rate: Tensor
    #: The last measured `Drift.unit`, or 0.
    unit: Tensor
    #: The number of recent looks.
    looks: Tensor


@dataclass(frozen=True)
class AdaptiveBalancer(Balancer[AdaptiveState, Drift | None]):
    """Follow the optimizer by a look-ahead, and remove what error remains by the counts.

        trend = the measured drift in a step that looks, or else 0.85 * trend
        u = centre(unit * max(e, -4))
        rate = clamp(rate * exp(cos(u, u_prev)), 0.15, 1)
        b += centre(trend + rate * u)

    `gain` is for schedules. It also scales what the rate learns, which would wind up on an error that a held
    bias leaves standing. `look_ahead`, `trend` and `rate` switch parts off, for ablations.
    """

    name = "adaptive"
    gains = ("gain",)
    if_lagging = "Lower balancer.threshold, or else megatron.lr."
    if_overshooting = "Lower balancer.gain."

    gain: float = 1.0
    #: A step looks ahead if a layer's bias has moved by this many units (RMS) since the last look.
    threshold: float = 0.2
    #: Passes without gradients before step 1 of a new model.
    calibration: int = 8
    look_ahead: bool = True
    trend: bool = True
    #: A fixed value in place of the measured one.
    rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("gain", 1), ("calibration", 1000), ("rate", 1)):
            if (getattr(self, name) or 0) > most:
                raise ValueError(f"{name} must be between 0 and {most}, got {getattr(self, name)}")

    def scaled(self, factor: float) -> Self:
        """This rule with its gain multiplied, up to 1: more than a measured shift only overshoots."""
        return replace(self, gain=min(1.0, self.gain * factor))

    def statistics(self) -> LookAhead:
        return LookAhead(self.is_due, self.calibration, self.calibrating)

    def init(self, bias_LE: Tensor) -> AdaptiveState:
        bias_LE = own_copy(bias_LE)
        by_expert = (torch.zeros_like(bias_LE) for _ in range(3))
        by_layer = (bias_LE.new_full(bias_LE.shape[:-1], first) for first in (FIRST_RATE, 0, 0))
        return AdaptiveState(bias_LE, *by_expert, *by_layer)

    def calibrating(self, passes_done: int) -> Self:
        """The rule for one pass of calibration: the weights stand still, so later passes average."""
        return replace(self, rate=min(FIRST_RATE, 2 / (1 + passes_done)))

    def is_due(self, state: AdaptiveState) -> Tensor:
        """Whether the next step should look ahead. The first one does, to measure the unit."""
        threshold_L = self.threshold * (state.looks / LOOKS_TO_DOUBLE).exp2()
        is_far_L = state.moved.square().mean(-1).sqrt() >= threshold_L * state.unit
        return (is_far_L & (state.unit > 0)).any() | (state.unit == 0).all()

    def step(self, state: AdaptiveState, counts_LE: Tensor, drift: Drift | None) -> AdaptiveState:
        trend_LE, unit_L, moved_LE = self.trend * TREND_DECAY * state.trend, state.unit, state.moved
        if drift is not None:
            trend_LE, unit_L = self.look_ahead * drift.move, drift.unit.where(drift.unit > 0, unit_L)
            moved_LE = torch.zeros_like(moved_LE)
        shift_LE = centred(load_error(counts_LE).clamp(min=-LARGEST_MOVE) * unit_L[..., None])
        # Errors that repeat are lag, and errors that reverse are noise that was chased.
        agreement_L = F.cosine_similarity(shift_LE, state.shift, dim=-1, eps=1e-20)
        rate_L = (state.rate * (self.gain * agreement_L).exp()).clamp(LOWEST_RATE, 1)
        if self.rate is not None:
            rate_L = torch.full_like(rate_L, self.rate)
        move_LE = self.gain * centred(trend_LE + rate_L[..., None] * shift_LE)
        looks_L = state.looks * (1 - 1 / LOOKS_REMEMBERED) + (drift is not None)
        return AdaptiveState(
            state.bias + move_LE, trend_LE, self.gain * shift_LE, moved_LE + move_LE, rate_L, unit_L, looks_L
        )
