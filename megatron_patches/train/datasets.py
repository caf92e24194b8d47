"""Give Megatron its data sets: as long as the run, in an order that a resume keeps, cached by content."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.utils import normalize
from megatron.training import get_args, get_run_config, get_train_state, training
from megatron.training.callbacks import Callback, CallbackContext
from torch.utils.data import Subset

from megatron_patches.locks import lock
from megatron_patches.megatron_args import batches
from megatron_patches.train import sample_order, splits
from megatron_patches.train.data_position import phase_start, take_up_position
from megatron_patches.train.job import megatron_refusals
from megatron_patches.train.masked_dataset import build_gpt_datasets


class Datasets(Callback):
    """The data set provider for `pretrain`, and the callback that prepares it."""

    is_distributed = True

    def __init__(self, say: Callable[[str], None] | None) -> None:
        self.say = say
        #: By prefix. The last rank is told, and tells the others.
        self.fingerprints: dict[str, str] = {}

    @property
    def cache_key(self) -> str:
        return hashlib.sha256(" ".join(self.fingerprints.values()).encode()).hexdigest()[:16]

    def on_data_init_start(self, context: CallbackContext) -> None:
        """Choose the cache and the order, now that the checkpoint is loaded, and report the epochs."""
        args, data = get_args(), get_run_config().data
        told: list[Any] = [self.fingerprints, splits.training_sources(data.dataset) if self.say else None]
        dist.broadcast_object_list(told, src=args.world_size - 1)
        self.fingerprints, sources = told
        if not data.dataset.mock:
            cache = data.dataset.path_to_cache or f"{splits.prefixes(data.dataset)[0]}/cache"
            data.dataset.path_to_cache = str(Path(cache, self.cache_key))
        self.position = take_up_position([(self.fingerprints[s.prefix], s.share) for s in sources])
        if not any(self.position.shuffled_together):
            data.dataloader.dataloader_type = "single"  # the data sets cycle, and skip no sample as they do
        if self.say and not args.skip_train:
            samples = (
                _samples_needed(training.get_train_valid_test_num_samples())[0] - self._earlier_samples()
            )
            for source in sources:
                before = self.position.read.get(self.fingerprints[source.prefix], 0)
                self.say(f"Data: {source.describe((before + samples * source.share) * args.seq_length)}")

    def __call__(self, samples: list[Any], vp_stage: int | None = None) -> Any:
        data, needed = get_run_config().data, _samples_needed(samples)
        together = zip(self.position.shuffled_together, needed, strict=True)
        first = [None if size is None else before or 0 for before, size in together]
        # Megatron weighs a blend without weights by its whole samples, and fails on a part that has none.
        config = data.dataset if any(first) else _with_equal_weights(data.dataset, needed)
        with megatron_refusals(), _cache_to_ourselves(config.path_to_cache):
            built = build_gpt_datasets(first, vp_stage, data_config=replace(data, dataset=config))
            if data.dataloader.dataloader_type == "cyclic":
                return built
            # Rank 0 goes first, and fills the cache.
            return BlendedMegatronDatasetBuilder.build_generic_dataset(
                self._lengthen_all, lambda: True, True, built, needed
            )

    def _earlier_samples(self) -> int:
        """The samples of earlier blends, which Megatron's loader will pass over."""
        return self.position.origin - phase_start()

    def _lengthen_all(self, built: list[Any], needed: list[Any]) -> list[Any]:
        blends, earlier = splits.blends(get_run_config().data.dataset), self._earlier_samples()
        read = {prefix: self.position.read.get(name, 0) for prefix, name in self.fingerprints.items()}
        train = self._lengthen(built[0], blends[0], needed[0] - earlier, read)
        if train is not None and earlier:
            train = Subset(train, range(-earlier, len(train)))
        return [train, *(self._lengthen(built[i], blends[i], needed[i], {}) for i in (1, 2))]

    def _lengthen(self, dataset: Any, blend: Any, samples: int | None, read: dict[str, int]) -> Any:
        if dataset is None or not samples:
            return dataset
        if not isinstance(dataset, BlendedDataset):
            sample_order.lengthen(dataset, samples, read.get(dataset.dataset_path, 0))
            return dataset
        size = len if any(self.position.shuffled_together) else sample_order.tokens_an_epoch
        weights: list[float] = normalize(blend[1]) if blend[1] else list(map(size, dataset.datasets))
        return sample_order.lengthen_blend(dataset, weights, samples, read)


def _with_equal_weights(config: Any, samples: list[Any]) -> Any:
    """Stand-ins for missing weights. A part that is read once, whatever its size, must have none."""

    def weighted(blend: splits.Blend | None, *sizes: int | None) -> splits.Blend | None:
        if blend is None or blend[1] or len(blend[0]) == 1 or None in sizes:
            return blend
        return blend[0], [1.0] * len(blend[0])

    parts = config.blend_per_split and list(map(weighted, config.blend_per_split, samples))
    return replace(config, blend=weighted(config.blend, *samples), blend_per_split=parts)


def _samples_needed(asked: Any) -> list[Any]:
    """The samples that each part must have. Megatron assumes that batch sizes never change."""
    args, state, (train, valid, test) = get_args(), get_train_state(), asked
    if not args.phase_transition_iterations:
        train = batches.total_samples(vars(args), state.iteration, state.consumed_train_samples)
        train = max(train, state.consumed_train_samples + 1)  # its loader refuses to start at the end
    if valid is not None and state.iteration:
        last, interval = get_run_config().train.train_iters, args.eval_interval
        validations = 1 + (last // interval - state.iteration // interval if interval else 0)
        left = validations * args.eval_iters * args.eval_global_batch_size
        valid = max(valid, state.consumed_valid_samples + left + 1)
    return [train, valid, test]


@contextlib.contextmanager
def _cache_to_ourselves(cache: str | None) -> Iterator[None]:
    """Lock the cache against other jobs, and remove what a killed one half wrote: Megatron would trust it."""
    is_anothers = cache and Path(cache, "lock").exists() and not os.access(Path(cache, "lock"), os.W_OK)
    if cache is None or is_anothers or dist.get_rank() != 0:
        yield
        return
    with lock(Path(cache)):
        for file in Path(cache).glob("*.npy"):
            try:
                np.load(file, mmap_mode="r")
            except (ValueError, EOFError):
                file.unlink()
        yield
