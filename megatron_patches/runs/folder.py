"""Claim a run folder: lock it, and refuse it if it holds another run."""

import json
import os
from pathlib import Path
from typing import Any, Protocol

from omegaconf import OmegaConf

from megatron_patches.errors import UserError
from megatron_patches.formats import RUN, write_atomically
from megatron_patches.locks import lock
from megatron_patches.runs.store import FINISHED_FILE

CONFIG_FILE = "config.yaml"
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
        settings, defaults = json.loads(json.dumps((settings, defaults or {})))
        known = (self.path / RUN.file).exists()
        foreign = [] if known else [file for name in _OVERWRITTEN for file in self.path.glob(name)]
        if foreign and not (self.path / RUN.file).exists():  # another job may just have begun
            raise UserError(
                f"{self.path} holds {foreign[0].name}, which is not from a run. Choose another run.dir."
            )
        self._lock = lock(self.path, f"{self.path} is in use by another job")
        self.info: dict[str, Any] = {"wandb_id": os.urandom(6).hex()}
        if (self.path / RUN.file).exists():
            saved = RUN.read(self.path)
            if self._has_trained():
                before, now = saved["settings"], settings
                if before.get("balancer") == now.get("balancer"):
                    before = {key: value for key, value in defaults.items() if key in now} | before
                if content and saved.get(CONTENT):
                    before, now = before | {"data": saved[CONTENT]}, now | {"data": content}
                _refuse_differences(self.path, before, now, flags.changes(saved) if flags else None)
                self.info = saved
        self.info |= {"settings": settings, "layout": layout, "experiment": config["experiment"]}
        self.info |= {CONTENT: content} | (flags.facts if flags else {})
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

    def _has_trained(self) -> bool:
        steps = self.path / "steps.bin"
        return (steps.exists() and steps.stat().st_size > 0) or any(self.path.glob(f"{CHECKPOINTS}/iter_*"))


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
