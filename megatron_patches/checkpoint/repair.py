"""Repair what a killed job left behind among its checkpoints."""

import shutil
from collections.abc import Callable
from pathlib import Path

from megatron_patches.checkpoint.find import (
    LATEST_STATE,
    STATE,
    TRACKER,
    announced,
    damage,
    newest_first,
    step_of,
)
from megatron_patches.errors import UserError
from megatron_patches.formats import write_atomically


def resume_from(root: Path, checkpoint: Path | None, say: Callable[[str], None]) -> None:
    """Point Megatron at `checkpoint`, and move the broken ones after it out of the way."""
    saved = announced(root)
    if checkpoint is None and saved is not None:
        raise UserError(
            f"The run has no whole checkpoint left; in {saved}, {damage(saved)}. "
            f"Restore one, or remove {root} to train from the first step again."
        )
    for broken in newest_first(root):
        if broken == checkpoint:
            break
        if (saved is None or broken > saved) and not (broken / STATE).exists():
            say(f"Removing {broken}: its save was cut off.")
            shutil.rmtree(broken)
        else:
            say(f"Setting aside {broken}: {damage(broken)}.")
            aside = broken.with_name(f"broken_{broken.name}")
            shutil.rmtree(aside, ignore_errors=True)
            broken.rename(aside)
    if checkpoint is None:
        for pointer in (TRACKER, LATEST_STATE):
            (root / pointer).unlink(missing_ok=True)
    else:
        write_atomically(root / TRACKER, str(step_of(checkpoint)).encode())
        write_atomically(root / LATEST_STATE, (checkpoint / STATE).read_bytes())


def finish_deleting(root: Path, retain_interval: int) -> None:
    """Remove the rest of a checkpoint that Megatron was deleting for `save_retain_interval`."""
    for old in newest_first(root)[1:]:
        if step_of(old) % retain_interval and not old.is_symlink() and damage(old):
            shutil.rmtree(old)
