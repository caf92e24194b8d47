"""A config's whole model in this one process, whatever layout it trains with. Nothing is written."""

import contextlib
import io
import logging
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_patches.config import Config
from megatron_patches.config.schema import WandbSettings
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args import table


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence Megatron, which prints all of its arguments and warns of each missing library."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.showwarning = lambda *args, **kwargs: None  # some imports put their own filters first
            yield
    finally:
        logging.disable(logging.NOTSET)


def without_layout(config: Config, vocabulary: int, roles: Collection[str]) -> Config:
    """The same model, with an embedding of `vocabulary` rows, for one rank and with no data.

    It keeps the flags that have one of `roles` in the table.
    """
    from megatron_patches.megatron_args.flags import read_flags

    flags = read_flags(config.megatron)
    flags = {name: value for name, value in flags.items() if table.entry(name).role in roles}
    flags |= {"micro_batch_size": 1, "train_iters": 1, "lr": 0, "vocab_size": None}
    flags["padded_vocab_size"] = vocabulary
    return replace(config, megatron=flags, data=[], wandb=WandbSettings(), kernels="auto")


def build_model(config: Config, hardware: Hardware, ranks: int = 1, head: bool = True) -> Any:
    """Rank 0's model, not initialised. Other ranks are only pretended. A process calls this once."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import global_vars
    from megatron.training.initialize import initialize_megatron
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from megatron_patches.train.job import build_job, megatron_refusals

    backend, store = ("fake", FakeStore()) if ranks > 1 else ("gloo", dist.HashStore())
    dist.init_process_group(backend, store=store, rank=0, world_size=ranks)
    job = build_job(config, hardware, lambda line: None, pretended_ranks=ranks)
    model = job.run_config.model
    model.transformer.perform_initialization = False
    job.run_config.dist.use_gloo_process_groups = False
    job.run_config.train.exit_signal_handler = False
    global_vars.set_run_config(job.run_config)
    with megatron_refusals():
        initialize_megatron(
            allow_no_cuda=True,
            skip_dependency_compilation=True,
            build_tokenizer=False,
            training=True,
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        built = model.get_builder_cls()(model).build_model(groups, pre_process=True, post_process=head)
    return built.cuda()  # Megatron makes routers on the CPU


def load_model(config: Config, hardware: Hardware, run: Path) -> tuple[Any, int, list[str]]:
    """The backbone in the run's last whole checkpoint, its step, and why that is not the last, if so."""
    from megatron_patches.checkpoint import find
    from megatron_patches.checkpoint.contents import saved_entries
    from megatron_patches.megatron_args.identity import ignored_flags

    config = replace(config, megatron=config.megatron | dict.fromkeys(ignored_flags(RUN.read(run))))
    model = None

    def load(checkpoint: Path, passed_over: dict[Path, str]) -> tuple[Any, int, list[str]]:
        nonlocal model
        if model is None:
            model = _build_backbone(config, hardware, saved_entries(checkpoint))
        _load_weights(model, checkpoint)
        return model.eval(), find.step_of(checkpoint), find.why_earlier(checkpoint, passed_over)

    return find.read_last_whole(run, load)


def _build_backbone(config: Config, hardware: Hardware, saved: dict[str, Any]) -> Any:
    from megatron_patches.megatron_args.param_memory import GIB, device_memory, element_bytes

    whole = without_layout(config, saved["embedding.word_embeddings.weight"].size[0], ["model"])
    flags = whole.megatron
    if not hardware.gpu:  # most CPUs only emulate half precision
        flags |= {"bf16": False, "fp16": False, "fp32_residual_connection": False}
    sizes = (
        getattr(entry, "size", None)
        for key, entry in saved.items()
        if key.startswith(("embedding.", "decoder."))
    )
    needed = sum(size.numel() for size in sizes if size) * element_bytes(hardware.defaults() | flags)
    # What is free: the GPU may be the one that the run is training on.
    available = torch.cuda.mem_get_info()[0] if hardware.gpu else device_memory(hardware)
    if needed > available:
        hint = " free. Choose another with CUDA_VISIBLE_DEVICES, or none for the CPU" if hardware.gpu else ""
        raise UserError(
            f"The model's weights need {needed / GIB:,.0f} GiB, and {hardware.gpu or 'this machine'} has "
            f"{available / GIB:,.0f} GiB{hint}."
        )
    return build_model(replace(whole, megatron=flags), hardware, head=False)


def sharded_weights(model: Any) -> dict[str, Any]:
    """What to ask a checkpoint for. Transformer Engine's extra state is FP8's, and only TE writes it."""
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    request = model.sharded_state_dict(metadata={"singleton_local_shards": False, "dp_cp_group": group})
    return {name: entry for name, entry in request.items() if not name.endswith("_extra_state")}


def _load_weights(model: Any, checkpoint: Path) -> None:
    from megatron.core import dist_checkpointing

    request = sharded_weights(model)
    loaded = dist_checkpointing.load(request, str(checkpoint))
    model.load_state_dict({name: loaded[name] for name in request}, strict=False)
