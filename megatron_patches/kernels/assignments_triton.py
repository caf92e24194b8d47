"""A stable sort of assignments by expert, with its counts, in one kernel. The reference is torch's sort.

A program owns four experts, and goes over all assignments twice: to count, and to place its own. It keeps the
four counters in the 16-bit fields of one integer, so that one prefix sum serves them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patches.kernels.backend import blocks, padded

#: The most assignments that a field can count. With many more, a radix sort also does less work.
MOST = 2**16 - 1
BLOCK = 2048


@triton.jit
def _one_in_field(field):
    is_own = (field >= 0) & (field < 4)
    return is_own.to(tl.int64) << (16 * (field & 3)).to(tl.int64)


@triton.jit
def _read_field(packed, field):
    return (packed >> (16 * (field & 3)).to(tl.int64)) & 0xFFFF


@triton.jit
def _sort(chosen, order, offsets, counts, places, count, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    first, lane = tl.program_id(0) * 4, tl.arange(0, BLOCK)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, count, BLOCK):
        field = tl.load(chosen + start + lane, start + lane < count, other=first + 4).to(tl.int32) - first
        earlier += (field < 0).to(tl.int32)
        own += _one_in_field(field)
    sizes, slot = tl.sum(own), tl.arange(0, 4)
    # Field 0 starts after the earlier experts' rows, and each further field after the one before.
    steps = tl.sum(earlier).to(tl.int64) + (sizes << 16)
    starts = steps + (steps << 16) + (steps << 32) + (steps << 48)
    tl.store(counts + first + slot, _read_field(sizes, slot), first + slot < EXPERTS)
    tl.store(offsets + first + slot, _read_field(starts, slot), first + slot < EXPERTS)
    tl.store(offsets + EXPERTS, count, first == 0)
    for start in range(0, count, BLOCK):
        field = tl.load(chosen + start + lane, start + lane < count, other=first + 4).to(tl.int32) - first
        ones = _one_in_field(field)
        row = _read_field(starts + tl.cumsum(ones, 0) - ones, field)
        tl.store(order + row, start + lane, ones != 0)
        tl.store(places + start + lane, row, ones != 0)
        starts += tl.sum(ones)


def sort(experts_TK: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Assignments`: order, offsets, the buffer of counts, and places."""
    count = experts_TK.numel()
    order_A, offsets, counts_2E, places_A = (
        experts_TK.new_empty(shape, dtype=torch.int64) for shape in (count, experts + 1, (2, experts), count)
    )
    _sort[(blocks(experts, 4),)](
        *(experts_TK.contiguous(), order_A, offsets, counts_2E, places_A),
        *(count, experts, min(BLOCK, max(256, padded(count)))),
        num_warps=8,
    )
    return order_A, offsets, counts_2E, places_A
