"""For submit.sh: refuse a path of the config that the job's container would not see.

    python paths.py MOUNTS WORKING_FOLDER RUN_DIR CONFIG [KEY=VALUE]...

MOUNTS is Pyxis' list, or empty without a container. It prints the overrides under which `idbal plan` finds,
on this machine, what a mount puts at another path, one a line.
"""

import json
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from megatron_patches.config import reader
from megatron_patches.errors import UserError
from megatron_patches.runs.folder import CHECKPOINTS

_PATH_FLAG = re.compile(r"load|pretrained_checkpoint|tokenizer_model|.*_(path|file|dir)")
#: Folders that the job makes, and that are of no use inside one node's container.
_WRITTEN = ("data_cache_path", "tensorboard_dir")
_MOST_LINKS = 40


class Container:
    def __init__(self, mounts: str, working_folder: str) -> None:
        self.working_folder = Path(working_folder)
        entries = (entry.split(":") for entry in mounts.split(","))
        self.sources = {
            Path(target): Path(source) for source, target, *_ in entries if source.startswith("/")
        }

    def absolute(self, path: str | Path) -> Path:
        return Path(os.path.normpath(self.working_folder / Path(path).expanduser()))

    def on_host(self, path: Path, setting: str, links: int = 0) -> Path:
        """Where this machine has what the container sees at `path`, following links as the container does."""
        target = next((folder for folder in (path, *path.parents) if folder in self.sources), None)
        if target is None or links > _MOST_LINKS:
            folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
            what = f"leads to {path}" if links else f"is {path}"
            raise UserError(
                f"{setting} {what}, which the container would not see. Add --mount {shlex.quote(str(folder))}"
            )
        found, parts = self.sources[target], path.relative_to(target).parts
        for depth, part in enumerate(parts):
            if (found := found / part).is_symlink():
                linked = target.joinpath(*parts[:depth], found.readlink(), *parts[depth + 1 :])
                return self.on_host(self.absolute(linked), setting, links + 1)
        return found

    def check(self, text: str, setting: str, is_written: bool = False) -> str:
        """`text`, or the path for it on this machine. What exists nowhere is left to `idbal plan`."""
        path = self.absolute(text)
        files = [path, *(path.parent / f"{path.name}.{ending}" for ending in ("bin", "idx"))]
        is_mounted = any(folder in self.sources for folder in (path, *path.parents))
        if not (is_mounted or is_written or any(file.exists() for file in files)):
            return text
        found = self.on_host(path, setting)
        for file in [*files[1:], *(path / entry.name for entry in found.glob("*"))] if is_mounted else ():
            if file.parent != path.parent or file.exists():
                self.on_host(file, setting)
        return text if found.resolve() == path.resolve() else str(found)


def overrides_for_plan(container: Container, run: Path, source: str, overrides: list[str]) -> list[str]:
    files: list[Path] = []
    reader._read_file(reader.locate(source, Path()), (), files)
    for file in files:
        if not file.is_relative_to(reader.PRESET_DIR.resolve()):  # the image has its own presets
            here = Path.cwd()
            container.check(
                str(file.relative_to(here) if file.is_relative_to(here) else file), "A config file"
            )
    container.check(source, "The config")
    container.check(str(run), "The run's folder")
    if cache := os.environ.get("IDBAL_CACHE_DIR"):
        container.check(cache, "IDBAL_CACHE_DIR", is_written=True)
    tree = reader.read_tree(source, overrides)
    flags = tree["megatron"] if isinstance(tree.get("megatron"), dict) else {}
    settings = {f"megatron.{name}": value for name, value in flags.items() if _PATH_FLAG.fullmatch(name)}
    if any(run.glob(f"{CHECKPOINTS}/iter_*")):  # a resume reads only the run's own checkpoint
        settings = {
            key: value for key, value in settings.items() if key.split(".")[1] not in reader.START_FLAGS
        }
    changes = []
    for key, value in (settings | {"data": tree.get("data")}).items():
        items = _items(key, value)
        found = [
            container.check(item, key, key.endswith(_WRITTEN)) if _is_path(item) else item for item in items
        ]
        if found != items:
            changes.append(f"{key}={found[0] if len(found) == 1 else json.dumps(found, ensure_ascii=False)}")
    return changes


def _items(key: str, value: Any) -> list[Any]:
    if isinstance(value, str) and key.endswith("data_path"):
        return value.split()
    return value if isinstance(value, list) else [value]


def _is_path(item: Any) -> bool:
    return isinstance(item, str) and bool(item) and "://" not in item


def main(mounts: str, working_folder: str, run: str, source: str, *overrides: str) -> None:
    section = reader.read_tree(source).get("run")
    named = section.get("dir") if isinstance(section, dict) else None
    is_a_run = reader.is_runs_config(reader.locate(source, Path()))
    if named and not is_a_run and Path(str(named)).expanduser().resolve() != Path(run).resolve():
        advice = f"To train there, add --out {shlex.quote(str(named))}"
        print(f"Note: {run} replaces the config's run.dir. {advice}", file=sys.stderr)
    if mounts:
        changes = overrides_for_plan(Container(mounts, working_folder), Path(run), source, list(overrides))
        print(*changes, sep="\n")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
