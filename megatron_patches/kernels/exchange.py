"""Send each assignment's row to the rank that has its expert, and the results back.

Each transfer is started by one call and ended by another, so that the caller can work in between.
Shapes in names: R ranks, L experts a rank.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels import exchange_triton
from megatron_patches.kernels.assignments import Assignments, indices, key_type, sort_assignments


class Exchange:
    """One micro-batch's transfers within `group`. Making it starts that of the counts.

    `triton` packs and sums rows with Triton kernels.
    """

    def __init__(self, assignments: Assignments, group: Any, triton: bool = False) -> None:
        self.assignments, self.group, self.triton = assignments, group, triton
        sent_E = assignments.counts()
        self.received_E = torch.empty_like(sent_E)
        work = dist.all_to_all_single(self.received_E, sent_E, group=group, async_op=True)
        # An all-to-all takes its sizes from the host. They come on a stream of their own, so the host
        # waits only for them, and the device goes on with whatever is launched in the meantime.
        _side_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_side_stream()):
            work.wait()
            self._host_counts = [counts.to("cpu", non_blocking=True) for counts in (sent_E, self.received_E)]
            self._copied = torch.cuda.Event()
            self._copied.record()
        self._work = work
        #: Each assignment's row among those that are sent.
        self._place_TK = torch.empty_like(assignments.order).view(-1, assignments.topk)

    @functools.cached_property
    def sizes(self) -> tuple[list[int], list[int]]:
        """The rows that each rank is sent, and those received from it. This is the layer's one wait."""
        self._copied.synchronize()
        self._work.wait()  # for this stream too
        sent, received = (counts.view(self.group.size(), -1).sum(1).tolist() for counts in self._host_counts)
        return sent, received

    def dispatch(self, x_TH: Tensor, weights_TK: Tensor | None = None) -> Callable[[], list[Tensor]]:
        """Start sending a row for each assignment; the first call also sends the weights, as [A, 1]."""
        order_A = self.assignments.order
        if self.triton:
            packed = exchange_triton.pack(x_TH, weights_TK, order_A, self._place_TK)
        else:
            packed = [x_TH.index_select(0, self._tokens_A)]
            if weights_TK is not None:
                packed.append(weights_TK.view(-1, 1).index_select(0, order_A))
                self._place_TK.view(-1).scatter_(0, order_A, indices(len(order_A), order_A.device))
        return self._send(packed, *self.sizes)

    def received_assignments(self) -> Assignments | None:
        """The rows that arrive, which come by rank and then by expert, sorted by expert. None without any."""
        rows, received_RL = sum(self.sizes[1]), self.received_E.view(self.group.size(), -1)
        if not rows:
            return None
        if self.triton:
            return exchange_triton.sort_received(received_RL, rows)
        ranks, local = received_RL.shape
        experts_E = indices(local, received_RL.device, key_type(local), ranks)
        return sort_assignments(
            experts_E.repeat_interleave(self.received_E, output_size=rows)[:, None], local
        )

    def combine(self, *results: Tensor) -> Callable[[Tensor | None], list[Tensor]]:
        """Start returning rows, and perhaps one number a row.

        The function returned gives each token's sum plus its argument, and the numbers as [T, K].
        """
        arriving = self._send(list(results), *reversed(self.sizes))

        def finish(plus_TH: Tensor | None) -> list[Tensor]:
            rows_AH, *numbers = arriving()
            if self.triton:
                return exchange_triton.combine(rows_AH, self._place_TK, plus_TH, *numbers)
            sums_TH = F.embedding_bag(self._place_TK, rows_AH, mode="sum")
            return [
                sums_TH if plus_TH is None else sums_TH.add_(plus_TH),
                *(numbers_A1.take(self._place_TK) for numbers_A1 in numbers),
            ]

        return finish

    @functools.cached_property
    def _tokens_A(self) -> Tensor:
        return self.assignments.order // self.assignments.topk

    def _send(
        self, tensors: list[Tensor], sent: list[int], received: list[int]
    ) -> Callable[[], list[Tensor]]:
        outputs = [tensor.new_empty(sum(received), tensor.shape[1]) for tensor in tensors]
        works = [
            dist.all_to_all_single(output, tensor, received, sent, self.group, async_op=True)
            for output, tensor in zip(outputs, tensors, strict=True)
        ]

        def finish() -> list[Tensor]:
            for work in works:
                work.wait()
            tensors.clear()  # they had to live until now
            return outputs

        return finish


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()
