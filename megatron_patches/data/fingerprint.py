"""Tell a data set from others by its content, at a cost that does not grow with its tokens."""

import hashlib
import os
from pathlib import Path

#: A file of up to BLOCKS * BLOCK_BYTES (64 MiB) is read whole, and a larger one in evenly spaced blocks.
BLOCKS, BLOCK_BYTES = 1024, 1 << 16


def fingerprint(prefix: str | Path) -> str:
    """A hash of the whole `.idx` file, which has every document's length, and of samples of the `.bin`."""
    with Path(f"{prefix}.idx").open("rb") as index:
        digest = hashlib.file_digest(index, "sha256")
    with Path(f"{prefix}.bin").open("rb", buffering=0) as tokens:
        size = os.fstat(tokens.fileno()).st_size
        last = max(size, BLOCKS * BLOCK_BYTES) - BLOCK_BYTES
        for block in range(min(BLOCKS, -(-size // BLOCK_BYTES))):
            digest.update(os.pread(tokens.fileno(), BLOCK_BYTES, block * last // (BLOCKS - 1)))
    return digest.hexdigest()[:16]
