"""Find a run's checkpoints, and tell whole ones from those that were cut off."""

import io
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from megatron_patches.errors import UserError
from megatron_patches.runs.folder import CHECKPOINTS

# Megatron keeps two pointers to the latest checkpoint, and writes neither atomically.
TRACKER, LATEST_STATE, STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt", "train_state.pt"
_READ_ATTEMPTS = 3


def damage(checkpoint: Path) -> str | None:
    """Why a checkpoint that we saved is not whole, or None if it is. Reads no tensor."""
    try:
        # The last file that Megatron writes.
        torch.load(io.BytesIO((checkpoint / STATE).read_bytes()), weights_only=True)
        ends: dict[str, int] = {}
        for chunk in dcp.FileSystemReader(checkpoint).read_metadata().storage_data.values():
            ends[chunk.relative_path] = max(ends.get(chunk.relative_path, 0), chunk.offset + chunk.length)
        for name, ending in (("metadata.json", b"}"), ("run_config.yaml", b"\n")):
            if not (checkpoint / name).read_bytes().endswith(ending):
                return f"{name} is cut short"
        short = [name for name, end in ends.items() if (checkpoint / name).stat().st_size < end]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (OSError, ImportError, MemoryError):
        raise  # the machine's fault, not the checkpoint's
    except Exception as error:  # unpickling a cut file can raise nearly anything
        return f"its index is unreadable ({type(error).__name__})"
    return f"{short[0]} is cut short" if short else None


def last_whole(root: Path) -> Path | None:
    return next((path for path in newest_first(root) if damage(path) is None), None)


def read_last_whole[T](run: Path, read: Callable[[Path], T]) -> T:
    """Call `read` on the last whole checkpoint, and on the next if a live run deletes that one."""
    attempts = 0
    while checkpoint := last_whole(run / CHECKPOINTS):
        try:
            return read(checkpoint)
        except (Exception, dcp.CheckpointException):
            attempts += 1
            if damage(checkpoint) is None or attempts == _READ_ATTEMPTS:
                raise
    raise UserError(f"{run} has no whole checkpoint yet.")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_"))


def announced(root: Path) -> Path | None:
    """The last checkpoint that Megatron finished saving, as far as its tracker tells."""
    text = (root / TRACKER).read_bytes().strip() if (root / TRACKER).exists() else b""
    return root / f"iter_{int(text):07d}" if text.isdigit() else None


def newest_first(root: Path) -> list[Path]:
    return sorted(root.glob("iter_" + "[0-9]" * 7), reverse=True)
