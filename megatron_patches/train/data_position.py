"""Where a run is in each of its data sets. This is saved among a checkpoint's arguments."""

import math
from argparse import Namespace
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from megatron.core import dist_checkpointing
from megatron.training import checkpointing, get_args, get_run_config, get_train_state, training

from megatron_patches.megatron_args import batches

#: The argument that holds a `DataPosition`. Stock Megatron ignores it.
_ARGUMENT = "_id_balancing_data_position_v1"


@dataclass(frozen=True)
class DataPosition:
    """Data sets are known by their fingerprints."""

    #: Each data set of the training blend, with its share of the samples.
    shares: list[tuple[str, float]]
    #: The samples that the run had consumed when this blend began.
    origin: int = 0
    #: The samples that it had read of each data set by then.
    read: dict[str, int] = field(default_factory=dict)
    #: For training, validation and test, the number of samples whose epochs Megatron shuffled together.
    #: With zeros it shuffles one epoch, which is how a run starts.
    shuffled_together: tuple[Any, ...] = (0, 0, 0)

    def followed_by(self, shares: list[tuple[str, float]], consumed: int) -> "DataPosition":
        """Another blend from here on. A data set goes on where it was, and a new one from its start."""
        read = dict(self.read)
        for name, share in self.shares:
            read[name] = read.get(name, 0) + math.ceil(share * (consumed - self.origin))
        return replace(self, shares=shares, origin=consumed, read=read)


def phase_start() -> int:
    """The samples before this phase. Megatron's loader counts from there."""
    args, step = get_args(), get_train_state().iteration
    began = max(start for start in (0, *(args.phase_transition_iterations or ())) if start <= step)
    return int(began * args.global_batch_size)


def take_up_position(shares: list[tuple[str, float]]) -> DataPosition:
    """This job's position on the blend `shares`, after the loaded checkpoint's. Later checkpoints keep it."""
    position, state = DataPosition(shares), get_train_state()
    if state.iteration:
        position = _loaded_position(shares)
        if position.shares != shares or position.origin < phase_start():
            position = position.followed_by(shares, state.consumed_train_samples)
    setattr(get_args(), _ARGUMENT, asdict(position))
    return position


def _loaded_position(shares: list[tuple[str, float]]) -> DataPosition:
    """A checkpoint of stock Megatron or of release 0.2.0 goes on in the order of the job that saved it."""
    args, policy = get_args(), get_run_config().checkpoint
    checkpoint = checkpointing.get_load_checkpoint_path(policy.load, policy)
    saved = vars(dist_checkpointing.load_common_state_dict(checkpoint).get("args", args))
    if _ARGUMENT in saved:
        return DataPosition(**saved[_ARGUMENT])
    job = Namespace(**vars(args) | saved)
    job.train_iters = job.train_iters or batches.total_steps(vars(job))
    sizes = training.calculate_train_valid_test_num_samples(
        job,
        job,
        phase_transition_iterations=args.phase_transition_iterations,
        iteration=get_train_state().iteration,
    )
    return DataPosition(shares, phase_start(), {}, tuple(sizes))
