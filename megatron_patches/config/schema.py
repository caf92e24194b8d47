"""The settings that are ours. Those under `megatron:` are checked by Megatron's parser."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from megatron_patches.balancers import DEFAULT_BALANCER, Balancer
from megatron_patches.balancers.lookup import config_name, find_balancer, is_import_path
from megatron_patches.config.families import STOCK, families, with_family_flags
from megatron_patches.config.reader import (
    START_FLAGS,
    Tree,
    apply_overrides,
    canonical,
    is_runs_config,
    locate,
    merge,
    read_tree,
)
from megatron_patches.config.values import build, choose, convert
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
    balancer: Balancer = DEFAULT_BALANCER
    schedule: list[GainChange] = field(default_factory=list)
    #: That of a family in model/, or `megatron`.
    architecture: str = "qwen3.8-next"
    #: `fused` is `auto`, with the kernels that have yet to pass and win on a GPU.
    kernels: Literal["auto", "fused", "megatron"] = "auto"
    device: Literal["auto", "cuda", "cpu"] = "auto"
    #: Data sets, or weights and data sets in turn.
    data: list[str] = field(default_factory=list)
    #: Refuse a job that would read a data set more often. Without it, only `plan` has a limit.
    max_epochs: float | None = None
    run: RunSettings = field(default_factory=RunSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    megatron: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_epochs is not None and not self.max_epochs > 0:
            raise ValueError(f"max_epochs must be positive, got {self.max_epochs}")

    def balancer_at(self, step: int) -> Balancer:
        """The rule for the update of `step`, with the gain schedule applied."""
        scales = [change.scale for change in self.schedule if change.step <= step]
        return self.balancer.scaled(scales[-1]) if scales else self.balancer

    def in_folder(self, folder: str | Path) -> "Config":
        return replace(self, run=replace(self.run, dir=str(Path(folder).expanduser())))

    def balancer_settings(self) -> Tree:
        """The balancer's part of a run's identity."""
        rule = self.to_tree()["balancer"]
        return {"balancer": rule.pop("name")} | {f"balancer.{name}": value for name, value in rule.items()}

    def balancer_defaults(self) -> Tree:
        """What a run had for a setting that did not exist when it began."""
        optional = (setting for setting in fields(self.balancer) if setting.default is not MISSING)
        return {f"balancer.{setting.name}": setting.default for setting in optional}

    def to_tree(self) -> Tree:
        """The form that `build_config` reads back."""
        tree = asdict(self)
        tree["balancer"].pop("name", None)  # a rule's own may be a field
        tree["balancer"] = {"name": config_name(self.balancer), **tree["balancer"]}
        if schedule := tree.pop("schedule"):
            tree["balancer"]["schedule"] = schedule
        if self.max_epochs is None:
            del tree["max_epochs"]  # a default folder's name is a hash of this tree
        return tree


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Config:
    """The config in a file, run folder or preset, with `key=value` overrides applied."""
    path, overrides = locate(str(source), Path()), list(overrides)
    tree, given = read_tree(path), apply_overrides({}, overrides).get("megatron")
    if is_runs_config(path) and isinstance(given, dict) and any(map(given.get, START_FLAGS[:2])):
        for name in START_FLAGS:  # how that run began says nothing of this start
            tree.get("megatron", {}).pop(name, None)
    config = build_config({"experiment": path.stem} | apply_overrides(tree, overrides))
    return config.in_folder(config.run.dir or default_folder(config, config.to_tree()))


def build_config(tree: Tree) -> Config:
    tree = merge({}, tree)
    balancer, schedule = _build_balancer(tree.pop("balancer", {}))
    known = [setting.name for setting in fields(Config) if setting.name != "schedule"]
    for key in tree:
        if key not in known:
            hint = " Megatron's flags go under 'megatron:', and a balancer's settings under 'balancer:'."
            raise UserError(f"{unknown('key', key, [*known, 'extends'])}{hint}")
    config = build(Config, tree, "")
    architecture = choose(config.architecture, (*families(), STOCK), "architecture")
    flags = with_family_flags(architecture, config.megatron)
    return replace(config, balancer=balancer, schedule=schedule, architecture=architecture, megatron=flags)


def config_for_script(
    balancer: str | Tree | Balancer | Config | None, run_dir: str | Path, run: Tree, **settings: Any
) -> Config:
    """The config of a run whose script builds the model. A rule object is used as it is."""
    run = run | ({"dir": run_dir} if run_dir else {})
    if isinstance(balancer, Config):
        return replace(balancer, run=build(RunSettings, asdict(balancer.run) | run, "run"))
    if isinstance(balancer, type):
        raise UserError(f"The balancer must be an instance, as in {balancer.__name__}().")
    tree = {"architecture": "megatron", "kernels": "megatron", "run": run} | settings
    if balancer is None or isinstance(balancer, Balancer):
        return replace(build_config(tree), balancer=balancer or DEFAULT_BALANCER)
    return build_config(tree | {"balancer": balancer})


def _build_balancer(tree: Tree) -> tuple[Balancer, list[GainChange]]:
    tree = dict(tree)
    name = str(tree.pop("name", DEFAULT_BALANCER.name)).strip()
    rule = find_balancer(name if is_import_path(name) else canonical(name))
    schedule = convert(tree.pop("schedule", None), list[GainChange], "balancer.schedule")
    if schedule and not rule.gains:
        raise UserError(f"balancer.schedule: '{rule.name}' has no gains to schedule.")
    if any(before.step >= after.step for before, after in pairwise(schedule)):
        raise UserError("balancer.schedule must list its steps in rising order.")
    return build(rule, tree, "balancer", also_known=("name", "schedule")), schedule


def default_folder(config: Config, settings: Tree) -> str:
    """Name a run folder after a hash of the settings."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
    return f"runs/{config.experiment}-{config.balancer.name}-{digest[:6]}"


def has_default_folder(config: Config) -> bool:
    """Whether `load_config` has chosen the folder."""
    unset = replace(config, run=replace(config.run, dir=""))
    return config.run.dir == default_folder(unset, unset.to_tree())
