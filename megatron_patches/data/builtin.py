"""The built-in corpus: the running Python's standard library, about 10 MB of code and prose."""

import fcntl
import os
import platform
import sysconfig
from collections.abc import Callable
from pathlib import Path

from megatron_patches.data.prepare import FORMAT, MANIFEST_FILE, prepare

NAME = "builtin"
VOCABULARY = 1024
# Other people's packages, test fixtures with broken encodings, and tables that are not text.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}


def builtin_files() -> list[Path]:
    files = []
    for folder, folders, names in Path(sysconfig.get_path("stdlib")).walk():
        folders[:] = [name for name in folders if name not in _LEFT_OUT and not name.startswith("config-")]
        files += [
            folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfig")
        ]
    return sorted(path for path in files if path.is_file())


def builtin_corpus(say: Callable[[str], None]) -> Path:
    """The prepared corpus in the user's cache. The first process to ask prepares it; others wait."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "id-balancing"
    folder = cache / f"stdlib-{platform.python_version()}-v{FORMAT}"
    if not (folder / MANIFEST_FILE).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not (folder / MANIFEST_FILE).exists():
                say(f"Preparing the built-in corpus, once, in {folder}")
                prepare(builtin_files(), folder, vocab_size=VOCABULARY)
    return folder
