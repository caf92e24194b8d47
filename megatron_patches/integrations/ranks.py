"""Do something on all ranks of a job, so that a failure on one is a failure on all."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from megatron_patches.errors import UserError


class Ranks:
    """Those of `group`, by default all. Without a process group, this process is the only one."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        elif int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise UserError(
                "This job has several ranks. Call attach after init_process_group, on each of them."
            )

    def together[Result](self, action: Callable[[], Result]) -> list[Result]:
        """Each rank's result. If a rank raises, all do, and none waits for it in a later collective."""
        if self.size == 1:
            return [action()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = action()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, str(error) or repr(error)), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None), self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise UserError(f"On rank {rank}: {failure}")
        return [result for result, _ in outcomes]
