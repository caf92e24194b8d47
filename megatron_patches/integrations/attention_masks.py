"""Tell a router's real tokens from its pads, by the `attention_mask` that the model was given.

Shapes in names: B sequences, Q positions of this call, K positions with those in the cache, T tokens.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_patches.errors import UserError
from megatron_patches.integrations.forward_passes import Call

#: An additive mask below this hides a position.
_HIDDEN = -1e3


def real_tokens(calls: list[Call], tokens: int) -> Tensor | None:
    """[T, 1] for a router that gets `tokens` tokens within these calls; None without a mask."""
    depth = max((number for number, call in enumerate(calls, 1) if call.is_model), default=0)
    outer, inner = (
        [call for call in part if call.argument("attention_mask") is not None]
        for part in (reversed(calls[:depth]), calls[depth:])
    )
    if depth and calls[depth - 1].argument("attention_mask") is None:
        return None
    # A model's [B, K] mask is the surest. What it hands to its layers can have any meaning, so it comes last.
    masked = sorted(outer, key=lambda call: getattr(call.argument("attention_mask"), "ndim", 0) != 2) + inner
    for call in masked:
        if (real_BQ := _real(call)) is None or real_BQ.numel() == tokens:
            return None if real_BQ is None else real_BQ.reshape(-1, 1)
    if masked and (real_BQ := _real(masked[0])) is not None and not real_BQ.all():
        raise UserError(
            f"A router of {type(masked[0].module).__name__} gets {tokens} tokens, and the "
            f"attention_mask has {real_BQ.numel()} with pads, so we cannot tell which are pads. "
            "Pack the batch, so that it has none."
        )
    return None


def _real(call: Call) -> Tensor | None:
    if "real" not in call.cache:
        inputs = (call.argument(name) for name in ("input_ids", "inputs_embeds", "hidden_states"))
        length = next((each.shape[1] for each in inputs if getattr(each, "ndim", 0) > 1), 0)
        call.cache["real"] = _read(call.argument("attention_mask"), length)
    return call.cache["real"]


def _read(mask: Any, length: int) -> Tensor | None:
    if isinstance(mask, Mapping):  # one for each kind of layer, with the same pads
        given = [each for each in mask.values() if each is not None]
        return _read(given[0], length) if given else None
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        kind = f"{mask.dim()} axes" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"
        raise UserError(f"Cannot find the pads in an attention_mask of {kind}. Pass a 2-d or 4-d tensor.")
    if mask.dim() == 2:
        return mask[:, -length:] != 0
    seen_BQK = mask[:, 0] > _HIDDEN if mask.is_floating_point() else mask[:, 0] != 0
    seen_BQQ = seen_BQK[..., -seen_BQK.shape[1] :]
    if seen_BQK.shape[1] == 1:  # one row for all positions
        return seen_BQK[:, 0, -length:]
    # A pad is hidden from itself, unless its row was opened in full to keep the softmax finite.
    opened_BQ = seen_BQK.all(-1) & ~seen_BQQ[:, -1]
    return torch.diagonal(seen_BQQ, dim1=1, dim2=2) & ~opened_BQ
