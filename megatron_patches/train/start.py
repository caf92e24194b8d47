"""Where a job starts, and the refusals that its checkpoints call for. This only reads, and needs no ranks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_patches.checkpoint import find, imported, repair, verify
from megatron_patches.config import Config
from megatron_patches.config.reader import START_FLAGS
from megatron_patches.data import checks, recorded
from megatron_patches.data.tokenizer import load_recorded
from megatron_patches.errors import UserError
from megatron_patches.hooks.checkpoints import is_in_run_folder, not_whole
from megatron_patches.megatron_args import batches, saved_layout
from megatron_patches.megatron_args.flags import Flags, with_defaults
from megatron_patches.model.fast_path import stock_parts_of_job
from megatron_patches.runs.folder import CHECKPOINTS

#: In the order in which Megatron tries them.
_SOURCES = ("load", "pretrained_checkpoint")


def check_start(config: Config, flags: Flags, prefixes: list[str]) -> None:
    """Refuse a job that cannot start from its checkpoint. It reads no tensor: the ranks verify those.

    `flags` are those of `recipe.assemble`, and `prefixes` the data sets on this machine.
    """
    origin(flags)
    root, last_step = Path(config.run.dir, CHECKPOINTS), batches.total_steps(vars(with_defaults(flags)))
    choice = repair.choose(find.newest_first(root), verify.quick_damage)
    repair.refuse_if_all_are_lost(root, choice)
    if choice.checkpoint:
        if (step := find.step_of(choice.checkpoint)) > last_step:
            raise UserError(
                f"{config.run.dir} is already at step {step}, past megatron.train_iters={last_step}."
            )
        return
    if (start := _source(flags)) is None:
        return
    name, source = start
    if reason := verify.quick_damage(source, is_in_run_folder(source)):
        raise not_whole(source, reason)
    _check_tokenizer(source.parent.parent, prefixes)
    counts_anew = any(flags.get(flag) for flag in ("finetune", "skip_train", "override_ckpt_iteration"))
    if (
        name == "load"
        and not counts_anew
        and source.name != find.RELEASE
        and find.step_of(source) >= last_step
    ):
        raise UserError(
            f"megatron.load is at step {find.step_of(source)}, and this run ends at step {last_step}. Raise "
            "megatron.train_iters, or use megatron.pretrained_checkpoint to count from 0."
        )


def continued_checkpoint(config: Config, flags: Flags) -> Path | None:
    """The checkpoint whose optimizer state the job will load, if any."""
    if flags.get("skip_train"):
        return None
    if own := find.last_whole(Path(config.run.dir, CHECKPOINTS)):
        return own
    name, source = _source(flags) or (None, None)
    is_fresh = flags.get("finetune") or flags.get("no_load_optim")
    return source if source and name == "load" and not is_fresh and source.name != find.RELEASE else None


def first_checkpoint(config: Config, flags: Flags) -> Path | None:
    """The checkpoint of `load` or `pretrained_checkpoint`, until the run has one of its own."""
    start = None if find.last_whole(Path(config.run.dir, CHECKPOINTS)) else _source(flags)
    return start[1] if start else None


def check_layout_can_load(checkpoint: Path, config: Config, flags: Flags) -> None:
    """Refuse `flags`, which are those of `recipe.assemble`, unless their layout can load `checkpoint`."""
    values = vars(with_defaults(flags))
    for name in {"bf16", "transformer_impl"} - config.megatron.keys():
        del values[name]  # the machine that trains decides it
    saved_layout.check_layout_can_load(checkpoint, values, stock_parts_of_job(config, values, checkpoint))


def origin(flags: Mapping[str, Any], run: str | None = None) -> str | None:
    """Where the run's first job starts, as the user wrote it: the source may be gone when the run resumes.

    An imported model goes by its content, so its folder may move.
    """
    sources = [
        f"{name}={imported.name_of(flags[name], run) or Path(flags[name])}"
        for name in _SOURCES
        if flags.get(name)
    ]
    options = [f"{name}={flags[name]}" for name in START_FLAGS if name not in _SOURCES and flags.get(name)]
    if options and not sources:
        raise UserError(
            f"megatron.{options[0]} needs megatron.load. A run always resumes from its last checkpoint; "
            "to start from anything else, choose a new run.dir and add megatron.load=RUN."
        )
    return " ".join(sources + options) or None


def _source(flags: Flags) -> tuple[str, Path] | None:
    """The flag that Megatron follows, and its checkpoint. Without any, it would start from random weights."""
    roots = {name: Path(flags[name]) for name in _SOURCES if flags.get(name)}
    for name, root in roots.items():
        if source := find.pointed_at(root, flags.get("ckpt_step")):
            return name, source
    if roots:
        raise UserError(
            f"{root} holds no checkpoint. Name a run folder, or the folder with Megatron's iter_* folders."
        )
    return None


def _check_tokenizer(folder: Path, prefixes: list[str]) -> None:
    """Refuse prepared data whose ids mean something else to the model in a run or an imported folder."""
    theirs, data = recorded.record_in(folder), checks.common_tokenizer(prefixes)
    if not (theirs and data) or theirs["sha256"] == data[1]["sha256"]:
        return
    if not recorded.gives_same_ids(load_recorded(folder, theirs), load_recorded(*data)):
        raise UserError(
            f"The data's tokenizer does not fit the model in {folder}, which was trained with "
            f"another. Prepare the data with --tokenizer {folder}."
        )
