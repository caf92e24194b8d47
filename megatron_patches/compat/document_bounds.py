"""Where the documents of a micro-batch lie, in the form that each layer needs."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor


@dataclass(kw_only=True)
class Documents(PackedSeqParams):
    """The model's `packed_seq_params`, for activations that keep their shape [time, batch, hidden].

    Megatron's own packing (THD) makes one row of a micro-batch, and under context parallelism it takes
    only documents whose lengths are multiples of twice the ranks. Here only the layers that mix tokens
    see the boundaries, so every layout splits and sends what it does without them. The inherited
    `cu_seqlens_q` stays None: code that takes this for THD fails, where it would misread the rows.
    """

    #: The documents' lengths, row after row. They are on the host, so reading them waits for nothing.
    lengths: list[int]
    #: Their cumulative sum from 0, as int32 on the device.
    cu_seqlens: Tensor
    #: [batch, this context-parallel rank's time]: whether a token is its document's last.
    is_last: Tensor

    def first_rows(self, rows: int) -> "Documents":
        """The documents of the first sequences. None of them crosses into the next."""
        count = list(accumulate(self.lengths)).index(rows * self.max_seqlen_q) + 1
        lengths, cu_seqlens = self.lengths[:count], self.cu_seqlens[: count + 1]
        return replace(self, lengths=lengths, cu_seqlens=cu_seqlens, is_last=self.is_last[:rows])


def find_documents(is_last_BS: Tensor, own_S: Tensor | slice = slice(None)) -> Documents:
    """Build `Documents` from a host mask. `own_S` picks this context-parallel rank's positions."""
    is_first_BS = F.pad(is_last_BS[:, :-1], (1, 0), value=True)
    bounds = F.pad(is_first_BS.flatten().nonzero()[:, 0], (0, 1), value=is_last_BS.numel())
    return Documents(
        qkv_format="sbhd",
        max_seqlen_q=is_last_BS.shape[1],
        max_seqlen_kv=is_last_BS.shape[1],
        lengths=bounds.diff().tolist(),
        cu_seqlens=to_device(bounds.to(torch.int32)),
        is_last=to_device(is_last_BS[:, own_S]),
    )


def to_device(tensor: Tensor) -> Tensor:
    """Copy a tensor to the device through pinned memory, which does not wait for it."""
    return tensor.contiguous().pin_memory().cuda(non_blocking=True)


def as_one_row(x_SB: Tensor) -> Tensor:
    """From [time, batch, ...] to [batch * time, ...], the order that `lengths` describes."""
    return x_SB.transpose(0, 1).flatten(0, 1)


def as_rows(x_T: Tensor, batch: int) -> Tensor:
    """The inverse of `as_one_row`."""
    return x_T.unflatten(0, (batch, -1)).transpose(0, 1).contiguous()
