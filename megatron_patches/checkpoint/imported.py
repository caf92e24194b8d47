"""What is known of the imported model from which a run descends."""

from pathlib import Path
from typing import Any

from megatron_patches.formats import IMPORTED, RUN

#: In run.json: the import.json of the model that the run, or the run before it, started from.
BASE = "base"


def base_of(folder: Path) -> dict[str, Any] | None:
    """For an imported folder or a run folder. A run keeps its own copy, since that folder may go."""
    if (folder / RUN.file).is_file():
        return RUN.read(folder).get(BASE)
    return IMPORTED.read(folder) if (folder / IMPORTED.file).is_file() else None


def name_of(source: str, run: str | Path | None = None) -> str | None:
    """A name by content, if `source` is an imported folder, or is gone and was one when `run` started."""
    folder = Path(source).expanduser()
    if (folder / IMPORTED.file).is_file():
        return _name(IMPORTED.read(folder))
    base = base_of(Path(run)) if run and not folder.exists() else None
    return _name(base) if base and _name(base) in _started_from(Path(run or "")) else None


def is_start_of(source: Any, run: Path) -> bool:
    """Whether `source` is the imported model that `run` started from."""
    name = name_of(str(source), run) if source else None
    return bool(name and name in _started_from(run))


def _name(base: dict[str, Any]) -> str:
    return f"import:{base['id']}"


def _started_from(run: Path) -> str:
    return RUN.read(run)["settings"].get("started_from") or ""
