"""The built-in corpus: the running Python's standard library, about 10 MB of code and prose."""

import os
import platform
import sysconfig
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from megatron_patches.formats import PREPARED
from megatron_patches.locks import lock

NAME = "builtin"
VOCABULARY = 1024
#: What the tokenizer is trained on. Runs know the corpus by its hash, so these never change.
SAMPLE_CHARS, SAMPLED_FILES = 512 * VOCABULARY, 256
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
    folder = cache / f"stdlib-{platform.python_version()}-v{PREPARED.version}"
    if not (folder / PREPARED.file).exists():
        with lock(cache):
            if not (folder / PREPARED.file).exists():
                say(f"Preparing the built-in corpus, once, in {folder}")
                _prepare(folder)
    return folder


def _prepare(folder: Path) -> None:
    from megatron_patches.data.prepare import prepare
    from megatron_patches.data.train_tokenizer import train_tokenizer

    files = builtin_files()
    prepare(files, folder, train_tokenizer(_sample(files), VOCABULARY), format="text")


def _sample(files: list[Path]) -> Iterator[str]:
    """Equal shares from the start of evenly spaced files, and then of more files."""
    stride, left = -(-len(files) // SAMPLED_FILES), SAMPLE_CHARS
    share = SAMPLE_CHARS // len(files[::stride]) + 1
    for path in chain.from_iterable(files[start::stride] for start in range(stride)):
        text = path.read_text(encoding="utf-8-sig")
        yield (taken := "" if text.isspace() else text[:share])
        if (left := left - len(taken)) <= 0:
            return
