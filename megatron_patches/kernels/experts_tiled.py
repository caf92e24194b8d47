"""SwiGLU experts as batched matrix products over tiles of tokens: the reference, and the CPU path.

Every expert owns one tile of equal height, so one `bmm` reads the stacked weights in place. Tokens
that do not fit go to overflow tiles, for which the weights are gathered.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments
from megatron_patches.kernels.gradients import add_rows
from megatron_patches.kernels.swiglu import swiglu, swiglu_backward


class TiledPlan:
    """One micro-batch's tiles. `Plan` in experts.py describes the methods."""

    def __init__(self, assignments: Assignments) -> None:
        order_A, counts_E = assignments.order, assignments.counts()
        experts, sorted_A = len(counts_E), torch.repeat_interleave(counts_E, output_size=len(order_A))
        self.height = height = 2 * (3 * len(order_A) // (4 * experts) + 1)  # about 1.5 mean loads
        place_A = torch.arange(len(order_A), device=order_A.device) - assignments.offsets[sorted_A]
        extra_E = (counts_E - 1).clamp(min=0) // height
        first_extra_E = experts + extra_E.cumsum(0) - extra_E
        rows_A = place_A + height * torch.where(place_A < height, sorted_A, first_extra_E[sorted_A] - 1)
        #: Each assignment's row among all tiles, and each overflow tile's expert.
        self.slots_TK = torch.empty_like(rows_A).scatter_(0, order_A, rows_A).view(-1, assignments.topk)
        self.overflow = torch.repeat_interleave(extra_E)
        #: Each row's assignment and token; one past the last for an empty row.
        self.places = order_A.new_full(((experts + len(self.overflow)) * height,), len(order_A))
        self.tokens = self.places.scatter_(0, rows_A, order_A) // assignments.topk

    def forward(self, x_TH: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Any]:
        rows, scales = _spread(x_TH, self.tokens), _spread(weights_TK.view(-1, 1), self.places)
        gate_up = self._product(rows, fc1, forward=True)
        out = self._product(swiglu(gate_up, scales), fc2, forward=True)
        return F.embedding_bag(self.slots_TK, out, mode="sum"), (rows, scales, gate_up)

    def backward(self, grad_TH: Tensor, saved: Any, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Tensor, Any]:
        (rows, scales, gate_up), grads = saved, _spread(grad_TH, self.tokens)
        grad_gate_up, grad_scales, activation = swiglu_backward(
            self._product(grads, fc2, forward=False), gate_up, scales
        )
        grad_x = F.embedding_bag(self.slots_TK, self._product(grad_gate_up, fc1, forward=False), mode="sum")
        return grad_x, grad_scales.take(self.slots_TK), ((grad_gate_up, rows), (grads, activation))

    def add_weight_gradient(self, buffer: Tensor, left: Tensor, right: Tensor) -> None:
        left, right, own = (
            self._tiles(left.to(buffer.dtype)).mT,
            self._tiles(right.to(buffer.dtype)),
            len(buffer),
        )
        add_rows(buffer.baddbmm_(left[:own], right[:own]), self.overflow, left[own:] @ right[own:])

    def _tiles(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, self.height))

    def _product(self, rows: Tensor, weight: Tensor, forward: bool) -> Tensor:
        own, gathered = (w.mT if forward else w for w in (weight, weight.index_select(0, self.overflow)))
        x, out = self._tiles(rows), self._tiles(rows.new_empty(len(rows), own.shape[2]))
        torch.bmm(x[: len(own)], own, out=out[: len(own)])
        torch.bmm(x[len(own) :], gathered, out=out[len(own) :])
        return out.flatten(0, 1)


def _spread(rows: Tensor, sources: Tensor) -> Tensor:
    """`rows[sources]`, with zeros for a source one past the last row."""
    return F.pad(rows, (0, 0, 0, 1)).index_select(0, sources)
