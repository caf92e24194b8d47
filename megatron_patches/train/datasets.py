"""Give Megatron its data sets: as long as the run, in an order that a resume keeps, cached by content."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.utils import normalize
from megatron.training import checkpointing, get_args, get_run_config, get_train_state, training
from megatron.training.callbacks import Callback, CallbackContext

from megatron_patches.locks import lock
from megatron_patches.megatron_args import batches
from megatron_patches.train import sample_order, splits
from megatron_patches.train.job import megatron_refusals
from megatron_patches.train.masked_dataset import build_gpt_datasets

#: Saved among a checkpoint's arguments: for training, validation and test, the number of samples whose
#: epochs Megatron shuffled together. With zeros it shuffles one epoch, which is how a run starts.
SHUFFLED_TOGETHER = "_id_balancing_shuffled_together"


class Datasets(Callback):
    """The data set provider for `pretrain`, and the callback that prepares it."""

    is_distributed = True

    def __init__(self, say: Callable[[str], None] | None) -> None:
        self.say = say
        #: Names the content of all data sets. The last rank is told, and tells the others.
        self.cache_key = ""

    def on_data_init_start(self, context: CallbackContext) -> None:
        """Choose the cache and the order, now that the checkpoint is loaded, and report the epochs."""
        args, data = get_args(), get_run_config().data
        key = [self.cache_key]
        dist.broadcast_object_list(key, src=args.world_size - 1)
        if not data.dataset.mock:
            cache = data.dataset.path_to_cache or f"{splits.prefixes(data.dataset)[0]}/cache"
            data.dataset.path_to_cache = str(Path(cache, key[0]))
        setattr(args, SHUFFLED_TOGETHER, _shuffled_together())
        if not any(getattr(args, SHUFFLED_TOGETHER)):
            data.dataloader.dataloader_type = "single"  # the data sets cycle, and skip no sample as they do
        if self.say and not args.skip_train:
            tokens = _samples_needed(training.get_train_valid_test_num_samples())[0] * args.seq_length
            for line in splits.describe_epochs(data.dataset, tokens):
                self.say(f"Data: {line}")

    def __call__(self, samples: list[Any], vp_stage: int | None = None) -> Any:
        data, first = get_run_config().data, getattr(get_args(), SHUFFLED_TOGETHER)
        needed = _samples_needed(samples)
        first = [None if size is None else before or 0 for before, size in zip(first, needed, strict=True)]
        # Megatron weighs a blend without weights by its whole samples, and fails on a part that has none.
        by_tokens = not any(first)
        config = _with_equal_weights(data.dataset, needed) if by_tokens else data.dataset
        with megatron_refusals(), _cache_to_ourselves(config.path_to_cache):
            built = build_gpt_datasets(first, vp_stage, data_config=replace(data, dataset=config))
            if data.dataloader.dataloader_type == "cyclic":
                return built
            return BlendedMegatronDatasetBuilder.build_generic_dataset(
                lambda: [
                    _lengthened(*part, by_tokens)
                    for part in zip(built, splits.blends(data.dataset), needed, strict=True)
                ],
                lambda: True,
                True,  # rank 0 goes first, and fills the cache
            )


def _lengthened(dataset: Any, blend: splits.Blend | None, samples: int | None, by_tokens: bool) -> Any:
    if dataset is None or not samples:
        return dataset
    if not isinstance(dataset, BlendedDataset):
        sample_order.lengthen(dataset, samples)
        return dataset
    assert blend is not None
    sizes: list[float] = list(map(sample_order.tokens_an_epoch if by_tokens else len, dataset.datasets))
    return sample_order.lengthen_blend(dataset, normalize(blend[1]) if blend[1] else sizes, samples)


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


def _shuffled_together() -> list[Any]:
    """The loaded checkpoint's `SHUFFLED_TOGETHER`. For stock Megatron's or 0.2.0's, its job's length."""
    args, step, policy = get_args(), get_train_state().iteration, get_run_config().checkpoint
    if not step or step in (args.phase_transition_iterations or ()):
        return [0, 0, 0]
    checkpoint = checkpointing.get_load_checkpoint_path(policy.load, policy)
    saved = vars(dist_checkpointing.load_common_state_dict(checkpoint).get("args", args))
    if SHUFFLED_TOGETHER in saved:
        return list(saved[SHUFFLED_TOGETHER])
    job = Namespace(**vars(args) | saved)
    job.train_iters = job.train_iters or batches.total_steps(vars(job))
    phases = args.phase_transition_iterations
    return list(
        training.calculate_train_valid_test_num_samples(
            job, job, phase_transition_iterations=phases, iteration=step
        )
    )


@contextlib.contextmanager
def _cache_to_ourselves(cache: str | None) -> Iterator[None]:
    """Lock the cache against other jobs, and remove what a killed one half wrote: Megatron would trust it."""
    if cache is None or dist.get_rank() != 0:
        yield
        return
    with lock(Path(cache)):
        for file in Path(cache).glob("*.npy"):
            try:
                np.load(file, mmap_mode="r")
            except (ValueError, EOFError):
                file.unlink()
        yield
