"""Keep compiled kernels in the run folder, which outlives a job, its nodes and its container."""

import os
import tempfile
from pathlib import Path

FOLDER = "compile-cache"
#: fla keeps its autotuning results in Triton's cache.
_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TILELANG_CACHE_DIR": "tilelang",
}


def unset_variables() -> list[str]:
    """The caches that the user has not placed. Ask before Megatron is imported, which compiles."""
    own = {name for name in _FOLDERS if os.environ.get(name)}
    # Importing Inductor writes its default into the environment.
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")).match(f"{tempfile.gettempdir()}/torchinductor_*"):
        own.remove("TORCHINDUCTOR_CACHE_DIR")
    if os.environ.get("TRITON_HOME"):
        own.add("TRITON_CACHE_DIR")
    return [name for name in _FOLDERS if name not in own]


def place_caches(names: list[str], run: Path) -> None:
    """Point these variables into the run's folder, once it is claimed, or into IDBAL_CACHE_DIR.

    Each node has its own folder. The compilers replace files by renaming, which is safe among the processes
    of one machine; over NFS, a reader on another one would get a stale handle.
    """
    root = Path(os.environ.get("IDBAL_CACHE_DIR") or run / FOLDER).expanduser().absolute()
    node = root / f"node{os.environ.get('GROUP_RANK', '0')}"
    os.environ.update({name: str(node / _FOLDERS[name]) for name in names})
