"""Keep run folders apart: none lies inside another, and a copy shares nothing with its original."""

import contextlib
from pathlib import Path
from typing import Any

from megatron_patches.config.reader import saved_folder
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN

#: In run.json: the folder's path and inode during its last job.
PLACE = "place"


def run_around(path: Path) -> Path | None:
    """The run folder that `path` lies in, at any depth."""
    return next((folder for folder in path.resolve().parents if _info(folder)), None)


def refuse_nesting(folder: Path) -> None:
    """Refuse a new run inside another, where it would be moved, deleted or loaded as a part of that one."""
    if not _info(folder) and (outer := run_around(folder)):
        raise UserError(
            f"{folder} is inside the run folder {outer}. To resume that run, set run.dir={outer}; "
            f"for a new one, choose a folder outside it, such as run.dir={outer}-2."
        )


def place_of(folder: Path) -> list[Any]:
    return [str(folder.resolve()), folder.stat().st_ino]


def is_copy(folder: Path, info: dict[str, Any]) -> bool:
    """Whether the run in `folder` has been copied there since its last job. A move keeps the inode."""
    if PLACE in info:
        return all(before != now for before, now in zip(info[PLACE], place_of(folder), strict=True))
    return _original(folder, info) is not None


def refuse_shared(folder: Path, info: dict[str, Any], name: str) -> None:
    """Refuse a copy whose entry `name` still leads to the original's, as a copied symbolic link does."""
    original = _original(folder, info)
    if original and (folder / name).resolve() == (original / name).resolve():
        raise UserError(
            f"{folder} is a copy of {original}, and both have their {name} in {(folder / name).resolve()}. "
            f"Replace the link {folder / name} by a copy of that folder."
        )


def _original(folder: Path, info: dict[str, Any]) -> Path | None:
    """Where the run's last job was, if that is elsewhere and the run is still there."""
    before = Path(info[PLACE][0] if PLACE in info else saved_folder(folder) or folder)
    is_there = _info(before).get("wandb_id") == info["wandb_id"]
    return before if is_there and not folder.samefile(before) else None


def _info(folder: Path) -> dict[str, Any]:
    """A run's run.json; nothing for any other folder. Other programs write files of that name too."""
    with contextlib.suppress(UserError, OSError):
        if "wandb_id" in (info := RUN.read(folder)):
            return info
    return {}
