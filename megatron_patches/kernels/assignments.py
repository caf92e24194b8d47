"""A micro-batch's assignments, sorted by expert, without waiting for the device."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_patches.kernels import assignments_triton


@dataclass
class Assignments:
    #: [A]: positions in the flattened [T, K] indices, by expert and then by token.
    order: Tensor
    #: [E + 1]: where each expert's run starts in `order`.
    offsets: Tensor
    topk: int
    _counts_2E: Tensor | None = None
    _places: Tensor | None = None

    def counts(self) -> Tensor:
        """[E]. The counter and the exchange between ranks share this tensor: do not write to it."""
        return self.count_buffer()[0]

    def count_buffer(self) -> Tensor:
        """[2, E]: the counts, and room for those that the exchange receives. One copy takes both."""
        if self._counts_2E is None:
            self._counts_2E = self.offsets.new_empty(2, len(self.offsets) - 1)
            torch.sub(self.offsets[1:], self.offsets[:-1], out=self._counts_2E[0])
        return self._counts_2E

    def places(self) -> Tensor:
        """[T, K]: each assignment's position in `order`."""
        if self._places is None:
            rows_A = indices(len(self.order), self.order.device)
            self._places = torch.empty_like(self.order).scatter_(0, self.order, rows_A)
        return self._places.view(-1, self.topk)


def sort_assignments(experts_TK: Tensor, experts: int, fused: bool = False) -> Assignments:
    """Sort assignments by expert. With `fused`, one Triton kernel does it, if they are few enough.

    The result stays on the tensor: the counter, the experts and the router's backward share one sort.
    """
    known: Assignments | None = getattr(experts_TK, "assignments", None)
    if known is not None:
        return known
    if fused and 0 < experts_TK.numel() <= assignments_triton.MOST:
        order_A, offsets, counts_2E, places_A = assignments_triton.sort(experts_TK, experts)
        known = Assignments(order_A, offsets, experts_TK.shape[1], counts_2E, places_A)
    else:
        keys_A, order_A = _stable_sort(experts_TK.flatten().to(key_type(experts)))
        offsets = torch.searchsorted(keys_A, indices(experts + 1, keys_A.device, keys_A.dtype))
        known = Assignments(order_A, offsets, experts_TK.shape[1])
    experts_TK.assignments = known  # type: ignore[attr-defined]
    return known


def _stable_sort(keys_A: Tensor) -> tuple[Tensor, Tensor]:
    if not keys_A.is_cpu:
        return tuple(keys_A.sort(stable=True))  # type: ignore[return-value]
    order_A = torch.from_numpy(keys_A.numpy().argsort(kind="stable"))  # a radix sort, unlike torch's
    return keys_A[order_A], order_A


def key_type(experts: int) -> torch.dtype:
    """The narrowest type for experts' numbers: a radix sort takes a pass per byte."""
    return torch.int16 if experts < 2**15 else torch.int32


@functools.lru_cache(maxsize=32)
def indices(count: int, device: torch.device, dtype: torch.dtype = torch.int64, repeats: int = 1) -> Tensor:
    """`arange(count)`, `repeats` times over. It is made once: do not write to it."""
    return torch.arange(count, dtype=dtype, device=device).repeat(repeats)
