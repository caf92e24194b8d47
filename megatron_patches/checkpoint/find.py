"""Find a run's checkpoints."""

import contextlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from megatron_patches.checkpoint import checksums, verify
from megatron_patches.errors import UserError
from megatron_patches.runs.folder import CHECKPOINTS

# Megatron keeps two pointers to the latest checkpoint, and writes neither atomically.
TRACKER, LATEST_STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
#: Megatron's name for a checkpoint that has only weights, and no step.
RELEASE = "release"
_READ_ATTEMPTS = 3


def last_whole(root: Path) -> Path | None:
    """The last of our checkpoints that looks whole. Only `verify.damage` reads its tensors."""
    return next((path for path in newest_first(root) if verify.quick_damage(path) is None), None)


def read_last_whole[T](run: Path, read: Callable[[Path, dict[Path, str]], T]) -> T:
    """Call `read` with the last verified checkpoint, and with what is wrong with each later one.

    If a live run deletes the checkpoint meanwhile, this starts again.
    """
    for attempts_left in reversed(range(_READ_ATTEMPTS)):
        checkpoint, passed_over = _last_verified(run)
        try:
            return read(checkpoint, passed_over)
        except (Exception, dcp.CheckpointException):
            if verify.quick_damage(checkpoint) is None or not attempts_left:
                raise
    raise AssertionError


def _last_verified(run: Path) -> tuple[Path, dict[Path, str]]:
    broken: dict[Path, str] = {}
    while left := [path for path in newest_first(run / CHECKPOINTS) if path not in broken]:
        if (reason := verify.damage(left[0])) is None:
            return left[0], {path: reason for path, reason in broken.items() if path.exists()}
        broken[left[0]] = reason
    causes = "".join(f" In {path.name}, {reason}." for path, reason in broken.items())
    raise UserError(f"{run} has no whole checkpoint{'' if broken else ' yet'}.{causes}")


def why_earlier(checkpoint: Path, passed_over: dict[Path, str]) -> list[str]:
    """What to tell of a checkpoint that `read_last_whole` has taken in place of a later one."""
    last = announced(checkpoint.parent)
    missing = {last: "it is missing"} if last and last > checkpoint and not last.exists() else {}
    return [
        f"This is step {step_of(checkpoint):,}, as {path} is not a whole checkpoint: "
        f"{reason if was_finished(path) else 'its save is under way, or was cut off'}."
        for path, reason in (missing | passed_over).items()
    ]


def was_finished(checkpoint: Path) -> bool:
    """Whether Megatron once completed this save. Otherwise it was cut off, or is under way."""
    last = announced(checkpoint.parent)
    written_last = (checkpoint / name for name in (verify.STATE, checksums.FILE))
    return (last is not None and checkpoint <= last) or any(file.exists() for file in written_last)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_"))


def at_step(root: Path, step: int) -> Path:
    return root / f"iter_{step:07d}"


def announced(root: Path) -> Path | None:
    """The last checkpoint that Megatron finished saving, as far as its tracker tells."""
    text = (root / TRACKER).read_bytes().strip() if (root / TRACKER).exists() else b""
    return at_step(root, int(text)) if text.isdigit() else None


def pointed_at(root: Path, step: int | None = None) -> Path | None:
    """The checkpoint that Megatron loads from `root`: that of `step`, or the one that a pointer names."""
    if (root / LATEST_STATE).exists():
        state = _latest_state(root / LATEST_STATE)
        latest = root / RELEASE if state.get("release") else at_step(root, int(state["step"]))
    elif (root / TRACKER).exists():
        latest = announced(root) or root / RELEASE
        if latest.name == RELEASE and (root / TRACKER).read_bytes().strip() != RELEASE.encode():
            raise checksums.Damaged(f"{root / TRACKER} is damaged. Write a checkpoint's step into it.")
    else:
        return None
    return at_step(root, step) if step and latest.name != RELEASE else latest


def _latest_state(file: Path) -> dict[str, Any]:
    if verify.is_whole_archive(file):
        with contextlib.suppress(RuntimeError, pickle.UnpicklingError):
            return dict(torch.load(file, map_location="cpu", weights_only=True))
    raise checksums.Damaged(f"{file} is damaged. Remove it; {TRACKER} then decides.")


def newest_first(root: Path) -> list[Path]:
    return sorted(root.glob("iter_" + "[0-9]" * 7), reverse=True)
