"""Share a checkpoint's small work among the ranks. Outside a job, this process is the only rank."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def is_pretended() -> bool:
    """Whether the other ranks are only pretended, so that collectives return nothing."""
    return dist.is_initialized() and dist.get_backend() == "fake"


def place() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() and not is_pretended() else (0, 1)
    )


def gather[T](value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * place()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_last_rank[T](function: Callable[[], T]) -> T:
    """Call `function` on the rank that owns the run folder. The others wait for its result."""
    rank, ranks = place()
    result: list[Any] = [function() if rank == ranks - 1 else None]
    if ranks > 1:
        dist.broadcast_object_list(result, src=ranks - 1)
    return result[0]
