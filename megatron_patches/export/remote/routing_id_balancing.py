"""The router that the model was trained with.

Shapes in names: T tokens, E experts, K experts a token, G groups of experts.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: nn.functional.softplus(logits).sqrt(),
}


class Router(nn.Module):
    """Picks the K largest `score + bias`, and weighs them by their scores alone. It computes in fp32."""

    expert_bias: Tensor | None

    def __init__(self, config: Any, experts: int) -> None:
        super().__init__()
        self.settings, self.norm_topk_prob = config.router, config.norm_topk_prob
        self.top_k, self.num_experts, self.hidden_dim = (
            config.num_experts_per_tok,
            experts,
            config.hidden_size,
        )
        # A stock class only warns of a bias that it has no place for, and then routes wrongly.
        # It does refuse a weight of another shape: hence the leading axis.
        self.weight = nn.Parameter(torch.randn(1, experts, config.hidden_size) * config.initializer_range)
        bias = torch.zeros(experts, dtype=torch.float32) if self.settings["biased"] else None
        self.register_buffer("expert_bias", bias)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits_TE = hidden_states.flatten(0, -2).float() @ self.weight[0].float().T
        bias_E = 0.0 if self.expert_bias is None else self.expert_bias
        if self.settings["score_function"] == "softmax":
            # This bias acts on the logits, as strongly as on a sigmoid at its steepest.
            scores_TE, merit_TE = logits_TE.softmax(-1), logits_TE + 4 * bias_E
            merit_TE = merit_TE if self.norm_topk_prob else merit_TE.softmax(-1)
        else:
            scores_TE = _SCORES[self.settings["score_function"]](logits_TE)
            merit_TE = scores_TE + bias_E
        if self.settings["groups_per_token"]:
            merit_TE = self._within_best_groups(merit_TE)
        experts_TK = merit_TE.topk(self.top_k).indices
        weights_TK = scores_TE.gather(1, experts_TK)
        if self.norm_topk_prob:
            weights_TK = weights_TK / (weights_TK.sum(-1, keepdim=True) + 1e-20)
        return logits_TE, weights_TK * self.settings["scaling_factor"], experts_TK

    def _within_best_groups(self, merit_TE: Tensor) -> Tensor:
        """Keep only the experts of each token's best groups.

        A group counts with as many of its best experts as a token takes from a group on average.
        """
        groups, kept = self.settings["groups"], self.settings["groups_per_token"]
        grouped = merit_TE.unflatten(1, (groups, -1))
        merit_TG = grouped.topk(self.top_k // kept).values.sum(-1)
        penalty_TG = torch.full_like(merit_TG, -torch.inf).scatter(1, merit_TG.topk(kept).indices, 0.0)
        return (grouped + penalty_TG[..., None]).flatten(1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `.to`, `.half` and the like move the bias, but not round it."""
        bias = self.expert_bias
        super()._apply(fn, recurse)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self
