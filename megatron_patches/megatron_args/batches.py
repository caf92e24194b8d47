"""A run's global batch sizes, and how many steps and samples they add up to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

from megatron_patches.errors import UserError

SCHEDULE = "step_batch_size_schedule"


class Stage(NamedTuple):
    """Steps in a row that have the same global batch size."""

    steps: int
    batch_size: int


def schedule(flags: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Each global batch size, after the number of samples from which it holds."""
    if not flags.get(SCHEDULE):
        return [(0, flags["global_batch_size"])]
    try:
        parsed = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, -1, flags[SCHEDULE], flags["seq_length"])
    except (AssertionError, ValueError, OverflowError) as error:
        raise UserError(
            f'megatron.{SCHEDULE} takes tokens and batch sizes, as in "0:256 10B:512": {error}'
        ) from None
    return list(parsed.schedule)


def stages(flags: Mapping[str, Any], step: int = 0, samples: int = 0) -> list[Stage]:
    """What is left of a run that has made `step` steps on `samples` samples.

    Megatron ends `train_samples` with the last batch that fits, and under a schedule with the first
    that reaches it.
    """
    entries, found = schedule(flags), []
    last_step, last_sample = flags.get("train_iters"), flags.get("train_samples")
    if last_sample and not flags.get(SCHEDULE):
        last_step = last_sample // flags["global_batch_size"]
    for (_, size), end in zip(entries, [*(start for start, _ in entries[1:]), None], strict=True):
        limits = [-((samples - bound) // size) for bound in (end, last_sample) if bound is not None]
        steps = min(limits if last_step is None else [*limits, last_step - step])
        if steps > 0:
            found.append(Stage(steps, size))
            step, samples = step + steps, samples + steps * size
    return found


def total_steps(flags: Mapping[str, Any]) -> int:
    """Until Megatron has derived a missing `global_batch_size`, this is a bound for `train_samples`."""
    size = flags.get("global_batch_size") or flags.get("micro_batch_size")
    return sum(stage.steps for stage in stages({**flags, "global_batch_size": size}))


def total_samples(flags: Mapping[str, Any], step: int = 0, samples: int = 0) -> int:
    """How many samples the run has read at its end, given those that it had read after `step`."""
    return samples + sum(stage.steps * stage.batch_size for stage in stages(flags, step, samples))
