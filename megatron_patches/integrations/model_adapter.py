"""What `attach` must know of a model, whichever library has built it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.lookup import config_name
from megatron_patches.balancers.statistics import ScoreHistogram
from megatron_patches.balancing import RouterCounter
from megatron_patches.errors import UserError
from megatron_patches.integrations.forward_passes import Call

#: As shares of a mean softmax score, 1/E. docs/attach.md has the measurement.
LARGEST_SOFTMAX_GAIN, ADVISED_SOFTMAX_GAIN = 0.1, 0.04


class ModelAdapter(ABC):
    """Making one finds this rank's routers, or refuses the model.

    Only `add_biases` and `install` change it.
    """

    #: The model's name in messages and in the run folder.
    name: str
    routers: list[nn.Module]
    #: Each router's number of experts and of choices.
    shapes: set[tuple[int, int]]
    #: What the routers add their bias to, unless that suits every rule.
    score_functions: set[str]
    #: Whether some router takes other experts than the K with the largest biased scores.
    is_group_limited: bool
    #: The routers that have their bias from `add_biases`.
    given_a_bias: Sequence[Any] = ()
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

    def add_biases(self) -> None:  # noqa: B027
        """Give a bias to the routers that can take one and have none. It stays after a `detach`."""

    def remove_added_biases(self) -> None:  # noqa: B027
        """Undo `add_biases`."""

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
        self._check_gains(rule)
        if not rule.biased and any(bias.any() for bias in self.biases()):
            raise self.refusal(f"balancer '{rule.name}' has no bias, and the routers have one. Use frozen.")

    def _check_gains(self, rule: Balancer) -> None:
        """Refuse default gains that suit sigmoid scores, where they would swamp softmax scores."""
        gains = {name: getattr(rule, name) for name in rule.gains}
        are_defaults = all(value == getattr(type(rule), name, None) for name, value in gains.items())
        if "softmax" in self.score_functions - {rule.score_function} and gains and are_defaults:
            experts = max(self.shapes)[0]
            if max(gains.values()) > LARGEST_SOFTMAX_GAIN / experts:
                advised = dict.fromkeys(gains, float(f"{ADVISED_SOFTMAX_GAIN / experts:.1g}"))
                raise self.refusal(
                    f"its scores are a softmax over {experts} experts, and the default gains of balancer "
                    f"'{rule.name}' are for sigmoid scores, so its bias would oscillate. Give smaller ones, "
                    f"as in { {'name': config_name(rule)} | advised }."
                )
