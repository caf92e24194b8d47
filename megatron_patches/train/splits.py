"""Which data sets give training, validation and test their documents, and how often training reads each."""

from pathlib import Path
from typing import Any, NamedTuple

from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.object_storage_utils import is_object_storage_path

from megatron_patches.data.indexed import count_sequences
from megatron_patches.data.manifest import PREFIX
from megatron_patches.errors import UserError
from megatron_patches.megatron_args.flags import Flags

_PARTS = ("training", "validation", "testing")

#: Prefixes, and their weights if they have any.
Blend = tuple[list[str], list[float] | None]


class Source(NamedTuple):
    """A data set of the training blend."""

    prefix: str
    #: Its share of the samples.
    share: float
    #: The size of its training part.
    tokens: int

    def describe(self, tokens_read: float) -> str:
        epochs, path = tokens_read / self.tokens, Path(self.prefix)
        count = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
        name = path.parent if path.name == PREFIX else path
        return f"{count} epochs of {name} ({self.tokens:,} training tokens)"


def validation_flags(flags: Flags, user: Flags) -> Flags:
    """Turn validation off without data for it. Megatron would die at the first, before saving."""
    sources = ("valid_data_path", "per_split_data_args_path", "mock_data")
    if any(map(flags.get, sources)) or (flags.get("split") and _shares(flags)[1]):
        # Megatron's full validation only works on a list of data sets, even if that holds one.
        return {"multiple_validation_sets": True} if flags.get("full_validation") else {}
    if user.get("eval_iters"):
        raise UserError(
            f"megatron.eval_iters={user['eval_iters']} needs validation data, and neither megatron.split "
            "nor megatron.valid_data_path gives any. Set megatron.eval_iters=0."
        )
    return {"eval_iters": 0}


def blends(config: Any) -> list[Blend | None]:
    """Each part's blend. `config` is Megatron's `GPTDatasetConfig`, whichever flags named the data."""
    return list(config.blend_per_split or [config.blend] * len(_PARTS))


def prefixes(config: Any) -> list[str]:
    return list(dict.fromkeys(prefix for blend in blends(config) if blend for prefix in blend[0]))


def local_prefixes(config: Any) -> list[str]:
    return [prefix for prefix in prefixes(config) if not is_object_storage_path(prefix)]


def refuse_empty_parts(config: Any) -> None:
    """Refuse a split that gives a part no document. Megatron would look for its samples for ever."""
    for prefix in local_prefixes(config) if config.blend else ():
        count = count_sequences(prefix)
        for part, span in zip(_PARTS, config.split_matrix, strict=True):
            if span and round(span[0] * count) == round(span[1] * count):
                raise UserError(
                    f"megatron.split={config.split} leaves no document for {part}: {prefix} has only "
                    f"{count}. Prepare more documents, or add megatron.split=100,0,0 megatron.eval_iters=0."
                )


def training_sources(config: Any) -> list[Source]:
    """The data sets of the training blend; none for mock data or object storage."""
    blend, span = blends(config)[0], config.split_matrix[0] if config.blend else (0, 1)
    if not blend or not span or any(map(is_object_storage_path, blend[0])):
        return []
    sizes = []
    for prefix in blend[0]:
        dataset = IndexedDataset(prefix)
        first, end = (round(share * len(dataset)) for share in span)
        sizes.append(int(dataset.sequence_lengths[first:end].sum(dtype="int64")))
    weights = blend[1] or sizes
    return list(map(Source, blend[0], (weight / sum(weights) for weight in weights), sizes))


def _shares(flags: Flags) -> list[float]:
    try:
        return parse_and_normalize_split(flags["split"])
    except (AssertionError, ValueError) as error:
        raise UserError(f"megatron.split={flags['split']} must be up to three shares: 99,1,0.") from error
