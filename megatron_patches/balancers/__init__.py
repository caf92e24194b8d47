"""Update rules for the routing bias: pure torch, no Megatron, no I/O.

balancer = IDBalancer(ki=6e-3, kd=6e-3)
state = balancer.init(torch.zeros(layers, experts))
state = balancer.update(state, counts)  # once per optimizer step
"""

from megatron_patches.balancers.adaptive import AdaptiveBalancer
from megatron_patches.balancers.base import Balancer, BiasState, centred, load_error
from megatron_patches.balancers.id import IDBalancer
from megatron_patches.balancers.lookup import BALANCERS, DEFAULT_BALANCER
from megatron_patches.balancers.quantile import QuantileBalancer
from megatron_patches.balancers.rms import RMSBalancer
from megatron_patches.balancers.sign import SignBalancer
from megatron_patches.balancers.smebu import SMEBUBalancer
from megatron_patches.balancers.static import AuxLossBalancer, FrozenBalancer, NoBalancer
from megatron_patches.balancers.statistics import TokenSums

__all__ = [
    "BALANCERS",
    "DEFAULT_BALANCER",
    "AdaptiveBalancer",
    "AuxLossBalancer",
    "Balancer",
    "BiasState",
    "FrozenBalancer",
    "IDBalancer",
    "NoBalancer",
    "QuantileBalancer",
    "RMSBalancer",
    "SMEBUBalancer",
    "SignBalancer",
    "TokenSums",
    "centred",
    "load_error",
]
