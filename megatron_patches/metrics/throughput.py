"""Tokens/s, TFLOP/s and model FLOP/s utilisation (MFU), from Megatron's count of a step's operations."""

import re
from typing import NamedTuple

#: Peak TFLOP/s of dense 16-bit matrix products, by the words in a GPU's name. The first match holds.
PEAK_TFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H800 PCIE": 756,
    "H800": 989,
    "H20": 148,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A40": 150,
    "A10": 125,
}


class Throughput(NamedTuple):
    #: Of the whole job.
    tokens_per_second: float
    #: Of one rank.
    tflops: float
    #: A share of 1; None where the device's peak is not known.
    mfu: float | None


def peak_tflops(gpu: str | None) -> float | None:
    """The peak of the GPU that torch calls `gpu`. None for a CPU, an unknown GPU or a MIG slice of one."""
    words = set(re.findall(r"[A-Z0-9]+", (gpu or "").upper()))
    known = (peak for name, peak in PEAK_TFLOPS.items() if words >= set(name.split()))
    return None if "MIG" in words else next(known, None)


def throughput(tokens: float, operations: float, seconds: float, ranks: int, gpu: str | None) -> Throughput:
    """`operations` is what Megatron adds to `train_state.num_floating_point_operations_so_far` meanwhile.

    That count leaves out recomputation. As is usual, MFU is against the 16-bit peak in every precision.
    """
    tflops, peak = operations / seconds / ranks / 1e12, peak_tflops(gpu)
    return Throughput(tokens / seconds, tflops, tflops / peak if peak else None)
