"""What `data:` names: prepared folders, plain Megatron data sets, or a weighted blend of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_patches.data import builtin
from megatron_patches.data.checks import common_tokenizer
from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.manifest import PREFIX
from megatron_patches.errors import UserError
from megatron_patches.formats import PREPARED


@dataclass
class Selection:
    #: Megatron's `--data-path`.
    data_path: list[str] = field(default_factory=list)
    #: The weights, and each data set's name and size. A prepared folder is named by its hash.
    fingerprint: list[str] = field(default_factory=list)
    #: The manifest's entry and the file, where a prepared folder brings them.
    tokenizer: dict[str, Any] | None = None
    tokenizer_file: Path | None = None
    #: Each data set's prefix.
    prefixes: list[str] = field(default_factory=list)


def select_data(items: list[str], say: Callable[[str], None]) -> Selection:
    weighted = len(items) > 1 and any(_weight(item) is not None and not Path(item).exists() for item in items)
    selection = Selection()
    for position, item in enumerate(items):
        if weighted and position % 2 == 0:
            weight = _weight(item)
            if weight is None or not 0 < weight < math.inf or len(items) % 2:
                raise UserError(
                    "A blend lists a positive weight before each data set: [0.7, data/a, 0.3, data/b]."
                )
            selection.data_path.append(str(weight))
            selection.fingerprint.append(str(weight))
        else:
            _add(
                selection,
                builtin.builtin_corpus(say) if item.lower() == builtin.NAME else Path(item).expanduser(),
            )
    common_tokenizer(selection.prefixes)
    return selection


def _add(selection: Selection, path: Path) -> None:
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if (path / PREPARED.file).is_file():
        manifest, prefix = PREPARED.read(path), path / PREFIX
        if "companions" in manifest["tokenizer"] or "companions" not in (selection.tokenizer or ()):
            selection.tokenizer = manifest["tokenizer"]
            selection.tokenizer_file = path / manifest["tokenizer"]["file"]
        name = manifest["sha256"][:16]
    elif Path(f"{prefix}.idx").is_file():
        name = prefix.name
    elif index := next(path.glob("*.idx"), None):
        raise UserError(f"data: name a data set in the folder {path}, as in data={index.with_suffix('')}")
    elif path.exists():
        raise UserError(
            f"data: {path} is not a prepared data set. Run: idbal prepare {path} --out data/corpus"
        )
    else:
        raise UserError(f"data: {path} does not exist. Set data to a folder from `idbal prepare`.")
    selection.fingerprint.append(f"{name} ({len(read_tokens(str(prefix)))} tokens)")
    selection.data_path.append(str(prefix.absolute()))
    selection.prefixes.append(str(prefix.absolute()))


def _weight(item: str) -> float | None:
    try:
        return float(item)
    except ValueError:
        return None
