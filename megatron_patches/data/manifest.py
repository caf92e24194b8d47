"""The prepared folder's file names, and its manifest."""

import json
from operator import itemgetter
from pathlib import Path
from typing import Any

from megatron_patches.errors import UserError

FORMAT = 1
MANIFEST_FILE, SKIPPED_FILE = "manifest.json", "skipped.jsonl"
PREFIX = "tokens"


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST_FILE).read_bytes())
        version = manifest["format"]
        if version == FORMAT:
            itemgetter("sha256", "tokens")(manifest)
            itemgetter("file", "vocab_size", "eod_id", "sha256")(manifest["tokenizer"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / MANIFEST_FILE} is damaged or is not ours.") from None
    if version != FORMAT:
        raise UserError(f"{folder} has format {version}, and this release reads format {FORMAT}.")
    return manifest


def describe(manifest: dict[str, Any], folder: Path) -> str:
    """What `idbal prepare` says at its end."""
    empty, skipped = manifest["empty_documents"], manifest["skipped_records"]
    return (
        f"{folder}: {manifest['tokens']:,} tokens in {manifest['documents']:,} documents"
        + (f", {empty:,} empty ones left out" if empty else "")
        + (f"; {skipped:,} bad records skipped, listed in {folder / SKIPPED_FILE}" if skipped else "")
        + f"; a vocabulary of {manifest['tokenizer']['vocab_size']:,}. Train on it with data={folder}"
    )
