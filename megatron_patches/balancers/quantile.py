"""Kimi K3's quantile balancing over the global batch."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from megatron_patches.balancers.base import Balancer, BiasState, centred
from megatron_patches.balancers.statistics import ScoreHistogram, TokenSums


@dataclass(frozen=True)
class QuantileBalancer(Balancer[BiasState, Tensor]):
    """Set each bias to the value at which its expert would have had the mean load.

        a_t = token t's (K+1)-th largest s + b
        target_j = centre(the K/E quantile over all tokens of a_t - s_tj)
        b = rho * b + (1 - rho) * target

    The quantile is read from a histogram, because histograms add over micro-batches and ranks. It
    has the layout of Megatron's `qb_histogram`; other trainers fill it with `histogram`.
    """

    name = "quantile"
    gains = ("rho",)
    if_lagging = "Lower balancer.rho if it is above 0, or else megatron.lr."
    if_overshooting = "Raise balancer.rho."

    rho: float = 0.0
    bins: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rho > 1:
            raise ValueError(f"rho must be between 0 and 1, got {self.rho}")
        if self.bins % 2 or not 2 <= self.bins <= 100_000:
            raise ValueError(f"bins must be an even number from 2 to 100000, got {self.bins}")

    def statistics(self) -> TokenSums[Tensor]:
        if type(self).histogram is not QuantileBalancer.histogram:  # no router knows a subclass's own
            return TokenSums(self.histogram)
        return ScoreHistogram(self.histogram, self.bins, self.bounds)

    def scaled(self, factor: float) -> Self:
        """This rule with its gain, `1 - rho`, multiplied by `factor`."""
        return replace(self, rho=max(0.0, 1 - (1 - self.rho) * factor))

    @staticmethod
    def bounds(bias_LE: Tensor) -> Tensor:
        """[L, 2]: the range of the histogram, which holds every `a_t - s_tj` of sigmoid scores.

        Unbounded scores can lie outside. They count in the outer bins, which leaves a quantile within the
        range as it is. For one beyond, the bias moves to the edge, and the next step's range is wider.
        """
        return torch.stack((bias_LE.amin(-1) - 1, bias_LE.amax(-1) + 1), dim=-1)

    @torch.no_grad()
    def histogram(self, scores_TE: Tensor, bias_E: Tensor, topk: int, real_T: Tensor | None = None) -> Tensor:
        """[E, B]: one layer's histogram of `a_t - s_tj` over one micro-batch, or its tokens in `real_T`."""
        scores_TE = scores_TE.float()
        cutoff_T1 = (scores_TE + bias_E).topk(topk + 1).values[:, -1:]
        lower, upper = self.bounds(bias_E)
        bin_TE = ((cutoff_T1 - scores_TE - lower) * (self.bins / (upper - lower))).long()
        bin_ET = bin_TE.clamp_(0, self.bins - 1).T
        histogram_EB = bin_ET.new_zeros(len(bias_E), self.bins)
        counted = bin_ET.new_ones(()) if real_T is None else real_T.long()
        return histogram_EB.scatter_add_(1, bin_ET, counted.expand_as(bin_ET))

    def step(self, state: BiasState, counts_LE: Tensor, histogram_LEB: Tensor | None) -> BiasState:
        if histogram_LEB is None or histogram_LEB.shape != (*counts_LE.shape, self.bins):
            raise ValueError("quantile needs update(state, counts, histogram) with [layers, experts, bins]")
        rank_LE1 = counts_LE.double().mean(-1)[..., None, None].expand(*counts_LE.shape, 1)
        below_LEB = histogram_LEB.cumsum(-1, dtype=histogram_LEB.dtype)
        bin_LE1 = torch.searchsorted(below_LEB, rank_LE1.ceil().to(below_LEB.dtype).contiguous())
        bin_LE1 = bin_LE1.clamp_(max=self.bins - 1)
        excess_LE1 = (below_LEB.gather(-1, bin_LE1) - rank_LE1) / histogram_LEB.gather(-1, bin_LE1)
        position_LE = (bin_LE1 + 1 - excess_LE1).squeeze(-1).float() / self.bins
        lower_L1, upper_L1 = self.bounds(state.bias).split(1, dim=-1)
        target_LE = centred(lower_L1 + position_LE * (upper_L1 - lower_L1))
        return BiasState(self.rho * state.bias + (1 - self.rho) * target_LE)
