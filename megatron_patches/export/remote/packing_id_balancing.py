"""Keep apart the samples that are packed into one row, in attention and in linear attention.

transformers' linear attention carries its state across them, unless special kernels are installed.
Shapes in names: B rows, T tokens a row, N samples, L tokens a sample, H the hidden size.
"""

from typing import Any

import torch
from torch import Tensor


def packed_arguments(
    tokens_BT: Tensor, mask: Any, positions: Tensor | None, ends: Tensor | None, cache: Any
) -> dict[str, Any]:
    """The arguments of a model's `forward` that keep samples apart. None are needed if no row has two.

    A sample starts where `positions` start again. Without them, `ends` are FlashAttention's `cu_seq_lens_q`.
    """
    rows, length = tokens_BT.shape[:2]
    if length == 1 or isinstance(mask, dict):
        return {}
    if positions is None and ends is not None:
        places = torch.arange(rows * length, device=ends.device, dtype=ends.dtype)
        positions = (
            (places - ends[torch.searchsorted(ends, places, right=True) - 1]).view(rows, length).long()
        )
    if positions is None or positions.ndim != 2:
        return {}
    positions_BT = positions.expand(rows, -1)
    restarts = positions_BT.diff() <= 0
    pads = mask[:, -length:] == 0 if mask is not None and mask.ndim == 2 else None
    if pads is not None:
        restarts &= ~(pads[:, 1:] | pads[:, :-1])
    elif cache is None:  # transformers' rule for attention
        restarts = positions_BT.diff() != 1
    if (cache is not None and mask is not None and pads is None) or not restarts.any():
        return {}
    if cache is not None:
        raise ValueError("These position_ids pack several samples into a row, which a cache cannot hold.")
    if pads is not None:  # attention follows the positions only without a mask: each pad becomes a sample
        positions_BT, mask = positions_BT.masked_fill(pads, 0), None
    starts_BT = positions_BT.diff(prepend=positions_BT[:, :1]) != 1
    samples_BT = starts_BT.flatten().cumsum(0).view(rows, length).int() - 1
    return {"attention_mask": mask, "position_ids": positions_BT, "use_cache": False, "seq_idx": samples_BT}


class SeparatesSamples:
    """For a linear-attention layer: each sample of `seq_idx` runs as a row of its own.

    Samples of like length form a batch, so padding at most doubles the work. It follows each sample, where
    a causal layer cannot see it.
    """

    def forward(self, hidden_states: Tensor, cache: Any = None, **kwargs: Any) -> Tensor:
        whole_rows = super().forward  # type: ignore[misc]
        if (samples_BT := kwargs.get("seq_idx")) is None or cache is not None:
            return whole_rows(hidden_states, cache=cache, **kwargs)
        is_start = samples_BT.diff(prepend=samples_BT[:, :1] - 1).flatten() != 0
        starts_N = is_start.nonzero()[:, 0].to(hidden_states.device)
        lengths_N = starts_N.diff(append=starts_N.new_tensor([len(is_start)]))
        tokens, sizes_N = hidden_states.flatten(0, 1), lengths_N.float().log2().ceil()
        places, outputs = [], []
        for size in sizes_N.unique():
            starts, lengths = starts_N[sizes_N == size, None], lengths_N[sizes_N == size, None]
            offsets_L = torch.arange(int(lengths.max()), device=starts.device)
            places_NL, is_real = starts + offsets_L.minimum(lengths - 1), offsets_L < lengths
            places.append(places_NL[is_real])
            outputs.append(whole_rows(tokens[places_NL])[is_real])
        return torch.cat(outputs)[torch.cat(places).argsort()].unflatten(0, hidden_states.shape[:2])
