"""Measure how far an optimizer step has moved the bias that balances the load.

The same tokens are scored before and after the step, so their sampling noise cancels. The loads are soft, so
every token informs every expert. That is why a few hundred tokens are enough for 768 experts.

Shapes in names: L layers, E experts, T tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_patches.kernels.argmax import top_indices

#: Scores that tie have no gap, and still need a bias that moves. At the other end, tokens that are all
#: alike leave only gaps that the bias itself has opened, and each move would widen the next.
SMALLEST_UNIT, LARGEST_UNIT = 1e-6, 0.1
ITERATIONS = 6
#: Added to each soft load, in tokens: an expert that no token considers keeps the mean move.
_PRIOR = 1e-3
#: A smaller exponent would give denormal numbers, which are slow on a CPU.
_LOWEST_EXPONENT = -50.0


class Drift(NamedTuple):
    #: [L, E]: added to the bias, it gives the experts their loads from before the step back.
    move: Tensor
    #: [L]: K times the mean gap between a token's K-th and (K+1)-th largest `s + b`. A bias that rises by
    #: this much raises its expert's load by about the mean load. It is 0 in a layer without tokens.
    unit: Tensor


@torch.no_grad()
def measure_drift(
    before: Sequence[Tensor],
    after: Sequence[Tensor],
    bias_LE: Tensor,
    topk: int,
    total: Callable[[Tensor], Tensor] = lambda sums: sums,
) -> Drift:
    """`before` and `after` hold each layer's fp32 scores [T, E] of the same tokens; T may be 0.

    `total` sums a tensor over the ranks that hold other tokens or layers, 1 + `ITERATIONS` times.

        target = sum over tokens of softmax((s + b) / unit)
        d = mean over tokens of (s - s')
        6 times: d += unit * log(target / sum over tokens of softmax((s' + b + d) / unit))
    """
    layers = list(zip(before, after, bias_LE, strict=True))
    sums_LX = total(torch.stack([_first_sums(*layer, topk) for layer in layers]))
    tokens_L1, gap_L1, change_LE = sums_LX.split((1, 1, bias_LE.shape[1]), dim=1)
    unit_L1 = (gap_L1 / tokens_L1.clamp(min=1)).clamp(SMALLEST_UNIT, LARGEST_UNIT)
    mean_move_LE = change_LE / tokens_L1.clamp(min=1)

    # `odds_LE` is exp((d - mean move) / unit), so an iteration needs no exponential of the scores.
    odds_LE = torch.ones_like(bias_LE)
    target_LE = _soft_loads(map(_odds, before, bias_LE, unit_L1), odds_LE)
    new = list(map(_odds, after, bias_LE + mean_move_LE, unit_L1))
    target_LE, load_LE = total(torch.stack((target_LE, _soft_loads(new, odds_LE))))
    for iteration in range(ITERATIONS):
        load_LE = total(_soft_loads(new, odds_LE)) if iteration else load_LE
        odds_LE = odds_LE * (target_LE + _PRIOR) / (load_LE + _PRIOR)
    return Drift(mean_move_LE + unit_L1 * odds_LE.log(), (unit_L1 * (tokens_L1 > 0))[:, 0])


def _first_sums(before_TE: Tensor, after_TE: Tensor, bias_E: Tensor, topk: int) -> Tensor:
    """[2 + E]: the tokens, K times their gaps, and how far each expert's scores have fallen."""
    chosen_TK = top_indices(before_TE + bias_E, min(topk + 1, len(bias_E)))
    top_TK = before_TE.gather(1, chosen_TK) + bias_E[chosen_TK]
    gap_T = topk * (top_TK[:, topk - 1] - top_TK[:, -1])
    counted = torch.stack((torch.ones_like(gap_T), gap_T)).sum(1)
    return torch.cat((counted, (before_TE - after_TE).sum(0)))


def _odds(scores_TE: Tensor, bias_E: Tensor, unit_1: Tensor) -> Tensor:
    """The numerators of `softmax((s + b) / unit)`."""
    keys_TE = scores_TE + bias_E
    return keys_TE.sub_(keys_TE.amax(1, keepdim=True)).div_(unit_1).clamp_(min=_LOWEST_EXPONENT).exp_()


def _soft_loads(layers: Iterable[Tensor], odds_LE: Tensor) -> Tensor:
    """[L, E]: the sum over tokens of their odds, times each expert's, and normalised."""
    sums = [
        (odds_TE @ odds_E).reciprocal() @ odds_TE for odds_TE, odds_E in zip(layers, odds_LE, strict=True)
    ]
    return odds_LE * torch.stack(sums)
