"""A config, checked and turned into Megatron's arguments and run config. Nothing is written."""

import os
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.training import argument_utils

from megatron_patches.checkpoint import find
from megatron_patches.compat import skipping
from megatron_patches.config import Config
from megatron_patches.data import builtin, checks
from megatron_patches.data.selection import Selection, select_data
from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args import (
    batches,
    documents,
    layout,
    packages,
    param_memory,
    recipe,
    support,
    table,
)
from megatron_patches.megatron_args.balancer_flags import prepare_routers, refuse_unsupported
from megatron_patches.megatron_args.default_folder import in_its_folder
from megatron_patches.megatron_args.flags import Flags, parse, read_flags
from megatron_patches.megatron_args.identity import RunIdentity
from megatron_patches.model.attention import causal_attention
from megatron_patches.runs.folder import CHECKPOINTS
from megatron_patches.runs.place import run_around
from megatron_patches.train import splits
from megatron_patches.train.epochs import check_epochs
from megatron_patches.train.model_config import model_config

NO_DATA = "No data is set. Run `idbal prepare`, then add data=FOLDER."


@dataclass
class Job:
    config: Config
    hardware: Hardware
    data: Selection
    flags: Flags
    args: Namespace
    #: Megatron's `PretrainConfigContainer`.
    run_config: Any
    #: What the job says at its start.
    notes: list[str]

    def resolved_flags(self) -> Flags:
        """The `megatron:` section to save: typed, under Megatron's own names, and valid on any machine."""
        return read_flags(self.config.megatron)


def build_job(
    config: Config, hardware: Hardware, say: Callable[[str], None], pretended_ranks: int | None = None
) -> Job:
    """Check a config and build its job. This sets Megatron's global arguments, so it runs once.

    With `pretended_ranks` the job will not train here: it needs neither data nor the memory.
    """
    user, config = read_flags(config.megatron), in_its_folder(config)
    support.refuse_flags(config.architecture, user, hardware.transformer_engine)
    layout.check_values(user)
    _refuse_writing_into_other_runs(config, user)
    ranks, needs_data = pretended_ranks or int(os.environ.get("WORLD_SIZE", "1")), not pretended_ranks
    if needs_data:
        packages.refuse_missing(user)
        param_memory.refuse_if_too_large(user, hardware, ranks)
    start = start_step(config, user)
    layout.check_layout(layout.from_step(user, start), ranks)
    data = _select_data(config, user, say, needs_data)
    flags = recipe.assemble(config, user, hardware, data)
    flags |= splits.validation_flags(flags, user)
    has_data = any(map(flags.get, recipe.DATA_FLAGS))
    if not has_data and not flags.get("tokenizer_type"):
        rows = flags.get("padded_vocab_size") or flags.get("vocab_size")
        if not rows:
            raise UserError("The vocabulary's size is unknown. Set data or megatron.padded_vocab_size.")
        flags |= {"tokenizer_type": "NullTokenizer", "vocab_size": rows}
    if not flags.get("tokenizer_type"):
        raise UserError(
            "A plain Megatron data set brings no tokenizer. Set megatron.tokenizer_type and its flags."
        )
    if not hardware.transformer_engine and flags["transformer_impl"] not in ("local", None):
        raise UserError(
            "megatron.transformer_impl needs Transformer Engine and a GPU, and one of them is missing."
        )

    with megatron_refusals():
        args, notes = parse(flags, pretended_ranks), support.notes(config, user, flags)
        derived = flags.keys() - recipe.OUR_DEFAULTS
        if kept := needs_data and RunIdentity(config, args, None, user).kept_defaults(derived):
            notes += [
                f"megatron.{name} stays {value}, as this run began; it would now be {getattr(args, name)}."
                for name, value in kept.items()
            ]
            args, flags = parse(flags | dict.fromkeys(kept), defaults=kept), flags | kept
        prepare_routers(args, flags)
        refuse_unsupported(args, config.balancer)
        _prepare_skipped_steps(args)
        documents.apply_patches(args, causal_attention)
        model = model_config(config, args, flags, notes)
        data_config = argument_utils.gpt_data_config_from_args(args)
        run_config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data_config)
        run_config.validate()
    if has_data:
        checks.require_whole(splits.local_prefixes(run_config.data.dataset))
        checks.common_tokenizer(splits.local_prefixes(run_config.data.dataset))
        splits.refuse_empty_parts(run_config.data.dataset)
    if needs_data and config.max_epochs and args.rank == args.world_size - 1:
        check_epochs(args, run_config.data.dataset, start, config.max_epochs)
    return Job(config, hardware, data, flags, args, run_config, notes)


def start_step(config: Config, user: Flags) -> int:
    """The step after which this job will start, as far as the checkpoints' trackers tell."""
    roots = [Path(config.run.dir, CHECKPOINTS)]
    if user.get("load") and not user.get("finetune"):
        roots += [Path(user["load"]).expanduser() / part for part in (CHECKPOINTS, "")]
    last = next(filter(None, map(find.announced, roots)), None)
    if last is None:
        return 0
    return (last.parent != roots[0] and user.get("ckpt_step")) or find.step_of(last)


@contextmanager
def megatron_refusals() -> Iterator[None]:
    """Turn the assertions with which Megatron refuses settings into a `UserError`."""
    try:
        yield
    except (AssertionError, ValueError, RuntimeError, ImportError) as error:
        if isinstance(error, UserError):
            raise
        reason = " ".join(str(error).split()) or traceback.extract_tb(error.__traceback__)[-1].line
        raise UserError(f"Megatron refuses these settings: {reason}") from error


def _select_data(config: Config, user: Flags, say: Callable[[str], None], needed: bool) -> Selection:
    own = [name for name in recipe.DATA_FLAGS if user.get(name)]
    if own and config.data not in ([], [builtin.NAME]):
        raise UserError(f"Both data and megatron.{own[0]} are set. Keep one.")
    if needed and not own and not config.data:
        raise UserError(NO_DATA)
    if not own or own == ["data_path"]:
        return select_data(user.get("data_path") or config.data, say)
    return Selection(fingerprint=[f"{name}={user[name]}" for name in own])


def _prepare_skipped_steps(args: Namespace) -> None:
    if batches.total_steps(vars(args)) in args.iterations_to_skip:
        raise UserError(
            "megatron.iterations_to_skip holds the last step, after which Megatron might not save. "
            "Change megatron.train_iters instead."
        )
    if args.iterations_to_skip:
        skipping.skip_steps_in_every_layout()


def _refuse_writing_into_other_runs(config: Config, user: Flags) -> None:
    for name in filter(user.get, (*table.OUTPUT_FLAGS, "data_cache_path")):
        run = run_around(Path(user[name]).expanduser() / "file")
        if run and run != Path(config.run.dir).resolve():
            raise UserError(
                f"megatron.{name}={user[name]} is in the folder of another run, {run}. "
                f"Set megatron.{name}={Path(config.run.dir, Path(user[name]).name)}."
            )
