"""Make Megatron's sequence-level loss right for sequences of unequal length."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_patches.compat.patch import around


@functools.cache
def divide_by_each_sequences_length() -> None:
    """Under a padding mask, give each sequence DeepSeek-V3's loss over its own real tokens.

    Megatron divides every sequence by the micro-batch's mean length, twice. So a sequence's weight grows
    with the square of its length, and depends on the others in its micro-batch. The loss is linear in the
    scores, so scaling each sequence's scores corrects both its value and its gradient.
    """
    from megatron.core.transformer.moe.router import TopKRouter

    names = ("self", "probs", "scores_for_aux_loss", "routing_map", "seq_length", "bsz", "with_padding_mask")

    @around(TopKRouter, "_apply_seq_aux_loss", *names)
    def by_own_length(
        original: Callable[..., Tensor],
        router: Any,
        probs: Tensor,
        scores_TE: Tensor,
        chosen_TE: Tensor,
        length: int,
        sequences: int,
        **options: Any,
    ) -> Tensor:
        if options["with_padding_mask"] and sequences > 1 and router.get_aux_loss_coeff("seq_aux_loss"):
            lengths_B = chosen_TE.view(length, sequences, -1).sum((0, 2)) // router.topk
            dist.all_reduce(lengths_B, group=router.tp_cp_group)
            tokens = lengths_B.sum()
            factor_B = ((tokens // sequences).clamp(min=1) / lengths_B.clamp(min=1)).square()
            if router.calculate_per_token_loss:  # a sequence then counts by its tokens, as in the LM loss
                factor_B = factor_B * (sequences * lengths_B / tokens.clamp(min=1))
            scores_TE = (scores_TE.view(length, sequences, -1) * factor_B[:, None]).flatten(0, 1)
        return original(router, probs, scores_TE, chosen_TE, length, sequences, **options)
