"""Fetch files from the Hugging Face Hub into its usual cache."""

from pathlib import Path

from megatron_patches.errors import UserError


def may_be_a_name(source: str) -> bool:
    """A Hugging Face name has at most two parts."""
    return not source.startswith(("/", ".", "~")) and source.count("/") <= 1 and not source.endswith("/")


def download(name: str, patterns: list[str], what: str, revision: str | None = None) -> Path:
    """The folder with the repository's files that match. Its name is the commit's hash."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # of the library, or of its HTTP client
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot load {what} {name}: no such path, and the Hub says: {reason}") from None
