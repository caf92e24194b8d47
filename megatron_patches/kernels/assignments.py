"""A micro-batch's assignments, sorted by expert, without waiting for the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Assignments(NamedTuple):
    #: [A]: positions in the flattened [T, K] indices, by expert and then by token.
    order: Tensor
    #: [E + 1]: where each expert's run starts in `order`.
    offsets: Tensor

    def counts(self) -> Tensor:
        return self.offsets.diff()


def sort_assignments(experts_TK: Tensor, experts: int) -> Assignments:
    """Sort assignments by expert.

    The result stays on the tensor: the counter, the experts and the router's backward share one sort.
    """
    known: Assignments | None = getattr(experts_TK, "assignments", None)
    if known is None:
        key_type = torch.int16 if experts < 2**15 else torch.int32  # a radix sort takes a pass per byte
        keys_A, order_A = experts_TK.flatten().to(key_type).sort(stable=True)
        bounds = torch.arange(experts + 1, dtype=key_type, device=experts_TK.device)
        known = experts_TK.assignments = Assignments(order_A, torch.searchsorted(keys_A, bounds))  # type: ignore[attr-defined]
    return known
