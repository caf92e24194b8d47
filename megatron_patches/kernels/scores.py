"""What a router makes of its logits: the scores that take the bias, and the chosen experts' weights.

Shapes in names: T tokens, E experts, K choices a token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

#: A softmax router adds its bias to the logits times this. It is a sigmoid's steepest slope, so gains that
#: are stable on sigmoid scores are stable here, whatever the number of experts. A power of two is exact.
LOGIT_SCALE = 0.25


def choice_scores(logits_TE: Tensor, score_function: str) -> Tensor:
    """The fp32 scores to which a router with this score function of Megatron's adds its bias."""
    logits_TE = logits_TE.float()
    if score_function == "softmax":
        return logits_TE * LOGIT_SCALE
    return logits_TE.sigmoid() if score_function == "sigmoid" else F.softplus(logits_TE).sqrt()


def biased_logits(logits_TE: Tensor, bias_E: Tensor) -> Tensor:
    """The logits on which a softmax router chooses. They rank as `choice_scores + bias` do."""
    return logits_TE + bias_E / LOGIT_SCALE


def within_best_groups(keys_TE: Tensor, topk: int, groups: int, group_topk: int) -> Tensor:
    """The keys, with -inf outside each token's `group_topk` best groups.

    As in Megatron, a group's merit is the sum of its `topk // group_topk` largest keys.
    """
    keys_TGN = keys_TE.unflatten(1, (groups, -1))
    merit_TG = keys_TGN.topk(topk // group_topk).values.sum(-1)
    left_out_TG = torch.ones_like(merit_TG, dtype=torch.bool).scatter_(1, merit_TG.topk(group_topk)[1], False)
    return keys_TGN.masked_fill(left_out_TG[..., None], -torch.inf).flatten(1)
