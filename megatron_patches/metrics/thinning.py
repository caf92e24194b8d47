"""Shorten curves without losing a peak."""

import numpy as np

from megatron_patches.metrics.signals import Array


def bucket_starts(length: int, buckets: int) -> Array:
    """Where each of at most `buckets` stretches of equal length begins. The last may be shorter."""
    return np.arange(0, length, -(-length // buckets) or 1)


def peak_indices(values: Array, buckets: int) -> Array:
    """The index of the highest value in each bucket."""
    starts = bucket_starts(len(values), buckets)
    width = starts[1] if len(starts) > 1 else len(values)
    padded = np.pad(values, (0, len(starts) * width - len(values)), constant_values=-np.inf)
    return starts + padded.reshape(len(starts), width).argmax(1)


def kept_indices(middle: Array, low: Array, high: Array, buckets: int) -> Array:
    """Both ends, and in each bucket the extremes of a curve and of the band around it."""
    if len(middle) <= 2 * buckets:
        return np.arange(len(middle))
    extremes = [peak_indices(values, buckets) for values in (middle, -middle, high, -low)]
    return np.unique(np.concatenate([*extremes, [0, len(middle) - 1]]))


def bucket_means(values: Array, buckets: int) -> Array:
    starts = bucket_starts(len(values), buckets)
    return np.add.reduceat(values, starts, dtype=np.float64) / np.diff(starts, append=len(values))
