"""How often a job will read each of its data sets, and the refusal of far too many passes."""

import math
from typing import Any

from megatron_patches.errors import UserError
from megatron_patches.megatron_args import batches
from megatron_patches.train import splits

#: The limit of `plan`, unless `max_epochs` is set.
MAX_EPOCHS = 100


def check_epochs(args: Any, dataset: Any, start: int, limit: float) -> list[str]:
    """A line for each training set, for the steps after `start` up to the next change of the blend."""
    flags = vars(args)
    end = min((step for step in args.phase_transition_iterations or () if step > start), default=None)
    first, last = (
        batches.total_samples(flags if step is None else flags | {"train_iters": step, "train_samples": None})
        for step in (start, end)
    )
    tokens, sources = max(0, last - first) * args.seq_length, splits.training_sources(dataset)
    worst = max(sources, key=lambda source: source.share / source.tokens, default=None)
    if worst and (epochs := tokens * worst.share / worst.tokens) > limit:
        raise UserError(
            f"The run's {tokens:,} tokens would be {worst.describe(tokens * worst.share)}, and the limit is "
            f"{limit:g}. Prepare more data or shorten the run; if you mean it, set "
            f"max_epochs={math.ceil(epochs)}."
        )
    return [source.describe(tokens * source.share) for source in sources]
