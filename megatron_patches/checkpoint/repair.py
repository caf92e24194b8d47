"""Choose the checkpoint to resume from, and clear away what a fault has left after it."""

import itertools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron_patches.checkpoint import checksums, find, verify
from megatron_patches.checkpoint.find import LATEST_STATE, TRACKER
from megatron_patches.errors import UserError
from megatron_patches.formats import write_atomically


@dataclass(frozen=True)
class Choice:
    checkpoint: Path | None
    #: The later checkpoints, each with what is wrong with it.
    broken: dict[Path, str]


def choose(candidates: list[Path], damage: Callable[[Path], str | None]) -> Choice:
    """The first of `candidates` in which `damage` finds nothing. This changes no file."""
    broken: dict[Path, str] = {}
    for checkpoint in candidates:
        if (reason := damage(checkpoint)) is None:
            return Choice(checkpoint, broken)
        broken[checkpoint] = reason
    return Choice(None, broken)


def refuse_if_all_are_lost(root: Path, choice: Choice) -> None:
    """A run that once saved never starts again unasked."""
    if choice.checkpoint is not None:
        return
    lost = [f"in {path}, {reason}" for path, reason in choice.broken.items() if find.was_finished(path)]
    if (last := find.announced(root)) and last not in choice.broken:
        lost.append(f"{last} is missing")
    if last or any((path / checksums.FILE).exists() for path in choice.broken):
        raise UserError(
            f"The run has no whole checkpoint left; {'; '.join(lost)}. "
            f"Restore one, or remove {root} to train from the first step again."
        )


def resume_from(root: Path, choice: Choice, say: Callable[[str], None]) -> None:
    """Point Megatron at the chosen checkpoint. Of the broken ones, only unfinished saves are deleted."""
    refuse_if_all_are_lost(root, choice)
    for broken, reason in choice.broken.items():
        if find.was_finished(broken):
            names = (f"broken_{broken.name}" + f"_{count}" * (count > 1) for count in itertools.count(1))
            aside = next(root / name for name in names if not (root / name).exists(follow_symlinks=False))
            say(f"Setting aside {broken} as {aside.name}: {reason}.")
            broken.rename(aside)
        else:
            say(f"Removing {broken}: its save was cut off.")
            shutil.rmtree(broken)
    if choice.checkpoint is None:
        for pointer in (TRACKER, LATEST_STATE):
            (root / pointer).unlink(missing_ok=True)
        return
    write_atomically(root / TRACKER, str(find.step_of(choice.checkpoint)).encode())
    if (choice.checkpoint / verify.STATE).exists():
        write_atomically(root / LATEST_STATE, (choice.checkpoint / verify.STATE).read_bytes())
    else:  # an older Megatron's checkpoint
        (root / LATEST_STATE).unlink(missing_ok=True)
