"""Claim a run folder: lock it, and refuse it if it holds another run."""

import json
import os
from pathlib import Path
from typing import Any, Protocol

from omegaconf import OmegaConf

from megatron_patches.balancers.lookup import REMOVED_SETTINGS
from megatron_patches.errors import UserError
from megatron_patches.formats import CONFIG_FILE, RUN, write_atomically
from megatron_patches.locks import lock
from megatron_patches.runs import place
from megatron_patches.runs.store import FINISHED_FILE

CHECKPOINTS = "checkpoints"
CONTENT = "data_content"
#: Starts the settings that are Megatron's flags.
FLAG = "megatron."
#: What a run replaces or removes in its folder.
_OVERWRITTEN = (
    *(CONFIG_FILE, CHECKPOINTS, FINISHED_FILE, "data-cache", "tokenizer.json", "tokenizer.model"),
    *("steps.bin", "loads.bin", "validation.bin"),
)


class FlagIdentity(Protocol):
    """Compares Megatron's flags, which takes Megatron's defaults and the table of flags."""

    #: What run.json must hold for that, beside the settings.
    facts: dict[str, Any]

    def changes(self, info: dict[str, Any]) -> dict[str, tuple[Any, Any]]: ...


class RunFolder:
    """A claimed run folder. It stays locked until this process ends.

    `settings` decide what is trained and must stay the same; `layout` may change between jobs.
    `content` tells the data from other data. Once the folder has it, the data's name no longer matters.
    `defaults` stand in for settings that did not exist when the run was saved.
    """

    def __init__(
        self,
        config: dict[str, Any],
        settings: dict[str, Any],
        layout: dict[str, Any],
        content: list[str] | None = None,
        defaults: dict[str, Any] | None = None,
        flags: FlagIdentity | None = None,
    ) -> None:
        self.path = Path(config["run"]["dir"])
        self.config = config
        known = (self.path / RUN.file).exists()
        refuse_foreign(self.path)
        self._lock = lock(self.path, f"{self.path} is in use by another job")
        saved = same_run(self.path, settings, content, defaults, flags)
        self.info: dict[str, Any] = saved
        if not saved or place.is_copy(self.path, saved):
            self.info["wandb_id"] = os.urandom(6).hex()
        self.info |= {"settings": _as_json(settings), "layout": layout, "experiment": config["experiment"]}
        self.info |= {CONTENT: content, place.PLACE: place.place_of(self.path)}
        self.info |= flags.facts if flags else {}
        if not known:
            self.describe()

    def describe(self, **facts: Any) -> None:
        """Save the config and the settings. Called once the job is sure to train."""
        self.info |= facts
        RUN.write(self.path, self.info)
        write_atomically(self.path / CONFIG_FILE, dump_tree(self.config).encode())

    @property
    def finished_step(self) -> int:
        marker = self.path / FINISHED_FILE
        return int(marker.read_text()) if marker.exists() else 0

    def mark_finished(self, step: int | None) -> None:
        if step is None:
            (self.path / FINISHED_FILE).unlink(missing_ok=True)
        else:
            write_atomically(self.path / FINISHED_FILE, f"{step}\n".encode())

    def unlock(self) -> None:
        self._lock.close()


def refuse_foreign(path: Path) -> None:
    """Refuse a place for a new run that holds someone else's files, or lies in another run."""
    place.refuse_nesting(path)
    foreign = [file for name in _OVERWRITTEN for file in path.glob(name)]
    if foreign and not (path / RUN.file).exists():  # looked for last: another job may just have begun
        raise UserError(f"{path} holds {foreign[0].name}, which is not from a run. Choose another run.dir.")


def same_run(
    path: Path,
    settings: dict[str, Any],
    content: list[str] | None = None,
    defaults: dict[str, Any] | None = None,
    flags: FlagIdentity | None = None,
) -> dict[str, Any]:
    """The run.json of the run that has trained in `path`, or nothing. Another run is refused.

    It only reads. The arguments are those of `RunFolder`.
    """
    saved, steps = RUN.read(path) if (path / RUN.file).exists() else {}, path / "steps.bin"
    if not saved or not (
        (steps.exists() and steps.stat().st_size) or any(path.glob(f"{CHECKPOINTS}/iter_*"))
    ):
        return {}
    place.refuse_shared(path, saved, CHECKPOINTS)
    before, now = saved["settings"], _as_json(settings)
    if before.get("balancer") == now.get("balancer"):
        before = {key: value for key, value in _as_json(defaults or {}).items() if key in now} | before
        removed = [f"balancer.{name}" for name in REMOVED_SETTINGS.get(before.get("balancer"), ())]
        before = {key: value for key, value in before.items() if key not in removed}
    if content and saved.get(CONTENT):
        before, now = before | {"data": saved[CONTENT]}, now | {"data": content}
    _refuse_differences(path, before, now, flags.changes(saved) if flags else None)
    return saved


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(settings)))


def dump_tree(tree: dict[str, Any]) -> str:
    """YAML that reads back as `tree`. PyYAML alone would leave the text `1e5` unquoted, and so a number."""
    return OmegaConf.to_yaml(tree)


def _refuse_differences(
    path: Path, saved: dict[str, Any], wanted: dict[str, Any], flags: dict[str, tuple[Any, Any]] | None
) -> None:
    keys = [key for key in wanted | saved if flags is None or not key.startswith(FLAG)]
    changes = {key: (saved.get(key), wanted.get(key)) for key in keys if saved.get(key) != wanted.get(key)}
    changes |= {FLAG + name: pair for name, pair in (flags or {}).items()}
    if changes:
        lines = (f"  {key}: {before} -> {now}" for key, (before, now) in changes.items())
        raise UserError(
            f"{path} holds a run with other settings:\n" + "\n".join(lines) + "\nChoose another run.dir. "
            f"To start it from this run's weights, add megatron.pretrained_checkpoint={path}; "
            f"to keep its step and optimizer too, megatron.load={path}."
        )
