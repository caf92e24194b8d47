"""Our own rule, which measures its gains and answers a change before the next step has paid for it.

Shapes in names, beside those of base.py: H hidden size.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.balancers.base import Balancer, centred, load_error, own_copy
from megatron_patches.balancers.statistics import Evidence, MicrobatchFeedback, Survey

#: A bias moves at most this many units at once. A load is exponential in its bias, so four end any overload.
LARGEST_MOVE = 4.0
#: Scores that tie have no gap, and still need a bias that moves. At the other end, tokens that are all
#: alike leave only gaps that the bias itself has opened, and each move would widen the next.
SMALLEST_UNIT, LARGEST_UNIT = 1e-6, 0.1
FIRST_RATE, LOWEST_RATE = 0.7, 0.15
TREND_DECAY = 0.9
#: The share of a lasting error that a step's micro-batches correct between them.
WITHIN_STEP = 1.5


class AdaptiveState(NamedTuple):
    bias: Tensor
    #: How far the bias that balances the load has lately moved in a step.
    trend: Tensor
    #: The last step's shift, `u`; none if the bias was held.
    shift: Tensor
    #: Per layer, the share of a shift that is applied.
    rate: Tensor


@dataclass(frozen=True)
class AdaptiveBalancer(Balancer[AdaptiveState, Evidence]):
    """Track the bias that balances the load, in a unit that the scores themselves give.

    A bias that rises by one unit, the survey's mean gap, raises its expert's load by about `m`.

        u = centre(offset + unit * max(e, -4))
        rate = clamp(rate * exp(cos(u, u_prev)), 0.15, 1)
        trend = clamp(0.9 * trend, 4 units) + u * rate^2 / (4 - 2 * rate)
        b += centre(rate * u + trend - sigmoid' * logit_delta)

    `gain` is for schedules. It also scales what the rate and the trend learn, or they would wind up on an
    error that a held bias leaves standing. The other fields switch parts off, for ablations.
    """

    name = "adaptive"
    gains = ("gain",)

    gain: float = 1.0
    #: Passes without gradients before step 1.
    calibration: int = 8
    within_step: bool = True
    feed_forward: bool = True
    trend: bool = True
    #: Fixed values in place of the measured ones.
    rate: float | None = None
    unit: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("gain", 1), ("calibration", 1000), ("rate", 1), ("unit", 1)):
            if (getattr(self, name) or 0) > most:
                raise ValueError(f"{name} must be between 0 and {most}, got {getattr(self, name)}")

    def scaled(self, factor: float) -> Self:
        """This rule with its gain multiplied, up to 1: more than a measured shift only overshoots."""
        return replace(self, gain=min(1.0, self.gain * factor))

    def statistics(self) -> MicrobatchFeedback:
        return MicrobatchFeedback(self.survey, self.nudge, self.calibration, self.calibrating)

    def init(self, bias_LE: Tensor) -> AdaptiveState:
        bias_LE = own_copy(bias_LE)
        rate_L = bias_LE.new_full(bias_LE.shape[:-1], FIRST_RATE)
        return AdaptiveState(bias_LE, torch.zeros_like(bias_LE), torch.zeros_like(bias_LE), rate_L)

    def calibrating(self, passes_done: int) -> Self:
        """The rule for one pass of calibration: the weights stand still, so later passes average."""
        rate = min(FIRST_RATE, 2 / (1 + passes_done))
        return replace(self, within_step=False, feed_forward=False, trend=False, rate=rate)

    @staticmethod
    @torch.no_grad()
    def survey(scores_TE: Tensor, bias_E: Tensor, topk: int) -> Tensor:
        """[T, 3]: each token's term in the sums of a `Survey`."""
        top_TK = (scores_TE.float() + bias_E).topk(min(topk + 1, len(bias_E))).values
        cutoff_T = top_TK[:, topk - 1]
        return torch.stack((torch.ones_like(cutoff_T), topk * (cutoff_T - top_TK[:, -1]), cutoff_T), dim=1)

    @torch.no_grad()
    def nudge(self, counts_LE: Tensor, survey: Survey, micro_batches: int) -> Tensor:
        """What one micro-batch adds to the bias for the rest of its step."""
        share = self.within_step * WITHIN_STEP / (micro_batches + 1)
        error_LE = share * load_error(counts_LE).nan_to_num(0)
        return self.gain * error_LE.clamp(min=-LARGEST_MOVE) * self._unit(survey)

    def step(self, state: AdaptiveState, counts_LE: Tensor, stats: Evidence | None) -> AdaptiveState:
        if not isinstance(stats, Evidence):
            raise ValueError("adaptive needs update(state, counts, Evidence(survey, offset, logit_delta))")
        survey, unit_L1 = stats.survey, self._unit(stats.survey)
        shift_LE = centred(stats.offset + load_error(counts_LE).clamp(min=-LARGEST_MOVE) * unit_L1)
        # Errors that repeat are lag, and errors that reverse are noise that was chased.
        agreement_L = F.cosine_similarity(shift_LE, state.shift, dim=-1, eps=1e-20)
        rate_L = (state.rate * (self.gain * agreement_L).exp()).clamp(LOWEST_RATE, 1)
        if self.rate is not None:
            rate_L = torch.full_like(rate_L, self.rate)
        rate_L1 = rate_L[..., None]
        # A jump that was measured in a large unit must not go on pushing once the unit is small again.
        kept_LE = (TREND_DECAY * state.trend).clamp(-LARGEST_MOVE * unit_L1, LARGEST_MOVE * unit_L1)
        trend_LE = self.trend * (kept_LE + self.gain * shift_LE * rate_L1**2 / (4 - 2 * rate_L1))
        # A token that is about to choose an expert, or to leave it, has this score for it.
        score_LE = ((survey.cutoff / survey.tokens.clamp(min=1))[..., None] - state.bias).clamp(0, 1)
        ahead_LE = self.feed_forward * score_LE * (1 - score_LE) * stats.logit_delta
        move_LE = centred(rate_L1 * shift_LE + trend_LE - ahead_LE)
        return AdaptiveState(state.bias + self.gain * move_LE, trend_LE, self.gain * shift_LE, rate_L)

    def _unit(self, survey: Survey) -> Tensor:
        measured_L1 = (survey.gap / survey.tokens.clamp(min=1)).clamp(SMALLEST_UNIT, LARGEST_UNIT)[..., None]
        return measured_L1 if self.unit is None else torch.full_like(measured_L1, self.unit)
