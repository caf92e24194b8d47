"""The baselines that never move a bias."""

from dataclasses import dataclass

from torch import Tensor

from megatron_patches.balancers.base import Balancer


@dataclass(frozen=True)
class FrozenBalancer(Balancer):
    """The bias stays as it was loaded: the baseline for continued pretraining."""

    name = "frozen"


@dataclass(frozen=True)
class NoBalancer(Balancer):
    """Sigmoid scores with no bias and no auxiliary loss."""

    name = "none"
    biased = False


@dataclass(frozen=True)
class AuxLossBalancer(Balancer):
    """Softmax scores, no bias, and the Switch Transformer's loss. Megatron applies its own copy."""

    name = "aux_loss"
    biased = False

    alpha: float = 0.05

    def loss(self, probs_TE: Tensor, counts_E: Tensor) -> Tensor:
        """For other trainers: `alpha * E * sum_i f_i P_i` over one layer's micro-batch.

        f is each expert's share of the assignments and P its mean probability.
        """
        share_E = counts_E / counts_E.sum().clamp(min=1)
        return self.alpha * len(counts_E) * (share_E * probs_TE.mean(0)).sum()
