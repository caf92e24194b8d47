"""What a rule can ask to know of a step, besides its counts. A trainer collects whichever it declares.

Shapes in names: L layers, E experts, T tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron_patches.balancers.drift import Drift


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


@dataclass(frozen=True)
class LookAhead(Statistics[Drift | None]):
    """In some steps, measure how the optimizer has moved the routing. This needs Megatron's `pretrain`."""

    #: From the rule's state to whether the next step is one of them, as a tensor with one bool.
    is_due: Callable[[Any], Tensor]
    #: Passes without gradients before step 1 of a new model.
    calibration: int
    #: From the number of passes done to the rule for the next one.
    calibrating: Callable[[int], Any]
