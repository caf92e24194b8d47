"""A micro-batch's assignments, sorted by expert, without waiting for the device."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Assignments:
    #: [A]: positions in the flattened [T, K] indices, by expert and then by token.
    order: Tensor
    #: [E + 1]: where each expert's run starts in `order`.
    offsets: Tensor
    topk: int
    _counts: Tensor | None = None

    def counts(self) -> Tensor:
        """[E]. The counter and the exchange between ranks share this tensor: do not write to it."""
        if self._counts is None:
            self._counts = self.offsets.diff()
        return self._counts


def sort_assignments(experts_TK: Tensor, experts: int) -> Assignments:
    """Sort assignments by expert.

    The result stays on the tensor: the counter, the experts and the router's backward share one sort.
    """
    known: Assignments | None = getattr(experts_TK, "assignments", None)
    if known is None:
        keys_A, order_A = experts_TK.flatten().to(key_type(experts)).sort(stable=True)
        offsets = torch.searchsorted(keys_A, indices(experts + 1, keys_A.device, keys_A.dtype))
        known = experts_TK.assignments = Assignments(order_A, offsets, experts_TK.shape[1])  # type: ignore[attr-defined]
    return known


def key_type(experts: int) -> torch.dtype:
    """The narrowest type for experts' numbers: a radix sort takes a pass per byte."""
    return torch.int16 if experts < 2**15 else torch.int32


@functools.lru_cache(maxsize=32)
def indices(count: int, device: torch.device, dtype: torch.dtype = torch.int64, repeats: int = 1) -> Tensor:
    """`arange(count)`, `repeats` times over. It is made once: do not write to it."""
    return torch.arange(count, dtype=dtype, device=device).repeat(repeats)
