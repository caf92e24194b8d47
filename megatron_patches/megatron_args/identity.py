"""A run's identity: the settings that must stay the same when it resumes, also across releases."""

import contextlib
import functools
import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing

from megatron_patches.checkpoint import find
from megatron_patches.config import Config
from megatron_patches.config.reader import read_tree
from megatron_patches.errors import UserError
from megatron_patches.formats import CONFIG_FILE, RUN
from megatron_patches.megatron_args import batches, documents, support, table
from megatron_patches.megatron_args.flags import Flags, default_of, is_default, is_flag, plain
from megatron_patches.megatron_args.parallel import CP, EP, PP, TP
from megatron_patches.megatron_args.router_flags import (
    BIAS,
    COEFFICIENT,
    KIND,
    PRE_SOFTMAX,
    SCORES,
    router_settings,
)
from megatron_patches.megatron_args.saved_routing import GIVEN, UNLISTED
from megatron_patches.runs.folder import FLAG

_SECRET = re.compile(r"(api|access|secret|private|wandb)_?key|(^|_)(hf|auth|access|api)_token$|secret|passw")
_LAYOUT = (
    *("world_size", TP, PP, CP, EP, "micro_batch_size", "recompute_granularity", "transformer_impl"),
    "train_iters",
)


def public_arguments(args: Namespace) -> dict[str, Any]:
    """Megatron's arguments as JSON values, without any that a script added for a credential."""
    return {name: plain(value) for name, value in sorted(vars(args).items()) if not _SECRET.search(name)}


class RunIdentity:
    """What a job tells its run folder. `given` holds the user's flags; of a script they are unknown."""

    def __init__(self, config: Config, args: Namespace, data: Any, given: Flags | None = None) -> None:
        self.folder, self.checkpoints = Path(config.run.dir), args.save
        self.given = None if given is None else _set_in(given)
        values = {name: value for name, value in public_arguments(args).items() if not name.startswith("_")}
        self.fixed = {name: value for name, value in values.items() if table.entry(name).resume == "fixed"}
        listed = {name: value for name, value in values.items() if _is_listed(name, value)}
        if values[batches.SCHEDULE]:
            del self.fixed["global_batch_size"]  # Megatron derives one from the layout, and never uses it
        # These are listed only where they differ from the balancer's own, which every earlier release used.
        self.usual = {
            name: router_settings(config.balancer)[name] for name in (SCORES, BIAS, KIND, COEFFICIENT)
        }
        self.routing = {name: values[name] for name in self.usual}
        listed |= {name: value for name, value in self.routing.items() if value != self.usual[name]}

        self.settings = config.balancer_settings() | {"architecture": config.architecture, "data": data}
        self.settings |= {FLAG + name: value for name, value in listed.items()}
        self.layout = {"kernels": config.kernels} | {FLAG + name: getattr(args, name) for name in _LAYOUT}
        unlisted = {name: value for name, value in self.fixed.items() if name not in listed}
        self.facts = {UNLISTED: unlisted, GIVEN: self.given}

    def changes(self, info: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The fixed flags in which this job differs from the run that `info` describes, with both values."""
        saved = {key.removeprefix(FLAG): value for key, value in info["settings"].items() if FLAG in key}
        routing = self.usual | {name: saved[name] for name in self.usual if name in saved}
        saved = info[UNLISTED] | saved if UNLISTED in info else self._saved_by_0_2_0(info, saved)
        for name, value in self.fixed.items():
            is_set = is_flag(name) and value is not None and not is_default(name, value)
            if name not in saved:  # it did not exist then
                saved[name] = default_of(name) if is_set and name in (self.given or [name]) else value
        saved, now = saved | routing, self.fixed | self.routing
        if now[SCORES] != "softmax":  # it has no effect then
            del now[PRE_SOFTMAX]
        return {name: (saved[name], value) for name, value in now.items() if saved[name] != value}

    def kept_defaults(self, derived: Collection[str]) -> Flags:
        """The run's values of flags that nobody has set, and whose defaults have changed since it began.

        Empty if anything else differs too, such as a flag in `derived`: the folder then refuses the job.
        """
        if not ((self.folder / RUN.file).exists() and find.announced(Path(self.checkpoints))):
            return {}
        info = RUN.read(self.folder)
        kept = {name: before for name, (before, _) in self.changes(info).items() if is_flag(name)}
        given = info.get(GIVEN)
        if kept and given is None and (self.folder / CONFIG_FILE).exists():
            given = _set_in(read_tree(self.folder / CONFIG_FILE).get("megatron") or {})
        return {} if not given or kept.keys() & {*given, *(self.given or ()), *derived} else kept

    def _saved_by_0_2_0(self, info: dict[str, Any], saved: Flags) -> Flags:
        """Migrate the settings that release 0.2.0 recorded.

        That release recorded no null, missed some flags, and recorded others that it then ignored.
        """
        for name, value in _arguments_in(self.checkpoints).items():
            if name not in saved and (value is None or name in _history("unrecorded")):
                saved[name] = value
        for name in ignored_flags(info):
            if self.given is not None and not is_default(name, self.fixed[name]):
                raise UserError(
                    f"{self.folder} has trained without megatron.{name}, which release 0.2.0 ignored. "
                    f"To resume it, add megatron.{name}=null. To train with it, choose another run.dir."
                )
            saved[name] = self.fixed[name]
        if self.given is None:
            return saved
        job = info["settings"]["architecture"], info["layout"].get(f"{FLAG}transformer_impl") != "local"
        saved |= {name: False for name in documents.droppable(saved, job[1]) if not self.fixed[name]}
        return {name: value for name, value in saved.items() if not support.refusal(name, value, *job)}


def ignored_flags(info: dict[str, Any]) -> list[str]:
    """The flags that a run of release 0.2.0 has set to no effect, and that would have one now."""
    if UNLISTED in info:
        return []
    settings = info["settings"]
    names = ["reset_position_ids"] * (settings.get(f"{FLAG}position_embedding_type") != "learned_absolute")
    if info["layout"].get(f"{FLAG}transformer_impl") == "local":
        names += _history("ignored") + _history("ignored_in_qwen") * (settings["architecture"] != "megatron")
    return [name for name in names if not is_default(name, settings.get(FLAG + name))]


def _set_in(flags: Flags) -> list[str]:
    return [name for name, value in flags.items() if value is not None]


def _is_listed(name: str, value: Any) -> bool:
    is_new = name in _history("unrecorded") or (is_flag(name) and name not in table.entries())
    if value is None or (is_new and is_default(name, value)):
        return False
    return table.entry(name).resume == "fixed" or name in _history("recorded")


@functools.cache
def _history(part: str) -> list[str]:
    return list(table.read_yaml("history.yaml")[part].split())


def _arguments_in(checkpoints: str | None) -> Flags:
    for checkpoint in find.newest_first(Path(checkpoints)) if checkpoints else ():
        with contextlib.suppress(Exception):  # reading a cut file can raise nearly anything
            return public_arguments(dist_checkpointing.load_common_state_dict(str(checkpoint))["args"])
    return {}
