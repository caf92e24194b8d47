"""`idbal import`: a Hugging Face model as a checkpoint, a tokenizer and a config, without transformers."""

import hashlib
import json
import math
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_patches import __version__, export
from megatron_patches.atomic_dir import require_free, staged_folder
from megatron_patches.checkpoint import checksums, storage
from megatron_patches.checkpoint.writer import Part, write_release
from megatron_patches.data.recorded import load_with_its_record
from megatron_patches.data.tokenizer import FILES, Tokenizer
from megatron_patches.errors import UserError
from megatron_patches.export.small_files import write_files
from megatron_patches.formats import IMPORTED
from megatron_patches.importer import model_file
from megatron_patches.importer.source import CONFIG, OTHER_TOKENIZERS, Source
from megatron_patches.model.huggingface import Mapping, from_hugging_face
from megatron_patches.runs.folder import CHECKPOINTS

#: Some checkpoints hold RoPE's frequencies. They follow from the config, and transformers passes them over.
_DERIVED = ".rotary_emb.inv_freq"


def import_model(
    model: str,
    out: Path,
    *,
    revision: str | None = None,
    tokenizer: str | None = None,
    eod_token: str | None = None,
    without_mtp: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[str]:
    """Write the folder, and return what the user should know of it. A process calls this once."""
    require_free(out)
    source = Source(model, revision)
    _check_before_fetching(source)
    codec = _tokenizer(source, tokenizer, eod_token)
    mapping = _mapping(source, source.open())
    if without_mtp:
        mapping.keep_mtp_layers(0)
    if codec and codec.vocab_size > (rows := mapping.flags["padded_vocab_size"]):
        raise UserError(f"The tokenizer has {codec.vocab_size:,} tokens, and the model only {rows:,}.")
    _check_shapes(source, mapping)
    run_config = model_file.checked_run_config(mapping)
    _check_copies(source, mapping)

    weights = [
        source.entries[name] for piece in mapping.pieces() if not piece.optional for name in piece.theirs
    ]
    parameters = sum(math.prod(entry.shape) for entry in weights)
    size = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in weights)
    with staged_folder(out) as folder:
        storage.require_free_space(folder, size, f"The checkpoint in {out}")
        parts = _parts(source, mapping, lambda done: progress(done, size))
        checkpoint = write_release(folder / CHECKPOINTS, parts, run_config)
        model_file.write(folder, mapping)
        if codec:
            companions = {name: text.encode() for name, text in codec.companions.items()}
            write_files(folder, companions | {codec.file_name: codec.file_bytes})
        IMPORTED.write(folder, _record(source, mapping, codec, checkpoint))
    notes = {
        "The model has no tokenizer, so nothing checks that your data has the right one.": not codec,
        f"The tensors *{_DERIVED} are left out: they follow from the config.": any(
            name.endswith(_DERIVED) for name in source.entries
        ),
        f"Prepare data with --tokenizer {shlex.quote(str(out))}": codec,
    }
    return [
        f"{out}: {mapping.architecture}, {parameters:,} parameters, {storage.in_units(size)}.",
        *mapping.notes,
        *(note for note, applies in notes.items() if applies),
        f"To train on, extend {out / model_file.FILE}",
    ]


def _check_before_fetching(source: Source) -> None:
    origin = source.config.get("id_balancing")
    if isinstance(origin, dict) and origin.get("format") not in range(1, export.FORMAT + 1):
        raise UserError(
            f"The export has format {origin.get('format')}; this release reads {export.FORMAT}. Upgrade it."
        )
    try:
        _mapping(source, source.index)
    except UserError as error:
        if source.index or CONFIG in str(error):  # without an index, the tensors' names are not known yet
            raise


def _mapping(source: Source, names: Collection[str]) -> Mapping:
    return from_hugging_face(source.config, [name for name in names if not name.endswith(_DERIVED)])


def _tokenizer(source: Source, given: str | None, eod_token: str | None) -> Tokenizer | None:
    if given or any((source.folder / name).is_file() for name in FILES):
        return load_with_its_record(given or str(source.folder.absolute()), eod_token)
    if other := next((name for name in OTHER_TOKENIZERS if (source.folder / name).exists()), None):
        raise UserError(
            f"The tokenizer of {source.name} is {other}, and only {' and '.join(FILES)} can be read. "
            f"Convert it to a {FILES[0]}, and give its folder as --tokenizer."
        )
    if eod_token:
        raise UserError(f"--eod-token needs --tokenizer, as {source.name} has none.")
    return None


def _check_shapes(source: Source, mapping: Mapping) -> None:
    for piece in mapping.pieces():
        for name, shape in piece.theirs.items():
            if name in source.entries and (found := source.entries[name].shape) != shape:
                raise UserError(
                    f"{name} has the shape {list(found)}, and by config.json should have {list(shape)}."
                )


def _check_copies(source: Source, mapping: Mapping) -> None:
    """Refuse a tensor that the checkpoint will not hold, unless it only repeats another."""
    copies = [
        piece for piece in mapping.pieces() if piece.optional and source.entries.keys() >= piece.theirs.keys()
    ]
    keys = {key for piece in copies for key in piece.ours}
    firsts = {
        key: piece for piece in mapping.pieces() if not piece.optional for key in keys & piece.ours.keys()
    }
    for piece in copies:
        (name,), originals = piece.theirs, [first for key in piece.ours for first in firsts[key].theirs]
        (expected,), found = piece.to_theirs(*map(source.read, originals)), source.read(name)
        if not torch.equal(found, expected.to(found.dtype)):
            way_out = (
                "Set tie_word_embeddings to false." if name.startswith("lm_head") else "Add --without-mtp."
            )
            raise UserError(
                f"{name} differs from {' and '.join(originals) or 'zero'}, and Megatron's model has one "
                f"tensor for both. {way_out}"
            )


def _parts(source: Source, mapping: Mapping, progress: Callable[[int], None]) -> Iterator[Part]:
    done = 0
    for piece in mapping.pieces():
        if not piece.optional:
            progress(done)
            index = () if piece.expert is None else (piece.expert,)
            for key, tensor in zip(piece.ours, piece.to_ours(*map(source.read, piece.theirs)), strict=True):
                yield Part(key, model_file.whole_shape(mapping, piece, key), index, tensor)
            done += sum(
                math.prod(shape) * source.entries[name].dtype.itemsize for name, shape in piece.theirs.items()
            )
    progress(done)


def _record(source: Source, mapping: Mapping, codec: Tokenizer | None, checkpoint: Path) -> dict[str, Any]:
    """import.json: all that an export needs to give the model back as it came."""
    dtypes = {name: str(entry.dtype).removeprefix("torch.") for name, entry in source.entries.items()}
    ((usual, _),) = Counter(dtypes.values()).most_common(1)
    digests = [
        entry for name, entry in sorted(checksums.read(checkpoint).items()) if name.endswith(".distcp")
    ]
    optional = (name for piece in mapping.pieces() if piece.optional for name in piece.theirs)
    return {
        "id": hashlib.sha256(json.dumps([digests, mapping.flags], sort_keys=True).encode()).hexdigest()[:16],
        "version": __version__,
        "source": source.name,
        "commit": source.commit,
        "architecture": mapping.architecture,
        "config": source.config,
        "generation_config": source.generation,
        "dtype": usual,
        "other_dtypes": {name: dtype for name, dtype in dtypes.items() if dtype != usual},
        "absent": [name for name in optional if name not in source.entries],
        "fused_experts": mapping.fused_experts,
        "tokenizer": codec and codec.record(),
    }
