"""Refuse a job that would fail at its start, for all that this machine can see. Nothing is written."""

import os
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

from megatron_patches.checkpoint import contents
from megatron_patches.config import Config, load_config
from megatron_patches.data import checks
from megatron_patches.errors import UserError
from megatron_patches.formats import CONFIG_FILE, RUN
from megatron_patches.megatron_args import async_save, optimizer_state, packages, support, table
from megatron_patches.megatron_args.default_folder import changed_flags
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.identity import RunIdentity
from megatron_patches.runs.folder import FLAG, refuse_foreign, same_run
from megatron_patches.runs.place import run_around
from megatron_patches.train import identity, splits, start
from megatron_patches.train.job import Job
from megatron_patches.train.whole_model import sharded_weights

_TOKENIZER_FILES = ("tokenizer_model", "vocab_file", "merge_file", "metadata_path")


def check_packages(config: Config, user: Flags, ready: bool, image: str | None) -> list[str]:
    """Refuse flags whose packages are missing here. Returns what to say of those that an image must bring."""
    if image:
        names = dict.fromkeys(need.package for need in packages.needs(user))
        names |= {"nvidia-resiliency-ext": None} if user.get("async_save") else {}
        return [f"Not checked, as only a job can: that {image} has {', '.join(names)}."] if names else []
    packages.refuse_missing(user)
    async_save.refuse_if_impossible(user, gpu=True)
    if ready:
        # Not by `sys.modules`, in which `plan` has hidden it from Megatron.
        support.refuse_flags(config.architecture, user, bool(PathFinder.find_spec("transformer_engine")))
    return []


def check_tokenizer(job: Job, image: str | None) -> None:
    """Refuse a tokenizer that cannot be loaded, or that does not fit the data."""
    prefixes = splits.local_prefixes(job.run_config.data.dataset)
    for name in filter(job.flags.get, _TOKENIZER_FILES):
        is_hub_name = name == "tokenizer_model" and job.args.tokenizer_type == "HuggingFaceTokenizer"
        if not is_hub_name and not Path(job.flags[name]).exists():
            raise UserError(f"megatron.{name}: {job.flags[name]} does not exist.")
    if image and job.args.tokenizer_type != "NullTokenizer":
        return  # its library may only be in the image
    try:
        size = build_tokenizer(job.args).vocab_size
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise UserError(
            f"Megatron cannot load the {job.args.tokenizer_type}: {' '.join(str(error).split())[:300]} "
            "Correct the tokenizer's flags, or train on a folder of `idbal prepare`, which needs none."
        ) from error
    checks.require_fit(prefixes, size)


def precision_as_trained(config: Config, user: Flags) -> Flags:
    """`bf16: false` for a job that goes on with a CPU's fp32 run. A plan is otherwise for GPUs."""
    if config.device == "cuda" or user.get("bf16") is not None or user.get("fp16"):
        return {}
    for folder in filter(None, (config.run.dir, user.get("load"))):
        if (run := run_around(Path(folder).expanduser() / "file")) and RUN.read(run).get("tables"):
            return {} if RUN.read(run)["settings"].get(f"{FLAG}bf16", True) else {"bf16": False}
    return {}


def check_folder(job: Job, config: Config) -> None:
    """Refuse a folder that holds another run, and data that have changed since they were prepared."""
    folder, found = Path(config.run.dir), identity.identity_of(job)
    refuse_foreign(folder)
    content = identity.content(job, identity.fingerprints(job))
    same_run(folder, found.settings, content, config.balancer_defaults(), _UsersFlags(found, job, config))


@dataclass
class _UsersFlags:
    """Compares only flags that the user has changed. The rest may differ as this machine does."""

    identity: RunIdentity
    job: Job
    config: Config
    facts: dict[str, Any] = field(default_factory=dict)

    def changes(self, info: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        saved, found = load_config(self.identity.folder / CONFIG_FILE), self.identity.changes(info)
        for name in self.config.megatron.keys() - self.job.config.megatron.keys():  # left out of this job
            if table.entry(name).resume == "fixed":
                found[name] = saved.megatron.get(name), self.config.megatron[name]
        return {name: found[name] for name in sorted(found.keys() & changed_flags(saved, self.config))}


def check_checkpoints(job: Job, config: Config, flags: Flags, model: Any) -> None:
    """Refuse a start from another model's checkpoint, or from an optimizer with other settings."""
    if continued := start.continued_checkpoint(config, flags):
        optimizer_state.check_optimizer_can_load(continued, job.args)
        optimizer_state.check_muon_can_load(continued, job.args)
    source = start.first_checkpoint(config, flags)
    # These make the job's weights differ from those of the model that is built here.
    unknown = ("moe_use_upcycling", "use_checkpoint_args", *table.names(library="transformer_engine"))
    if source and not any(map(config.megatron.get, unknown)):
        contents.review_request(
            sharded_weights(model), str(source), config.balancer.biased, lambda own: [own]
        )


def require_writable(folder: Path) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"The run cannot be written to {existing}. Choose another run.dir.")
