"""Find out before the first step whether this job can save."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import dict_utils, validation
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from megatron.core.utils import unwrap_model
from megatron.training import async_utils, checkpointing, global_vars
from megatron.training.callbacks import CallbackContext

from megatron_patches.checkpoint import checksums, collective, contents, find, storage, verify
from megatron_patches.errors import UserError
from megatron_patches.megatron_args.param_memory import checkpoint_bytes, element_bytes

#: A real save that comes within this many steps stands in for the trial.
_SOON = 10


def require_can_save(context: CallbackContext, say: Callable[[str], None]) -> None:
    """Check the disk's room, and make a trial save. All ranks call this together."""
    config = global_vars.get_run_config()
    policy, root = config.checkpoint, Path(config.checkpoint.save)
    if config.validation.skip_train or config.train.freeze_all_layers or not parallel_state.is_initialized():
        return  # it saves no weights, or a script has process groups of its own
    start = context.train_state.iteration
    last = min(config.train.train_iters, _next_multiple(start, config.train.exit_interval))
    if last <= start:
        return
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"singleton_local_shards": False, "dp_cp_group": group}
    weights = [chunk.sharded_state_dict(metadata=metadata) for chunk in unwrap_model(context.model)]
    size, intervals = (
        sum(collective.gather(_least_bytes(weights))),
        (policy.save_interval, policy.save_retain_interval),
    )
    storage.require_file_size(
        size // (collective.place()[1] * (policy.dist_ckpt_workers if policy.async_save else 1))
    )
    collective.on_last_rank(lambda: storage.require_room(root, size, range(start, last), *intervals, say))
    if min(last, _next_multiple(start, policy.save_interval)) - start > _SOON:
        if policy.ckpt_load_validate_sharding_integrity:
            tensors = dict(enumerate(contents.tensors_in(weights)))
            validation.validate_sharding_integrity(validation.determine_global_metadata(tensors)[1])
        if global_vars.get_one_logger() is None:  # it cannot record a save before training has begun
            _trial_save(root)


def _next_multiple(step: int, interval: int | None) -> int:
    return step + interval - step % interval if interval else 2**62


def _least_bytes(weights: list[Any]) -> int:
    """A lower bound on this rank's share of a checkpoint."""
    args = vars(global_vars.get_args())
    is_plain = args["optimizer"] == "adam" and not (
        args["use_precision_aware_optimizer"] or args["fp8"] or args["fp4"]
    )
    trained = checkpoint_bytes(args) - element_bytes(args) if is_plain else 0
    return sum(
        item.data.numel() * (item.data.element_size() + trained * item.data.requires_grad)
        for item in dict_utils.nested_values(weights)
        if isinstance(item, ShardedTensor | ShardedTensorFactory) and is_main_replica(item.replica_id)
    )


class _SmallModel(torch.nn.Module):
    """One row of a tensor on each rank, in place of the model."""

    def sharded_state_dict(self, **_: Any) -> dict[str, ShardedTensor]:
        rank, ranks = collective.place()
        row = torch.full((1, 8), float(rank), device=torch.cuda.current_device())
        return {"trial": ShardedTensor.from_rank_offsets("trial", row, (0, rank, ranks))}


def _trial_save(root: Path) -> None:
    """Save a small model as Megatron will save the real one, and read it back as a resume will."""
    policy, logger = global_vars.get_run_config().checkpoint, global_vars.get_run_config().logger
    # These would keep the small model's plan for the real saves, or list the trial among them.
    suspended = [
        (policy, "ckpt_pg_tensors_cache_path"),
        (policy, "ckpt_pg_tensors_cache_create"),
        (logger, "log_progress"),
    ]
    before = [getattr(owner, name) for owner, name in suspended]
    for owner, name in suspended:
        setattr(owner, name, None)
    with storage.scratch_folder(root) as folder:
        checkpointing.save_checkpoint(0, [_SmallModel()], None, None, 0, save=str(folder))
        async_utils.maybe_finalize_async_save(blocking=True)
        checksums.write(saved := find.at_step(folder, 0))
        if (reason := verify.damage(saved)) is None:
            dist_checkpointing.load(_SmallModel().sharded_state_dict(), str(saved))
    for (owner, name), value in zip(suspended, before, strict=True):
        setattr(owner, name, value)
    if reason:
        raise UserError(f"A trial checkpoint in {root} does not read back as it was written: {reason}.")
