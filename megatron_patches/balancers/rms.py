"""Su Jianlin's RMS-normalised update (https://spaces.ac.cn/archives/10757)."""

from dataclasses import dataclass

from torch import Tensor

from megatron_patches.balancers.base import Balancer, BiasState, load_error


@dataclass(frozen=True)
class RMSBalancer(Balancer[BiasState, None]):
    """`b += rate * e / RMS(e)`: as long a step as `sign` takes, shared out in proportion to the errors."""

    name = "rms"
    gains = ("rate",)

    rate: float = 1e-3

    def step(self, state: BiasState, counts_LE: Tensor, stats: None) -> BiasState:
        error_LE = load_error(counts_LE)
        rms_L1 = error_LE.square().mean(-1, keepdim=True).sqrt()
        return BiasState(state.bias + self.rate * error_LE / rms_L1.clamp(min=1e-30))
