"""Floats as int64, so that they can share the counts' all-reduce and add up alike in any order."""

from torch import Tensor

from megatron_patches.tallies import RESOLUTION


def to_integers(values: Tensor) -> Tensor:
    """Convert to fixed point. A value that is not finite, from a skipped step, becomes 0."""
    return (values.nan_to_num(0, 0, 0) / RESOLUTION).round().long()


def to_floats(values: Tensor) -> Tensor:
    return values.float() * RESOLUTION
