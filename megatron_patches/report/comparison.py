"""Line runs up: one window of steps for all, and the seeds of each setting together."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from megatron_patches.errors import UserError
from megatron_patches.metrics.signals import Array
from megatron_patches.metrics.summary import LAST
from megatron_patches.runs.store import FINISHED_FILE, Run, load_run

SEED = "megatron.seed"
COLOURS = {
    "id": "#1565d8",
    "adaptive": "#111827",
    "sign": "#e0561b",
    "quantile": "#0f9d6e",
    "aux_loss": "#a347ba",
    "frozen": "#1fa8c4",
    "none": "#7a5c45",
}
#: For further settings of one balancer, and for balancers that have no colour above.
SPARE_COLOURS = ("#d9a400", "#d6336c", "#1b2a5b", "#74a812", "#8b1a1a", "#6fa8f5", "#f08fb4", "#006064")


@dataclass(frozen=True)
class Member:
    """One run, cut to the common window."""

    name: str
    run: Run
    records: Array
    loads: Array
    validation: Array

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.info["settings"] | self.run.info["layout"]


@dataclass(frozen=True)
class Setting:
    """The runs that differ only in their seed."""

    name: str
    balancer: str
    colour: str
    members: list[Member]


class Comparison:
    def __init__(self, folders: Sequence[Path]) -> None:
        runs = list({run.folder.resolve(): run for run in map(load_run, folders)}.values())
        for run in runs:
            if len(run.records) == 0:
                raise UserError(f"{run.folder} has not finished a step yet.")
        self.first = max(_span(run)[0] for run in runs)
        self.last = min(_span(run)[1] for run in runs)
        names = _short_names([Path(os.path.abspath(run.folder)) for run in runs])  # noqa: PTH100
        self.members = [
            Member(name, run, *map(self._cut, (run.records, run.loads, run.validation)))
            for name, run in zip(names, runs, strict=True)
        ]
        if not all(len(member.records) for member in self.members):
            raise UserError(f"The runs have no step in common: {self._spans()}.")
        steps = self.last - self.first + 1
        #: How many of the last steps the final figures are the mean of.
        self.final = LAST if steps >= 2 * LAST else max(1, steps // 10)
        self.settings = _settings(self.members)

    @property
    def window(self) -> str:
        return f"Steps {self.first:,} to {self.last:,}"

    def notes(self) -> list[str]:
        """What the reader must know before trusting the figures."""
        notes = []
        if len({_span(member.run) for member in self.members}) > 1:
            notes.append(
                f"The runs differ in length ({self._spans()}), so they are compared on their common "
                f"window, {self.window.lower()}."
            )
        unfinished = [m.name for m in self.members if not (m.run.folder / FINISHED_FILE).exists()]
        if unfinished:
            notes.append(f"Still running or stopped early: {', '.join(unfinished)}.")
        if self.differences().keys() & {"data", "tokenizer"}:
            notes.append("The data or the tokenizer differs, so the losses cannot be compared.")
        if any(len(setting.members) > 1 for setting in self.settings):
            notes.append("The seeds of one setting are shown as their median and range.")
        return notes

    def differences(self) -> dict[str, list[str]]:
        """Each key in which the runs differ, with its value or values in each setting."""
        each = [[member.settings for member in setting.members] for setting in self.settings]
        everyone = [settings for seeds in each for settings in seeds]
        keys = sorted({key for settings in everyone for key in settings})
        return {
            key: [", ".join(dict.fromkeys(_text(settings.get(key)) for settings in seeds)) for seeds in each]
            for key in keys
            if any(settings.get(key) != everyone[0].get(key) for settings in everyone)
        }

    def _cut(self, table: Array) -> Array:
        start, end = np.searchsorted(table["step"], (self.first, self.last + 1))
        return table[start:end]

    def _spans(self) -> str:
        return "; ".join("{}: {:,} to {:,}".format(m.name, *_span(m.run)) for m in self.members)


def median_and_range(values: Iterable[Any]) -> tuple[Any, Any, Any]:
    """The median, least and greatest over the first axis, the seeds. NaN in one gives NaN."""
    stacked = np.array(list(values))
    if len(stacked) == 1:
        return stacked[0], stacked[0], stacked[0]
    return np.median(stacked, axis=0), stacked.min(0), stacked.max(0)


def _span(run: Run) -> tuple[int, int]:
    return int(run.records["step"][0]), int(run.records["step"][-1])


def _short_names(paths: list[Path]) -> list[str]:
    """The fewest last parts of each path that tell it from the others."""
    names = []
    for path in paths:
        others = [other.parts for other in paths if other != path]
        depth = 1
        while any(parts[-depth:] == path.parts[-depth:] for parts in others):
            depth += 1
        names.append(_printable(str(Path(*path.parts[-depth:]))))
    return names


def _settings(members: list[Member]) -> list[Setting]:
    groups = []
    for same in _split(members, lambda m: m.run.info["settings"] | {SEED: None}):
        # A seed that comes twice is a repeat, perhaps in another layout, and not one more sample.
        for seeds in [same] if _all_seeds_differ(same) else _split(same, lambda m: m.run.info["layout"]):
            groups += [seeds] if _all_seeds_differ(seeds) else [[member] for member in seeds]
    unused, spare = dict(COLOURS), cycle(SPARE_COLOURS)
    settings = []
    for seeds in groups:
        balancer = _printable(seeds[0].settings["balancer"])
        colour = unused.pop(balancer, None) or next(spare)
        settings.append(Setting(_group_name(seeds, members), balancer, colour, seeds))
    return settings


def _split(members: list[Member], key: Callable[[Member], Any]) -> list[list[Member]]:
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(json.dumps(key(member), sort_keys=True), []).append(member)
    return list(groups.values())


def _all_seeds_differ(members: list[Member]) -> bool:
    return len({member.settings.get(SEED) for member in members}) == len(members)


def _group_name(seeds: list[Member], everyone: list[Member]) -> str:
    names = [member.name for member in seeds]
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    tells_apart = prefix and sum(member.name.startswith(prefix) for member in everyone) == len(names)
    return f"{prefix}*" if len(names) > 1 and tells_apart else ", ".join(names)


def _text(value: Any) -> str:
    return "unset" if value is None else _printable(value if isinstance(value, str) else json.dumps(value))


def _printable(text: str) -> str:
    """Replace what a folder's name can hold and text cannot: line breaks, terminal codes, bad bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
