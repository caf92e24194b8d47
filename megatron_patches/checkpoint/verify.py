"""Tell a whole checkpoint from one that is cut short or has changed.

`ours` says that this Megatron saved it in a run folder, so that each of its files must be there. Another
checkpoint is judged by the files that it has.
"""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatron_patches.checkpoint import archives, checksums, collective
from megatron_patches.checkpoint.archives import Span
from megatron_patches.checkpoint.checksums import Damaged
from megatron_patches.checkpoint.index import INDEX, read_index
from megatron_patches.errors import UserError

STATE, RUN_CONFIG, BACKEND = "train_state.pt", "run_config.yaml", "metadata.json"
#: A file is shared out in pieces of about this size, as one process may have written all of it.
_PIECE_BYTES = 1 << 28
#: Reads in flight in each process. Computing a CRC releases the GIL.
_THREADS = 4


@dataclass(frozen=True)
class _Piece:
    name: str
    archives: list[Span]
    #: For one piece of each file: its entry in checksums.json.
    checksum: dict[str, Any] | None = None


def quick_damage(checkpoint: Path, ours: bool = True) -> str | None:
    """Why a checkpoint is not whole, as far as its sizes and its small files tell. Reads no tensor."""
    pieces = _plan(checkpoint, ours)
    return pieces if isinstance(pieces, str) else None


def damage(checkpoint: Path, ours: bool = True) -> str | None:
    """Why a checkpoint is not whole, or None if it is. All ranks call this, and each reads a share."""
    pieces = collective.on_last_rank(lambda: _plan(checkpoint, ours))
    if isinstance(pieces, str):
        return pieces
    rank, ranks = collective.place()
    with ThreadPoolExecutor(_THREADS) as threads:
        own = next(
            filter(None, threads.map(lambda piece: _check(checkpoint, piece), pieces[rank::ranks])), None
        )
    return next(filter(None, collective.gather(own)), None)


def is_whole_archive(file: Path) -> bool:
    return archives.first_changed(file, [(0, file.stat().st_size)]) is None


def _check(checkpoint: Path, piece: _Piece) -> str | None:
    file = checkpoint / piece.name
    try:
        if span := archives.first_changed(file, piece.archives):
            return f"{piece.name} has changed between bytes {span[0]:,} and {span[1]:,}"
        if piece.checksum and archives.digest(file) != piece.checksum["digest"]:
            return f"{piece.name} has changed"
    except FileNotFoundError:
        if collective.place()[1] > 1:
            raise  # another rank has just seen it, so this node's mount is at fault
        return f"{piece.name} is missing"
    return None


def _plan(checkpoint: Path, ours: bool) -> list[_Piece] | str:
    """What is left to read, largest first; or what is already found wrong."""
    try:
        listed = checksums.read(checkpoint)
        _check_small_files(checkpoint, listed, ours)
        chunks = _chunks(checkpoint, bool(listed))
        for name, spans in chunks.items():
            if (checkpoint / name).stat().st_size < spans[-1][1]:
                raise Damaged(f"{name} is cut short")
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).name} is missing"
    except Damaged as error:
        return str(error)
    pieces = []
    for name, spans in chunks.items():
        groups = defaultdict(list)
        for span in spans:
            groups[span[0] // _PIECE_BYTES].append(span)
        pieces += [_Piece(name, group, None if key else listed.get(name)) for key, group in groups.items()]
    return sorted(pieces, key=lambda piece: piece.archives[0][0] - piece.archives[-1][1])


def _check_small_files(checkpoint: Path, listed: checksums.Checksums, ours: bool) -> None:
    checkpoint.stat()
    for name, entry in listed.items():
        if (size := (checkpoint / name).stat().st_size) != entry["size"]:
            raise Damaged(f"{name} {'is cut short' if size < entry['size'] else 'has changed'}")
        if not name.endswith(".distcp"):
            checksums.require_unchanged(checkpoint / name, name, entry)
    for name in (STATE, BACKEND, RUN_CONFIG, "common.pt"):  # the last is an older Megatron's
        file = checkpoint / name
        if name not in listed and (file.exists() or (ours and name != "common.pt")) and not _parses(file):
            raise Damaged(f"{name} is cut short or has changed")


def _parses(file: Path) -> bool:
    """All that can be said of a small file without its checksum."""
    if file.suffix == ".pt":
        return is_whole_archive(file)
    data = file.read_bytes()
    try:
        if file.suffix == ".json":
            return bool(json.loads(data))
        return data.endswith(b"\n") and bool(
            yaml.compose(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        )
    except (ValueError, yaml.YAMLError):
        return False


def _chunks(checkpoint: Path, index_is_unchanged: bool) -> dict[str, list[Span]]:
    """Each data file's archives, in order."""
    if legacy := [] if (checkpoint / INDEX).exists() else list(checkpoint.glob("mp_rank_*/*.pt")):
        return {str(file.relative_to(checkpoint)): [(0, file.stat().st_size)] for file in legacy}
    chunks = defaultdict(list)
    try:
        for chunk in read_index(checkpoint).storage_data.values():
            chunks[str(chunk.relative_path)].append((chunk.offset, chunk.offset + chunk.length))
    except (OSError, ImportError, UserError):
        raise  # the machine's fault, not the checkpoint's
    except Exception as error:  # unpickling changed bytes can raise nearly anything
        if index_is_unchanged:
            raise UserError(f"This installation cannot read the index of {checkpoint}: {error}") from error
        raise Damaged(f"its index is unreadable ({type(error).__name__})") from None
    return {name: sorted(spans) for name, spans in chunks.items()}
