"""What a rule can ask to know of a step, besides its counts. A trainer collects whichever it declares.

Shapes in names: L layers, E experts, T tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


class Statistics[Result]:
    """A rule's request. `Result` is the third argument of its `update`."""


@dataclass(frozen=True)
class TokenSums[Result](Statistics[Result]):
    """Sums over all tokens of a step, of any function of a router's scores.

    `measure(scores_TE, bias_E, topk)` gets one router's fp32 scores for some real tokens, and returns
    their sums as a tensor or a named tuple of tensors. The rule receives the same, added up over
    micro-batches and ranks, with a first axis for the layers. Integers are exact. Floats are added as
    multiples of 2**-30, so that all ranks agree, and their sums must stay below 2**33.
    """

    measure: Callable[[Tensor, Tensor, int], Result]


@dataclass(frozen=True)
class ScoreHistogram(TokenSums[Tensor]):
    """The sums of quantile balancing, which Megatron's routers can collect themselves."""

    #: Takes a mask of the real tokens [T] as a fourth argument.
    measure: Callable[..., Tensor]
    bins: int
    #: From biases [L, E] to each histogram's range [L, 2].
    bounds: Callable[[Tensor], Tensor]


class Survey(NamedTuple):
    """Sums over a sample of tokens. They add over micro-batches and ranks."""

    tokens: Tensor
    #: K times the gap between a token's K-th and (K+1)-th largest `s + b`.
    gap: Tensor
    #: A token's K-th largest `s + b`.
    cutoff: Tensor


class Evidence(NamedTuple):
    """The result of `MicrobatchFeedback`."""

    survey: Survey
    #: [L, E]: the mean, over the step's tokens, of what `nudge` had added to the bias.
    offset: Tensor
    #: [L, E]: how far the optimizer's step has moved the logits of the router's mean input.
    logit_delta: Tensor


@dataclass(frozen=True)
class MicrobatchFeedback(Statistics[Evidence]):
    """Move the bias between a step's micro-batches, and before step 1. This needs Megatron's `pretrain`."""

    #: From scores [T, E], a bias [E] and K to each token's term in the sums of a `Survey`, [T, 3].
    survey: Callable[[Tensor, Tensor, int], Tensor]
    #: From a micro-batch's counts [L, E], the survey so far and the step's number of micro-batches
    #: to what the bias gains for the rest of the step.
    nudge: Callable[[Tensor, Survey, int], Tensor]
    #: Passes without gradients before step 1.
    calibration: int
    #: From the number of passes done to the rule for the next one.
    calibrating: Callable[[int], Any]
