"""What `attach` must know of a model, whichever library has built it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import ScoreHistogram
from megatron_patches.balancing import RouterCounter
from megatron_patches.errors import UserError
from megatron_patches.integrations.forward_passes import Call


class ModelAdapter(ABC):
    """Making one finds this rank's routers, or refuses the model. Only `install` changes anything."""

    #: The model's name in messages and in the run folder.
    name: str
    routers: list[nn.Module]
    #: Each router's number of experts and of choices.
    shapes: set[tuple[int, int]]
    score_functions: set[str]
    #: Whether some router takes other experts than the K with the largest biased scores.
    is_group_limited: bool
    expert_ranks = 1
    #: The rank that such scripts log on.
    logging_rank = 0

    def __init__(self, chunks: list[nn.Module]) -> None:
        self.chunks = chunks

    @abstractmethod
    def biases(self) -> list[Tensor]:
        """The routers' own tensors, as they are now."""

    @abstractmethod
    def install(self, hooks: ExitStack, calls: Callable[[], list[Call]]) -> Sequence[RouterCounter]:
        """Hook the routers and make their biases fp32. `calls` gives the calls in progress."""

    @abstractmethod
    def note_loss(self, call: Call, output: Any) -> None:
        """If this call has computed a loss, add it to the call's pass."""

    def refusal(self, reason: str) -> UserError:
        return UserError(f"Cannot attach to {self.name}: {reason}")

    def check_rule(self, rule: Balancer) -> None:
        """Refuse a rule that would not do what its name says on these routers."""
        request, others = rule.statistics(), self.score_functions - {rule.score_function}
        if request is not None and others:
            raise self.refusal(
                f"its scores are {min(others)}, and balancer '{rule.name}' reads them as "
                f"{rule.score_function}. Use a rule that needs only counts, such as id or sign."
            )
        if isinstance(request, ScoreHistogram) and self.is_group_limited:
            raise self.refusal(f"balancer '{rule.name}' has no group-limited routing. Use id or sign.")
        if not rule.biased and any(bias.any() for bias in self.biases()):
            raise self.refusal(f"balancer '{rule.name}' has no bias, and the routers have one. Use frozen.")
