"""checksums.json: the size and digest of each file of a checkpoint, written once Megatron has saved it.

With the CRCs in the archives it covers every byte. A checkpoint is valid without it, so a kill before it is
written loses nothing.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from megatron_patches.checkpoint import archives, collective
from megatron_patches.errors import UserError
from megatron_patches.formats import write_atomically

FILE, FORMAT = "checksums.json", 1

#: For each file's path within the checkpoint, its `size` and `digest`.
Checksums = dict[str, dict[str, Any]]


class Damaged(UserError):
    """What is wrong with a checkpoint, as in "metadata.json has changed"."""


def write(checkpoint: Path) -> None:
    """All ranks call this together. Each reads only what it has just written itself."""
    rank, _ = collective.place()
    own = list(checkpoint.glob(f"__{rank}_*.distcp"))
    if rank == 0:
        files = (file for file in checkpoint.rglob("*") if file.suffix != ".distcp" and file.is_file())
        own += [file for file in files if not file.name.startswith(FILE)]
    entries = {
        str(file.relative_to(checkpoint)): {"size": file.stat().st_size, "digest": archives.digest(file)}
        for file in own
    }
    content = {
        "format": FORMAT,
        "files": dict(pair for part in collective.gather(entries) for pair in part.items()),
    }
    collective.on_last_rank(lambda: write_atomically(checkpoint / FILE, _encode(content)))


def read(checkpoint: Path) -> Checksums:
    """Empty for a checkpoint without the file."""
    try:
        data = (checkpoint / FILE).read_bytes()
        content = json.loads(data)
        del content["digest"]
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        content = {}
    if data != _encode(content):
        raise Damaged(f"{FILE} has changed")
    if content["format"] != FORMAT:
        raise UserError(
            f"{checkpoint / FILE} has format {content['format']}; this release reads {FORMAT}. Upgrade it."
        )
    return dict(content["files"])


def require_unchanged(file: Path, name: str, entry: dict[str, Any]) -> None:
    if archives.digest(file) != entry["digest"]:
        raise Damaged(f"{name} has changed")


def _encode(content: dict[str, Any]) -> bytes:
    """JSON with its own digest, so that a change to this file is not blamed on another."""
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps(content | {"digest": digest}, indent=1, sort_keys=True).encode()
