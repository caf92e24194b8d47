"""Find the run that a config without `run.dir` goes on with."""

import contextlib
import glob
from pathlib import Path
from typing import Any

from megatron_patches.checkpoint import imported
from megatron_patches.config import Config, load_config
from megatron_patches.config.reader import START_FLAGS
from megatron_patches.config.schema import has_default_folder
from megatron_patches.data.selection import select_data
from megatron_patches.errors import UserError
from megatron_patches.formats import CONFIG_FILE, RUN
from megatron_patches.megatron_args import muon, recipe, table
from megatron_patches.megatron_args.flags import Flags, is_default, read_flags
from megatron_patches.megatron_args.router_flags import SCORES

#: Free flags that still tell runs apart: a folder compares the data's content, and where the run began.
_DATA_AND_START = (*recipe.DATA_FLAGS, *START_FLAGS)


def in_its_folder(config: Config) -> Config:
    """The config in the default folder of an earlier job that differs only in settings that may change.

    A default folder is named by a hash of all of its first job's settings, so the name cannot tell.
    """
    folder = Path(config.run.dir)
    if not has_default_folder(config) or (folder / RUN.file).exists():
        return config
    pattern = glob.escape(folder.name.rpartition("-")[0]) + "-" + "[0-9a-f]" * 6
    runs = sorted(run for run in folder.parent.glob(pattern) if _is_same_run(config, run))
    if len(runs) > 1:
        raise UserError(
            f"{' and '.join(map(str, runs))} hold runs with these settings. "
            f"Choose one, as in run.dir={runs[0]}, or a new folder."
        )
    return config.in_folder(runs[0]) if runs else config


def changed_flags(before: Config, now: Config) -> set[str]:
    """The flags that two configs give different values. One that is set to its default counts as unset."""
    old, new = _set_flags(before), _set_flags(now)
    return {name for name in old | new if old.get(name) != new.get(name)}


def _is_same_run(config: Config, run: Path) -> bool:
    with contextlib.suppress(UserError):
        saved = load_config(run / CONFIG_FILE)
        flags = changed_flags(saved, config)
        if imported.is_start_of(config.megatron.get("pretrained_checkpoint"), run):
            flags.discard("pretrained_checkpoint")  # its folder may have moved
        return (
            _our_fixed_settings(saved) == _our_fixed_settings(config)
            and not any(table.entry(name).resume != "free" or name in _DATA_AND_START for name in flags)
            and (saved.data == config.data or _holds_data_of(run, config))
        )
    return False


def _holds_data_of(run: Path, config: Config) -> bool:
    """Whether the run was trained on the config's prepared data, under another path."""
    data = select_data(config.data, lambda line: None)
    return bool(data.tokenizer) and RUN.read(run)["settings"].get("data") == data.fingerprint


def _our_fixed_settings(config: Config) -> Any:
    return config.balancer_settings(), config.architecture


def _set_flags(config: Config) -> Flags:
    user = read_flags(config.megatron)
    flags = recipe.default_flags(config.architecture) | muon.defaults(user) | user
    flags[SCORES] = flags.get(SCORES) or config.balancer.score_function  # Megatron's default is not ours
    return {name: value for name, value in flags.items() if not is_default(name, value)}
