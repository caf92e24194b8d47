"""`save_retain_interval`: keep its multiples for good, and the last two checkpoints.

Megatron keeps only the last, which leaves nothing recent if that one is damaged or follows a loss spike.
"""

import shutil
from pathlib import Path

import yaml

from megatron_patches.checkpoint import find, resharding, verify

RECENT = 2
_DELETING = "deleting_"


def delete_old(root: Path, step: int, retain_interval: int) -> None:
    """Delete what the checkpoint of `step` makes redundant, and finish any deletion that was cut off.

    The rename comes first, so that no reader finds half a checkpoint.
    """
    saved = [path for path in find.newest_first(root) if find.step_of(path) <= step]
    for old in [path for path in saved if (path / verify.STATE).exists()][RECENT:]:
        if is_temporary(old, retain_interval):
            shutil.rmtree(old.with_name(_DELETING + old.name), ignore_errors=True)
            old.rename(old.with_name(_DELETING + old.name))
    for rest in root.glob(f"{_DELETING}iter_*"):
        shutil.rmtree(rest, ignore_errors=True)


def is_temporary(checkpoint: Path, retain_interval: int | None) -> bool:
    """Whether neither this job nor the one that saved it keeps it for good. A link is always kept."""
    step = find.step_of(checkpoint)
    if not retain_interval or step % retain_interval == 0 or checkpoint.is_symlink():
        return False
    try:
        then = resharding.saved_config(checkpoint)["checkpoint"]["save_retain_interval"]
        return bool(then and step % then)
    except (yaml.YAMLError, KeyError, TypeError):
        return False


def most_on_disk(start: int, last: int, interval: int | None, retain_interval: int | None) -> int:
    """The most checkpoints of a job from `start` to `last` that exist at once: those during its last save."""
    if last <= start:
        return 0
    earlier = range(start + interval - start % interval, last, interval) if interval else range(0)
    if not retain_interval or len(earlier) <= RECENT:
        return len(earlier) + 1
    return earlier[-RECENT - 1] // retain_interval - start // retain_interval + RECENT + 1
