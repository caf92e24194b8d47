"""Refuse a job that would fail at its start, for all that this machine can see. Nothing is written."""

import os
from importlib.machinery import PathFinder
from pathlib import Path

from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

from megatron_patches.config import Config
from megatron_patches.data import checks
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import packages, support
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.train import splits
from megatron_patches.train.job import Job

_TOKENIZER_FILES = ("tokenizer_model", "vocab_file", "merge_file", "metadata_path")


def check_packages(config: Config, user: Flags, ready: bool, image: str | None) -> list[str]:
    """Refuse flags whose packages are missing here. Returns what to say of those that an image must bring."""
    if image:
        names = dict.fromkeys(need.package for need in packages.needs(user))
        return [f"Not checked, as only a job can: that {image} has {', '.join(names)}."] if names else []
    packages.refuse_missing(user)
    if ready:
        # Not by `sys.modules`, in which `plan` has hidden it from Megatron.
        support.refuse_flags(config.architecture, user, bool(PathFinder.find_spec("transformer_engine")))
    return []


def check_data(job: Job, image: str | None) -> None:
    """Refuse data that have changed since they were prepared, or that the tokenizer does not fit."""
    prefixes = splits.local_prefixes(job.run_config.data.dataset)
    checks.fingerprints(prefixes)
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


def require_writable(folder: Path) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"The run cannot be written to {existing}. Choose another run.dir.")
