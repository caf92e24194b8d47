"""Places in Megatron's saving that have no extension point."""

import functools

from megatron_patches.compat.patch import around


@functools.cache
def keep_previous_checkpoint() -> None:
    """Stop Megatron from deleting a checkpoint once the next is saved. We delete it one save later."""
    from megatron.training import checkpointing

    around(checkpointing, "_should_delete_previous_checkpoint", "prev_iteration")(lambda *args: False)
