"""The parallel sizes, and the names of their flags."""

from collections.abc import Mapping
from typing import Any, NamedTuple

TP, PP, CP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
EP, ETP = "expert_model_parallel_size", "expert_tensor_parallel_size"


class ParallelSizes(NamedTuple):
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int

    @property
    def replica(self) -> int:
        """The ranks that work on one micro-batch together."""
        return self.tp * self.pp * self.cp


def parallel_sizes(flags: Mapping[str, Any]) -> ParallelSizes:
    return ParallelSizes(*(flags.get(name) or 1 for name in (TP, PP, CP, EP, ETP)))
