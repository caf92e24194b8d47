"""Causal attention on torch's fused kernels, over whole sequences or within each document."""

import bisect
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

#: cuDNN builds a plan for each new shape, and nearly every document has one.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None) -> Tensor:
    """Attend causally.

    From [time, batch, heads, dim] to [time, batch, heads * dim]. The queries are the last positions.
    """
    square = len(query) == len(key)
    out = F.scaled_dot_product_attention(
        query.permute(1, 2, 0, 3),
        key.permute(1, 2, 0, 3),
        value.permute(1, 2, 0, 3),
        attn_mask=None if square else causal_lower_right(len(query), len(key)),
        is_causal=square,
        dropout_p=dropout,
        scale=scale,
        enable_gqa=True,
    )
    return out.permute(2, 0, 1, 3).flatten(2).contiguous()


def attend_within_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    spans: Sequence[tuple[int, int]],
    dropout: float,
    scale: float | None,
) -> Tensor:
    """From [tokens, heads, dim] to [tokens, heads * dim], with one call for each document and no mask.

    The keys hold documents of the given lengths. The queries are those at the positions `spans`, each a
    start and an end.
    """
    starts = [0, *itertools.accumulate(lengths)]
    pieces = [
        (document, max(start, starts[document]), min(end, starts[document + 1]))
        for start, end in spans
        for document in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end))
        if lengths[document]
    ]
    # Split, not sliced: the backward pass of each slice would fill a tensor of the whole size.
    queries = query[:, None].split([end - start for _, start, end in pieces])
    keys, values = key[:, None].split(list(lengths)), value[:, None].split(list(lengths))
    outs = []
    with sdpa_kernel(_ANY_LENGTH):
        for piece, (document, _, end) in zip(queries, pieces, strict=True):
            seen = slice(end - starts[document])
            outs.append(attend(piece, keys[document][seen], values[document][seen], dropout, scale))
    return torch.cat(outs)[:, 0]
