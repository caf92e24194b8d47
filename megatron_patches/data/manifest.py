"""The prepared folder's file names, and what its manifest says."""

from pathlib import Path
from typing import Any

SKIPPED_FILE = "skipped.jsonl"
PREFIX = "tokens"


def describe(manifest: dict[str, Any], folder: Path) -> str:
    """What `idbal prepare` says at its end."""
    empty, skipped = manifest["empty_documents"], manifest["skipped_records"]
    return (
        f"{folder}: {manifest['tokens']:,} tokens in {manifest['documents']:,} documents"
        + (f", {empty:,} empty ones left out" if empty else "")
        + (f"; {skipped:,} bad records skipped, listed in {folder / SKIPPED_FILE}" if skipped else "")
        + f"; a vocabulary of {manifest['tokenizer']['vocab_size']:,}. Train on it with data={folder}"
    )
