"""Trinity's soft-clamped momentum expert bias updates (arXiv 2602.17004)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_patches.balancers.base import Balancer, centred, load_error, own_copy


class SMEBUState(NamedTuple):
    bias: Tensor
    momentum: Tensor


@dataclass(frozen=True)
class SMEBUBalancer(Balancer[SMEBUState, None]):
    """Move the bias by a momentum of soft-clamped errors. The defaults are Trinity Large's.

    momentum = beta * momentum + (1 - beta) * centre(rate * tanh(kappa * e))
    b += momentum
    """

    name = "smebu"
    gains = ("rate",)

    rate: float = 5e-4
    kappa: float = 2.0
    beta: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta >= 1:
            raise ValueError(f"beta must be below 1, got {self.beta}")

    def init(self, bias_LE: Tensor) -> SMEBUState:
        bias_LE = own_copy(bias_LE)
        return SMEBUState(bias_LE, torch.zeros_like(bias_LE))

    def step(self, state: SMEBUState, counts_LE: Tensor, stats: None) -> SMEBUState:
        move_LE = centred(self.rate * torch.tanh(self.kappa * load_error(counts_LE)))
        momentum_LE = self.beta * state.momentum + (1 - self.beta) * move_LE
        return SMEBUState(state.bias + momentum_LE, momentum_LE)
