"""When the Triton kernels run, and the arithmetic of their launches."""

import functools
from typing import Any

import torch
from torch import Tensor


def uses_triton(x: Tensor) -> bool:
    """Whether Triton runs: on a GPU in half precision. Everything else takes the torch reference."""
    return x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)


# Triton's `cdiv` and `next_power_of_2` take microseconds a call from Python.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def unit_stride(x: Tensor) -> Tensor:
    """`x` for a kernel that takes every stride but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def fitting_stages(x: Tensor, wanted: int, bytes_a_stage: int) -> int:
    """The pipeline depth that fits this card's shared memory, which may be less than the H100's."""
    return min(wanted, _shared_memory(x.device) // bytes_a_stage) if x.is_cuda else wanted


@functools.cache
def _shared_memory(device: torch.device) -> int:
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)
