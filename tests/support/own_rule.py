"""A user's rules, in one file outside the package. docs/own-rule.md shows the first."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatron_patches.balancers import Balancer, IDBalancer, TokenSums, centred, load_error


class Sums(NamedTuple):
    scores: torch.Tensor
    tokens: torch.Tensor


class State(NamedTuple):
    bias: torch.Tensor
    mean_score: torch.Tensor


@dataclass(frozen=True)
class ScoreDrift(Balancer[State, Sums]):
    """An integral term, and a term that cancels each change of an expert's mean score."""

    gains = ("ki",)

    ki: float = 6e-3
    drift: float = 0.5

    def statistics(self):
        return TokenSums(self.measure)

    def measure(self, scores, bias, topk):
        return Sums(scores.sum(0), torch.ones_like(scores[:, 0], dtype=torch.int64).sum())

    def init(self, bias):
        return State(bias.float().clone(), torch.full_like(bias, 0.5, dtype=torch.float32))

    def step(self, state, counts, sums):
        mean_score = sums.scores / sums.tokens[:, None]
        move = self.ki * load_error(counts) - self.drift * (mean_score - state.mean_score)
        return State(centred(state.bias + move), mean_score)


class HalfID(IDBalancer):
    """A subclass that changes a method and no field."""

    def step(self, state, counts, stats):
        moved = super().step(state, counts, stats)
        return moved._replace(bias=(state.bias + moved.bias) / 2)
