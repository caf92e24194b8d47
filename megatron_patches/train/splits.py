"""Refuse a division of the data into training and validation on which Megatron would hang or crash."""

from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)

from megatron_patches.data.selection import Selection
from megatron_patches.errors import UserError
from megatron_patches.train.flags import Flags

_PARTS = ("training", "validation", "testing")


def validation_flags(flags: Flags, user: Flags) -> Flags:
    """Megatron would die at the first validation without data for it, before that step's save."""
    if any(flags.get(name) for name in ("valid_data_path", "per_split_data_args_path", "mock_data")):
        return {}
    if flags.get("split") and _shares(flags)[1]:
        return {}
    if user.get("eval_iters"):
        raise UserError(
            f"megatron.eval_iters={user['eval_iters']} needs validation data, and neither megatron.split "
            "nor megatron.valid_data_path gives any. Set megatron.eval_iters=0."
        )
    return {"eval_iters": 0}


def refuse_empty_parts(flags: Flags, data: Selection) -> None:
    """Megatron splits by document, and looks for ever for samples in a part that gets none."""
    if not flags.get("split"):
        return
    bounds = convert_split_vector_to_split_matrix(_shares(flags))
    for prefix, count in data.documents().items():
        for part, span in zip(_PARTS, bounds, strict=True):
            if span and round(span[0] * count) == round(span[1] * count):
                raise UserError(
                    f"megatron.split={flags['split']} leaves no document for {part}: {prefix} has only "
                    f"{count}. Prepare more documents, or add megatron.split=100,0,0 megatron.eval_iters=0."
                )


def _shares(flags: Flags) -> list[float]:
    try:
        return parse_and_normalize_split(flags["split"])
    except (AssertionError, ValueError) as error:
        raise UserError(f"megatron.split={flags['split']} must be up to three shares: 99,1,0.") from error
