"""ID Balancing (Jin et al., arXiv 2609.39137)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_patches.balancers.base import Balancer, centred, load_error, own_copy


class IDState(NamedTuple):
    bias: Tensor
    #: The last step's load error, `e_prev`.
    error: Tensor
    #: Per layer, the share of experts whose D gate opened in the last step.
    gate_share: Tensor


@dataclass(frozen=True)
class IDBalancer(Balancer[IDState, None]):
    """An integral term, and a derivative term that acts only while an imbalance grows.

    d = e - e_prev
    b = centre(b + ki * e + kd * [e_prev * d > 0] * d)
    """

    name = "id"
    gains = ("ki", "kd")

    ki: float = 6e-3
    kd: float = 6e-3

    def init(self, bias_LE: Tensor) -> IDState:
        bias_LE = own_copy(bias_LE)
        return IDState(bias_LE, torch.zeros_like(bias_LE), bias_LE.new_zeros(bias_LE.shape[:-1]))

    def step(self, state: IDState, counts_LE: Tensor, stats: None) -> IDState:
        error_LE = load_error(counts_LE)
        change_LE = error_LE - state.error
        gate_LE = (state.error * change_LE > 0).float()
        bias_LE = state.bias + self.ki * error_LE + self.kd * gate_LE * change_LE
        return IDState(centred(bias_LE), error_LE, gate_LE.mean(-1))
