"""A preset's pipeline stages, as in `decoder_last_pipeline_num_layers: 8/8/8/4`.

Such a split holds for that number of stages and layers only, so changing either gives equal stages.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron_patches.checkpoint import checksums, find, resharding, verify
from megatron_patches.errors import UserError
from megatron_patches.megatron_args.parallel import PP, parallel_sizes
from megatron_patches.runs.folder import CHECKPOINTS

LAST_STAGE = "decoder_last_pipeline_num_layers"
#: The other flags that split the layers unevenly.
BY_HAND = (
    *("pipeline_model_parallel_layout", "decoder_first_pipeline_num_layers"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)
_INTERLEAVING = ("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage")


def is_split(name: str, value: Any) -> bool:
    return name == LAST_STAGE and isinstance(value, str) and "/" in value


def resolve(flags: Mapping[str, Any], run_dir: str | None = None) -> dict[str, Any]:
    """The flags with the last stage's size, or null, for a split. A flat optimizer state keeps its stages."""
    if not is_split(LAST_STAGE, split := flags.get(LAST_STAGE, "")):
        return dict(flags)
    if not re.fullmatch(r"([1-9]\d*)(/\1)*/[1-9]\d*", split):
        raise UserError(
            f"megatron.{LAST_STAGE} takes a number, or equal stages and the last (8/8/8/4); got '{split}'."
        )
    sizes, shape = [int(size) for size in split.split("/")], (parallel_sizes(flags).pp, flags["num_layers"])
    saved = _saved_model(Path(run_dir), flags) if run_dir else {}
    if any(flags.get(name) for name in (*BY_HAND, *_INTERLEAVING)):
        last = None
    elif (saved.get(PP), saved.get("num_layers")) == shape:
        last = saved["num_layers_in_last_pipeline_stage"]
    else:
        last = sizes[-1] if (len(sizes), sum(sizes)) == shape else None
    return {**flags, LAST_STAGE: last}


def notes(user: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
    """Point out a split that the job does not follow."""
    split = user.get(LAST_STAGE, "")
    if (
        not is_split(LAST_STAGE, split)
        or parallel_sizes(flags).pp == 1
        or split.endswith(f"/{flags[LAST_STAGE]}")
    ):
        return []
    is_kept = resolve(user)[LAST_STAGE] != flags[LAST_STAGE]
    reason = "the optimizer's state needs those that it was saved with" if is_kept else "other flags set them"
    return [f"The pipeline stages are not {split}: {reason}."]


def _saved_model(run_dir: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The model's config in the checkpoint that the job continues, if its optimizer fixes the stages."""
    candidates = find.newest_first(run_dir / CHECKPOINTS)
    if flags.get("load") and not (flags.get("finetune") or flags.get("no_load_optim")):
        root = Path(flags["load"]).expanduser()
        root = root / CHECKPOINTS if (root / CHECKPOINTS).is_dir() else root
        candidates += (
            [find.at_step(root, flags["ckpt_step"])] if flags.get("ckpt_step") else find.newest_first(root)
        )
    for checkpoint in (path for path in candidates if (path / verify.STATE).exists()):
        # A damaged one is passed over here, as the resume will pass over it.
        with contextlib.suppress(checksums.Damaged, FileNotFoundError, yaml.YAMLError, KeyError, TypeError):
            if entry := checksums.read(checkpoint).get(verify.RUN_CONFIG):
                checksums.require_unchanged(checkpoint / verify.RUN_CONFIG, verify.RUN_CONFIG, entry)
            config = resharding.saved_config(checkpoint)
            is_flat = not config["checkpoint"]["dist_ckpt_optim_fully_reshardable"]
            return (
                dict(config["model"]["transformer"])
                if is_flat and config["optimizer"]["use_distributed_optimizer"]
                else {}
            )
    return {}
