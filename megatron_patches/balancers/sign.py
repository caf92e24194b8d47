"""DeepSeek-V3's auxiliary-loss-free balancing."""

from dataclasses import dataclass

from torch import Tensor

from megatron_patches.balancers.base import Balancer, BiasState, load_error


@dataclass(frozen=True)
class SignBalancer(Balancer[BiasState, None]):
    """`b += rate * sign(e)`, not centred. Bit for bit Megatron's `get_updated_expert_bias`."""

    name = "sign"
    gains = ("rate",)
    if_lagging = "Raise balancer.rate, or use balancer=id."

    rate: float = 1e-3

    def step(self, state: BiasState, counts_LE: Tensor, stats: None) -> BiasState:
        return BiasState(state.bias + load_error(counts_LE).sign() * self.rate)
