"""Check Megatron data sets, named by their prefixes, before a run reads them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from megatron_patches.data.fingerprint import BLOCK_BYTES, BLOCKS, fingerprint
from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.manifest import PREFIX
from megatron_patches.errors import UserError
from megatron_patches.formats import PREPARED

SAMPLED_PLACES, TOKENS_A_PLACE = 32, 4096
#: Reading scattered blocks mostly waits for the file system.
_READERS = 16


def require_whole(prefixes: list[str]) -> None:
    for prefix in prefixes:
        if not Path(f"{prefix}.idx").is_file():
            raise UserError(f"The data set {prefix} does not exist: there is no {prefix}.idx.")
        read_tokens(prefix)


def require_fit(prefixes: list[str], vocab_size: int) -> None:
    """Refuse data with a token outside the vocabulary, judging by evenly spaced samples."""
    for prefix in prefixes:
        tokens = read_tokens(prefix)
        starts = np.linspace(0, max(0, len(tokens) - TOKENS_A_PLACE), SAMPLED_PLACES, dtype=np.int64)
        largest = int(max(tokens[start : start + TOKENS_A_PLACE].max() for start in starts))
        if largest >= vocab_size:
            raise UserError(
                f"The tokenizer does not fit the data: it has {vocab_size} tokens, "
                f"and {prefix} uses id {largest}."
            )


def common_tokenizer(prefixes: list[str]) -> tuple[Path, dict[str, Any]] | None:
    """A folder and the record of the tokenizer that the prepared data sets share. Two are refused."""
    found = {}
    for folder in filter(None, map(_prepared_folder, prefixes)):
        record = PREPARED.read(folder)["tokenizer"]
        found[record["sha256"], record["eod_id"]] = folder, record
    if len(found) > 1:
        (first, _), (second, _), *_ = found.values()
        raise UserError(
            f"{second} and {first} have different tokenizers. Prepare one with --tokenizer {first}."
        )
    return next(iter(found.values()), None)


def fingerprints(prefixes: list[str]) -> dict[str, str]:
    """Each data set's fingerprint. A prepared folder whose tokens have changed is refused."""
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(prefixes, pool.map(_checked_fingerprint, prefixes), strict=True))


def _checked_fingerprint(prefix: str) -> str:
    found, folder, tokens = fingerprint(prefix), _prepared_folder(prefix), Path(f"{prefix}.bin")
    manifest = PREPARED.read(folder) if folder else {}
    is_changed = manifest.get("fingerprint", found) != found
    if manifest and "fingerprint" not in manifest and tokens.stat().st_size <= BLOCKS * BLOCK_BYTES:
        is_changed = hashlib.sha256(tokens.read_bytes()).hexdigest() != manifest["sha256"]
    if is_changed:
        raise UserError(
            f"{tokens.parent} holds other tokens than `idbal prepare` wrote there. "
            "Copy the whole folder again, or prepare it again."
        )
    return found


def _prepared_folder(prefix: str) -> Path | None:
    """The one in which the data set lies, also behind a link."""
    for index in (Path(f"{prefix}.idx"), Path(f"{prefix}.idx").resolve()):
        if index.stem == PREFIX and index.with_name(PREPARED.file).is_file():
            return index.parent
    return None
