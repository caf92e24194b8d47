"""DeepSeek-V3's auxiliary-loss-free balancing."""

from dataclasses import dataclass

from torch import Tensor

from megatron_patches.balancers.base import Balancer, BiasState, load_error


@dataclass(frozen=True)
class SignBalancer(Balancer):
    """`b += rate * sign(e)`, not centred. Bit for bit Megatron's `get_updated_expert_bias`."""

    name = "sign"
    gains = ("rate",)

    rate: float = 1e-3

    def step(self, state: BiasState, counts_LE: Tensor, evidence: None) -> BiasState:
        return BiasState(state.bias + load_error(counts_LE).sign() * self.rate)
