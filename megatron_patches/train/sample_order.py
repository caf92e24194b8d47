"""Lengthen Megatron's data sets by whole epochs, each shuffled on its own.

Megatron shuffles all of a run's epochs together. A document can then come twice before another has come
once, and a run of another length gets another order. Here an epoch's order depends only on the seed and
on its number, so a longer run reads what the shorter one read, and then goes on.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.utils import normalize
from numpy.typing import NDArray

_INDICES = ("document_index", "sample_index", "shuffle_index")
#: Megatron's blend can take a sample more from a data set than its weight gives it.
_BLEND_MARGIN = 2


def lengthen_blend(blend: Any, weights: list[float], samples: int, read: dict[str, int]) -> BlendedDataset:
    """A blend of at least `samples` samples, after those of each prefix that are `read` already.

    Megatron's choice of data sets does not depend on a blend's length.
    """
    shares = [math.ceil(samples * share) for share in normalize(weights)]
    for dataset, share in zip(blend.datasets, normalize(weights), strict=True):
        lengthen(dataset, math.ceil(sum(shares) * share) + _BLEND_MARGIN, read.get(dataset.dataset_path, 0))
    return BlendedDataset(blend.datasets, weights, sum(shares), blend.config)


def lengthen(dataset: Any, samples: int, read: int = 0) -> None:
    """Make a `GPTDataset` give at least `samples` samples, starting after the first `read` of its order."""
    if len(dataset) < read + samples:
        _append_epochs(dataset, read + samples)
    dataset.shuffle_index = dataset.shuffle_index[read:]


def _append_epochs(dataset: Any, samples: int) -> None:
    config = dataset.config
    tokens = samples * config.sequence_length + config.add_extra_token_to_sequence
    epochs = -(-tokens // tokens_an_epoch(dataset))
    stem = f"{dataset.unique_description_hash}-{epochs}-epochs"
    files = [Path(config.path_to_cache, f"{stem}-{name}.npy") for name in _INDICES]
    if not all(file.exists() for file in files):
        for file, index in zip(files, _indices(dataset, epochs), strict=True):
            np.save(file, index)
    for name, file in zip(_INDICES, files, strict=True):
        setattr(dataset, name, np.load(file, mmap_mode="r"))


def tokens_an_epoch(dataset: Any) -> int:
    return int(dataset.dataset.sequence_lengths[dataset.indices].sum(dtype=np.int64))


def _indices(dataset: Any, epochs: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Megatron's three indices. Samples are cut from all epochs in a row, so no token is lost."""
    from megatron.core.datasets.helpers import build_sample_idx  # Megatron may first have to compile it

    length, extra = dataset.config.sequence_length, dataset.config.add_extra_token_to_sequence
    tokens = tokens_an_epoch(dataset)
    documents, order, start = [dataset.document_index], [dataset.shuffle_index], len(dataset)
    for epoch in range(len(dataset.document_index) // len(dataset.indices), epochs):
        chance = np.random.RandomState([dataset.config.random_seed, epoch])  # the same in every NumPy
        end = ((epoch + 1) * tokens - extra) // length
        samples = np.arange(start, end)
        chance.shuffle(samples[1:])  # the first holds the last tokens of the epoch before
        documents.append(chance.permutation(dataset.indices))
        order.append(samples)
        start = end
    document_index = np.concatenate(documents)
    lengths = dataset.dataset.sequence_lengths
    sample_index = build_sample_idx(lengths, document_index, length, epochs, tokens, True, extra)
    return document_index, sample_index, np.concatenate(order)
