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

from megatron_patches.kernels.assignments import Assignments, indices, key_type, sort_assignments


class Exchange:
    """One micro-batch's transfers within `group`. Making it starts that of the counts."""

    def __init__(self, assignments: Assignments, group: Any) -> None:
        self.assignments, self.group = assignments, group
        counts_2E = assignments.count_buffer()
        self.received_RL = counts_2E[1].view(group.size(), -1)
        work = dist.all_to_all_single(counts_2E[1], counts_2E[0], group=group, async_op=True)
        # An all-to-all takes its sizes from the host. They come on a stream of their own, so the host
        # waits only for them, and the device goes on with whatever is launched in the meantime.
        _side_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_side_stream()):
            work.wait()
            self._host_counts = counts_2E.to("cpu", non_blocking=True)
            self._copied = torch.cuda.Event()
            self._copied.record()
        self._work = work

    @functools.cached_property
    def sizes(self) -> tuple[list[int], list[int]]:
        """The rows that each rank is sent, and those received from it. This is the layer's one wait."""
        self._copied.synchronize()
        self._work.wait()  # for this stream too
        sent, received = self._host_counts.view(2, self.group.size(), -1).sum(2).tolist()
        return sent, received

    def dispatch(self, x_TH: Tensor, weights_TK: Tensor | None = None) -> Callable[[], list[Tensor]]:
        """Start sending a row for each assignment; the first call also sends the weights, as [A, 1]."""
        packed = [x_TH.index_select(0, self._tokens_A)]
        if weights_TK is not None:
            packed.append(weights_TK.view(-1, 1).index_select(0, self.assignments.order))
            self.assignments.places()  # before the wait
        return self.send(packed)

    def received_assignments(self) -> Assignments | None:
        """The rows that arrive, which come by rank and then by expert, sorted by expert. None without any."""
        rows, (ranks, local) = sum(self.sizes[1]), self.received_RL.shape
        if not rows:
            return None
        experts_E = indices(local, self.received_RL.device, key_type(local), ranks)
        return sort_assignments(
            experts_E.repeat_interleave(self.received_RL.flatten(), output_size=rows)[:, None], local
        )

    def combine(self, *results: Tensor) -> Callable[[Tensor | None], list[Tensor]]:
        """Start returning rows, and perhaps one number a row.

        The function returned gives each token's sum plus its argument, and the numbers as [T, K].
        """
        arriving, places_TK = self.send(list(results), back=True), self.assignments.places()

        def finish(plus_TH: Tensor | None) -> list[Tensor]:
            rows_AH, *numbers = arriving()
            sums_TH = F.embedding_bag(places_TK, rows_AH, mode="sum")
            return [
                sums_TH if plus_TH is None else sums_TH.add_(plus_TH),
                *(numbers_A1.take(places_TK) for numbers_A1 in numbers),
            ]

        return finish

    @functools.cached_property
    def _tokens_A(self) -> Tensor:
        return self.assignments.order // self.assignments.topk

    def send(self, tensors: list[Tensor], back: bool = False) -> Callable[[], list[Tensor]]:
        """Start sending each tensor's rows to their experts, or `back` to their tokens."""
        sent, received = reversed(self.sizes) if back else self.sizes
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
