"""The settings that are ours. Those under `megatron:` are checked by Megatron's parser."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from megatron_patches.balancers import BALANCERS, Balancer, IDBalancer
from megatron_patches.config.reader import Tree, canonical, locate, merge, read_tree
from megatron_patches.config.values import build, convert
from megatron_patches.errors import UserError, unknown


@dataclass(frozen=True)
class GainChange:
    """From the update of step `step` on, the balancer's gains are multiplied by `scale`."""

    step: int
    scale: float

    def __post_init__(self) -> None:
        if self.step < 1:
            raise ValueError(f"step must be at least 1, got {self.step}")
        if self.scale < 0:
            raise ValueError(f"scale must not be negative, got {self.scale}")


@dataclass(frozen=True)
class RunSettings:
    dir: str = ""
    #: Keep per-expert counts and biases every N steps.
    loads_every: int = 100
    #: Compute the costly signals every N steps.
    signals_every: int = 100
    #: The window, in steps, for dead experts and bias drift.
    window: int = 1000

    def __post_init__(self) -> None:
        for name in ("loads_every", "signals_every", "window"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")


@dataclass(frozen=True)
class WandbSettings:
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        if self.project and re.search(r"[/\\#?%:]", self.project):
            raise ValueError("project must hold none of / \\ # ? % : (a team goes in wandb.entity)")


@dataclass(frozen=True)
class Config:
    #: Names the default run folder and wandb group; by default the config's file name.
    experiment: str = "run"
    balancer: Balancer = field(default_factory=IDBalancer)
    schedule: list[GainChange] = field(default_factory=list)
    architecture: Literal["qwen3.8-next", "qwen3-next", "megatron"] = "qwen3.8-next"
    kernels: Literal["auto", "megatron"] = "auto"
    device: Literal["auto", "cuda", "cpu"] = "auto"
    #: Data sets, or weights and data sets in turn.
    data: list[str] = field(default_factory=list)
    run: RunSettings = field(default_factory=RunSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    megatron: dict[str, Any] = field(default_factory=dict)

    def balancer_at(self, step: int) -> Balancer:
        """The rule for the update of `step`, with the gain schedule applied."""
        scales = [change.scale for change in self.schedule if change.step <= step]
        return self.balancer.scaled(scales[-1]) if scales else self.balancer

    def in_folder(self, folder: str | Path) -> "Config":
        return replace(self, run=replace(self.run, dir=str(Path(folder).expanduser())))

    def to_tree(self) -> Tree:
        """The form that `build_config` reads back."""
        tree = asdict(self)
        tree["balancer"] = {"name": self.balancer.name, **tree["balancer"]}
        if schedule := tree.pop("schedule"):
            tree["balancer"]["schedule"] = schedule
        return tree


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """The config in a file or preset, with `key=value` overrides applied."""
    name = locate(str(source), Path()).stem
    config = build_config({"experiment": name} | read_tree(source, overrides))
    return config.in_folder(config.run.dir or default_folder(config, config.to_tree()))


def build_config(tree: Tree) -> Config:
    tree = merge({}, tree)
    balancer, schedule = _build_balancer(tree.pop("balancer", {}))
    known = [setting.name for setting in fields(Config) if setting.name != "schedule"]
    for key in tree:
        if key not in known:
            hint = " Megatron's flags go under 'megatron:', and a balancer's settings under 'balancer:'."
            raise UserError(f"{unknown('key', key, [*known, 'extends'])}{hint}")
    return replace(build(Config, tree, ""), balancer=balancer, schedule=schedule)


def _build_balancer(tree: Tree) -> tuple[Balancer, list[GainChange]]:
    tree = dict(tree)
    name = canonical(tree.pop("name", IDBalancer.name))
    if name not in BALANCERS:
        raise unknown("balancer", name, BALANCERS)
    schedule = convert(tree.pop("schedule", None), list[GainChange], "balancer.schedule")
    if schedule and not BALANCERS[name].gains:
        raise UserError(f"balancer.schedule: '{name}' has no gains to schedule.")
    if any(before.step >= after.step for before, after in pairwise(schedule)):
        raise UserError("balancer.schedule must list its steps in rising order.")
    return build(BALANCERS[name], tree, "balancer", also_known=("name", "schedule")), schedule


def default_folder(config: Config, settings: Tree) -> str:
    """The same command resumes its folder, and any other command gets a folder of its own."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
    return f"runs/{config.experiment}-{config.balancer.name}-{digest[:6]}"
