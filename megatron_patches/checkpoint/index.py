"""Read a checkpoint's index, `.metadata`. It is a pickle, so torch's own reader could run any code."""

import functools
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from megatron_patches.compat import upstream
from megatron_patches.compat.patch import require_supported_megatron

INDEX = ".metadata"


def read_index(checkpoint: str | Path) -> dcp.Metadata:
    with Path(checkpoint, INDEX).open("rb") as file:
        index: dcp.Metadata = _safe_unpickler()(file).load()
    return index


@functools.cache
def _safe_unpickler() -> Any:
    """Megatron's, imported late: that takes seconds."""
    if "megatron.core" not in sys.modules and not torch.cuda.is_available():
        for library in ("transformer_engine", "fla"):  # importing these can fail without a GPU
            sys.modules.setdefault(library, None)  # type: ignore[arg-type]
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"
    with warnings.catch_warnings(action="ignore"):  # of each library that is missing
        require_supported_megatron()
        from megatron.core.safe_globals import SafeDCPUnpickler
    upstream.read_indices_of_newer_versions()
    return SafeDCPUnpickler
