"""How much of the gated delta rule's state survives between the tokens of a chunk."""

from typing import NamedTuple

import torch
from torch import Tensor

#: Decays below e^-30 are nothing in fp32, and their products are denormals, which stall a CPU.
LEAST_LOG = -30


class Decays(NamedTuple):
    #: [..., chunk, chunk]: 1 where the row's token sees the column's.
    causal: Tensor
    #: [..., chunk, chunk]: from the column's token to the row's.
    between: Tensor
    #: [..., chunk, 1]: from the state before the chunk to each token, and from each token to the last.
    from_start: Tensor
    to_end: Tensor


def chunk_decays(g: Tensor, document: Tensor | None) -> Decays:
    """`g` holds each token's log decay and `document` its document, both as [chunks, rows, chunk, 1]."""
    causal = torch.ones(g.shape[-2], g.shape[-2], device=g.device).tril()
    if document is None:
        g = g.cumsum(-2)
    else:
        causal = causal * (document == document.mT)
        g = (g.mT * causal).sum(-1, keepdim=True)  # not even rounding comes from another document
    between = (g - g.mT).clamp(LEAST_LOG, 0).exp() * causal
    from_start = g.clamp(min=LEAST_LOG).exp()
    if document is not None:
        from_start = from_start * (document == document.roll(1, 0)[..., -1:, :])
    return Decays(causal, between, from_start, between[..., -1, :, None])
