"""Faults of megatron-core 0.21.0, and places where it has no extension point."""

import contextlib
import functools
import inspect
import io
import pickle
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from megatron_patches.compat.patch import around, replace


@functools.cache
def skip_compiling_prebuilt_helpers() -> None:
    """Skip Megatron's `make` for its data set helpers: the wheel has them built, and no Makefile."""
    from megatron.core.datasets import utils

    @around(utils, "compile_helpers")
    def compile_if_missing(original: Callable[[], None]) -> None:
        if find_spec("megatron.core.datasets.helpers_cpp") is None:
            original()


@functools.cache
def pickle_tensors_as_zip_files() -> None:
    """Let ranks send each other pickled tensors, as every save and load does, on torch 2.16.

    Megatron unpickles a tensor with `weights_only`, so that a checkpoint cannot run code. torch pickles
    one in its old format, which 2.16 refuses to read that way. Writing the new format keeps the protection.
    """
    from megatron.core.safe_globals import safe_load_from_bytes

    with contextlib.suppress(pickle.UnpicklingError):
        pickle.loads(pickle.dumps(torch.zeros(1, device="cpu")))
        return

    def as_zip_file(storage: Any) -> Any:
        file = io.BytesIO()
        torch.save(storage, file)
        return safe_load_from_bytes, (file.getvalue(),)

    for storage_class in (torch.TypedStorage, torch.UntypedStorage):
        replace(storage_class, "__reduce__", as_zip_file)


@functools.cache
def read_indices_of_newer_versions() -> None:
    """Read the index of a checkpoint that a newer Python or torch has written, as a job's image may have.

    Python 3.13 names a path's class by another module. A newer torch appends each tensor's strides to its
    properties; loading does not need them.
    """
    from megatron.core.safe_globals import SafeDCPUnpickler
    from torch.distributed.checkpoint.metadata import TensorProperties

    known = len(TensorProperties().__getstate__())

    @around(TensorProperties, "__setstate__", "self", "state")
    def known_fields(original: Callable[..., Any], properties: Any, state: tuple[Any, ...]) -> None:
        original(properties, state[:known])

    @around(SafeDCPUnpickler, "find_class", "self", "module", "name")
    def public_module(original: Callable[..., Any], unpickler: Any, module: str, name: str) -> Any:
        return original(unpickler, "pathlib" if module == "pathlib._local" else module, name)


@functools.cache
def send_all_streams_between_stages(streams: int) -> None:
    """Widen what pipeline stages exchange, from the hidden size to all residual streams."""
    from megatron.core.pipeline_parallel import schedules

    @around(schedules, "_get_pipeline_hidden_size", "config")
    def widened(original: Callable[[Any], int], config: Any) -> int:
        return streams * original(config)


def set_steps_of_sample_schedule(steps: int) -> None:
    """Tell Megatron how many steps the run has.

    For `train_samples` under a batch-size schedule, Megatron asks a calculator that it has yet to make.
    """
    from megatron.training.config import container

    @around(container, "update_train_iters", "train")
    def known(original: Callable[[Any], None], train: Any) -> None:
        train.train_iters = steps


def review_checkpoint_requests(review: Callable[[dict[str, Any], str], None]) -> Callable[[], None]:
    """Let `review(request, directory)` edit or refuse what Megatron is about to read from a checkpoint.

    Megatron either fails on any entry that a checkpoint lacks or skips them all, weights and
    optimizer state included, and no callback runs between building a model and loading it.
    Returns the function that takes the patch off again.
    """
    from megatron.core import dist_checkpointing

    undo = functools.partial(replace, dist_checkpointing, "load", dist_checkpointing.load)

    @around(dist_checkpointing, "load", "sharded_state_dict", "checkpoint_dir")
    def reviewed(
        original: Callable[..., Any], sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any
    ) -> Any:
        review(sharded_state_dict, checkpoint_dir)
        return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)

    return undo


def note_training_inputs(loaders: Callable[..., None], arguments: Callable[..., None]) -> Callable[[], None]:
    """Report the data loaders and the forward step, which calibration needs and no callback is given.

    `loaders` gets each model chunk's three data loaders, and `arguments` those of Megatron's `train`
    by name. Returns the function that takes the patches off again.
    """
    from megatron.training import training

    originals = {name: getattr(training, name) for name in ("build_train_valid_test_data_loaders", "train")}

    @around(training, "build_train_valid_test_data_loaders")
    def noting_loaders(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        built = original(*args, **kwargs)
        loaders(*built)
        return built

    @around(training, "train", "forward_step_func", "model")
    def noting_arguments(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments(inspect.signature(original).bind(*args, **kwargs).arguments)
        return original(*args, **kwargs)

    return functools.partial(vars(training).update, originals)


def replace_wandb_writer(writer: Any) -> None:
    """Make Megatron log to `writer`. With its own, a failure of wandb's service would end training."""
    from megatron.training import global_vars

    replace(global_vars, "_GLOBAL_WANDB_WRITER", writer)


def add_callback_to_pretrain(callback: Any) -> None:
    """Add `callback` to every call of `pretrain`, for a script that `idbal wrap` may not edit."""
    import megatron.training
    from megatron.training import training
    from megatron.training.callbacks import normalize_callbacks

    @around(training, "pretrain", "cfg_container")
    def with_callback(original: Callable[..., Any], *args: Any, callbacks: Any = None, **kwargs: Any) -> Any:
        manager = normalize_callbacks(callbacks)
        manager.add(callback)
        return original(*args, callbacks=manager, **kwargs)

    megatron.training.pretrain = training.pretrain
