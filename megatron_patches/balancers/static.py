"""The baselines that never move a bias."""

from dataclasses import dataclass

from torch import Tensor

from megatron_patches.balancers.base import Balancer, BiasState


@dataclass(frozen=True)
class FrozenBalancer(Balancer[BiasState, None]):
    """The bias stays as it was loaded: the baseline for continued pretraining."""

    name = "frozen"
    if_lagging = "Use balancer=id with small gains."


@dataclass(frozen=True)
class NoBalancer(Balancer[BiasState, None]):
    """No bias and no auxiliary loss."""

    name = "none"
    if_lagging = "Use balancer=id."
    biased = False


@dataclass(frozen=True)
class AuxLossBalancer(Balancer[BiasState, None]):
    """Softmax scores, no bias, and the Switch Transformer's loss. Megatron applies its own copy."""

    name = "aux_loss"
    biased = False
    score_function = "softmax"
    if_lagging = "Raise balancer.alpha, or use balancer=id."

    alpha: float = 0.05

    @property
    def aux_loss_coefficient(self) -> float:
        return self.alpha

    def loss(self, probs_TE: Tensor, counts_E: Tensor) -> Tensor:
        """For other trainers: `alpha * E * sum_i f_i P_i` over one layer's micro-batch.

        f is each expert's share of the assignments and P its mean probability.
        """
        share_E = counts_E / counts_E.sum().clamp(min=1)
        return self.alpha * len(counts_E) * (share_E * probs_TE.mean(0)).sum()
