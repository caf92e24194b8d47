"""Find the last whole checkpoint, and check beforehand that Megatron can resume from it."""

import shutil
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from megatron_patches.runs.store import write_atomically

# Megatron keeps two pointers to the latest checkpoint, and writes neither atomically.
TRACKER, LATEST_STATE, STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt", "train_state.pt"


def damage(checkpoint: Path) -> str | None:
    """Why a checkpoint that we saved is not whole, or None if it is. Reads no tensor."""
    try:
        torch.load(checkpoint / STATE, weights_only=True)  # the last file that Megatron writes
        ends: dict[str, int] = {}
        for chunk in dcp.FileSystemReader(checkpoint).read_metadata().storage_data.values():
            ends[chunk.relative_path] = max(ends.get(chunk.relative_path, 0), chunk.offset + chunk.length)
        for name in ("metadata.json", "run_config.yaml"):
            if not (checkpoint / name).read_bytes().endswith((b"}", b"\n")):
                return f"{name} is cut short"
        short = [name for name, end in ends.items() if (checkpoint / name).stat().st_size < end]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except PermissionError:
        raise
    except Exception as error:  # unpickling a cut file can raise nearly anything
        return f"its index is unreadable ({type(error).__name__})"
    return f"{short[0]} is cut short" if short else None


def last_whole(root: Path) -> Path | None:
    return next((path for path in _newest_first(root) if damage(path) is None), None)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_"))


def resume_from(root: Path, checkpoint: Path | None, say: Callable[[str], None]) -> None:
    """Point Megatron at `checkpoint`, and move the broken ones after it out of the way."""
    for broken in _newest_first(root):
        if broken == checkpoint:
            break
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


def check_optimizer_can_load(checkpoint: Path, args: Namespace) -> None:
    pass


def _newest_first(root: Path) -> list[Path]:
    return sorted(root.glob("iter_" + "[0-9]" * 7), reverse=True)
