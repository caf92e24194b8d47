"""`idbal export`: a checkpoint as a Hugging Face model. It needs no GPU and no transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megatron_patches import __version__
from megatron_patches.atomic_dir import require_free, staged_folder
from megatron_patches.checkpoint import find, imported, storage, verify
from megatron_patches.config.families import STOCK, families
from megatron_patches.data.tokenizer import Tokenizer
from megatron_patches.errors import UserError, unknown
from megatron_patches.export import servers
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.export.shards import Shards, parse_size
from megatron_patches.export.small_files import small_files, write_files
from megatron_patches.export.tokenizer import SENTENCEPIECE_CODE, find_tokenizer
from megatron_patches.formats import IMPORTED, RUN
from megatron_patches.megatron_args.router_flags import has_bias
from megatron_patches.model.huggingface import Mapping, Piece, options_of, to_hugging_face
from megatron_patches.model.huggingface.tensors import EMBEDDING
from megatron_patches.runs.folder import CHECKPOINTS

FORMAT = 2
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def export_run(
    run: Path,
    out: Path,
    *,
    step: int | None = None,
    dtype: str | None = None,
    max_shard_size: str = "5GB",
    tokenizer: str | None = None,
    eod_token: str | None = None,
    own_code: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[str]:
    """Write the folder, and return what the user should know of it. Nothing in `run` changes.

    `run` may also be a folder from `idbal import`.
    """
    limit, dtype = parse_size(max_shard_size), dtype and DTYPES.get(dtype.lower(), dtype.lower())
    if dtype is not None and dtype not in DTYPES.values():
        raise unknown("--dtype", dtype, DTYPES.values())
    is_import = (run / IMPORTED.file).is_file() and not (run / RUN.file).exists()
    info, base = (IMPORTED if is_import else RUN).read(run), imported.base_of(run)
    settings = {"architecture": info["architecture"]} if is_import else info["settings"]
    not_ours = UserError(
        f"{run} holds the model of a script of your own. Only the architectures that `idbal train` "
        "builds can be exported."
    )
    if settings["architecture"] not in families() and info.get("given_flags") is None:
        raise not_ours
    codec = find_tokenizer(run, info.get("tokenizer"), tokenizer, eod_token)
    end = codec.eod_id if codec else settings.get("megatron.null_tokenizer_eod_id")

    def export(path: Path) -> list[str]:
        checkpoint, at = Checkpoint(path), None if is_import else find.step_of(path)
        # A script can give the callback any config, and build any model.
        if settings["architecture"] != STOCK and not checkpoint.model.keys() & {
            "stock_parts",
            "gated_residual",
        }:
            raise not_ours
        mapping = _mapping(checkpoint, settings, codec, base, stock=not own_code)
        trained_in = options_of(checkpoint.model)["params_dtype"].removeprefix("torch.")
        usual = dtype or (info["dtype"] if is_import else trained_in)
        origin = {"format": FORMAT, "version": __version__, "balancer": settings.get("balancer"), "step": at}
        mapping.config |= {"dtype": usual, "id_balancing": origin}
        others = base["other_dtypes"] if base and usual == base["dtype"] else {}

        def dtype_of(piece: Piece, name: str) -> torch.dtype:
            needs_fp32 = piece.fp32 and not (is_import and usual == info["dtype"])
            return getattr(torch, "float32" if needs_fp32 else others.get(name, usual))

        shards = Shards(checkpoint, _pieces(mapping, base), dtype_of, limit)
        files = small_files(mapping, codec, end, base)
        with staged_folder(out) as folder:
            storage.require_free_space(folder, shards.bytes, f"The export in {out}")
            write_files(folder, files)
            shards.write(folder, progress)
        trust = "" if mapping.is_stock else ", trust_remote_code=True"
        return [
            f"{out}: {'' if is_import else f'step {at:,} of '}{run}, {shards.parameters:,} parameters in "
            f"{usual}, {storage.in_units(shards.bytes)} in {len(shards.plan)} file(s).",
            f"Load it with AutoModelForCausalLM.from_pretrained({str(out)!r}{trust})",
            *_notes(checkpoint, mapping, codec, files),
        ]

    def export_last(path: Path, passed_over: dict[Path, str]) -> list[str]:
        last = find.announced(path.parent)
        if last in passed_over:
            raise UserError(
                f"The run's last checkpoint, {last}, is not whole: {passed_over[last]}. "
                f"To export the one before it, add --step {find.step_of(path)}."
            )
        return [*export(path), *find.why_earlier(path, passed_over)]

    require_free(out)  # before the checkpoint is verified, which reads all of it
    if is_import:
        return export(_imported_checkpoint(run, step))
    return export(_saved_at(run, step)) if step is not None else find.read_last_whole(run, export_last)


def _saved_at(run: Path, step: int) -> Path:
    saved = {find.step_of(path): path for path in find.newest_first(run / CHECKPOINTS)}
    if step not in saved:
        steps = ", ".join(map(str, sorted(saved))) or "none"
        raise UserError(f"{run} has no checkpoint of step {step}. It has: {steps}.")
    if reason := verify.damage(saved[step]):
        raise UserError(f"{saved[step]} is not a whole checkpoint: {reason}.")
    return saved[step]


def _imported_checkpoint(folder: Path, step: int | None) -> Path:
    if step is not None:
        raise UserError(f"{folder} holds an imported model, which has no steps. Remove --step.")
    if reason := verify.damage(path := folder / CHECKPOINTS / find.RELEASE, ours=False):
        raise UserError(f"{path} is not a whole checkpoint: {reason}. Import the model again.")
    return path


def _mapping(
    checkpoint: Checkpoint,
    settings: dict[str, Any],
    codec: Tokenizer | None,
    base: dict[str, Any] | None,
    stock: bool,
) -> Mapping:
    rows = checkpoint.shape(EMBEDDING)[0]
    if codec and codec.vocab_size > rows:
        raise UserError(f"The tokenizer has {codec.vocab_size:,} tokens, and the model only {rows:,}.")
    tokens = codec.vocab_size if codec else min(rows, settings.get("megatron.vocab_size") or rows)
    if base:
        tokens = min(rows, max(base["config"]["vocab_size"], codec.vocab_size if codec else 0))

    def mapping(left_out: list[str]) -> Mapping:
        return to_hugging_face(
            checkpoint.model,
            {name: checkpoint.shape(name) for name in checkpoint.tensors.keys() - left_out},
            architecture=settings["architecture"],
            biased=has_bias(options_of(checkpoint.model)) and not left_out,
            vocabulary=tokens,
            source=base and base["config"],
            stock=stock,
        )

    result, biases = mapping([]), [name for name in checkpoint.tensors if name.endswith("router.expert_bias")]
    if stock and not result.is_stock and not any(checkpoint.read(name).any() for name in biases):
        result = plain if (plain := mapping(biases)).is_stock else result  # a bias of zero changes nothing
    if base and result.is_stock and not base["config"].get("router"):
        result.fused_experts = base["fused_experts"]
    return result


def _pieces(mapping: Mapping, base: dict[str, Any] | None) -> list[Piece]:
    """A tensor that repeats another is written if the imported model had it, or a server may need it."""
    absent = set(base["absent"] if base else () if mapping.is_stock else ["lm_head.weight"])
    return [
        piece
        for piece in mapping.pieces()
        if not (piece.optional and piece.ours and absent >= piece.theirs.keys())
    ]


def _notes(
    checkpoint: Checkpoint, mapping: Mapping, codec: Tokenizer | None, files: dict[str, bytes]
) -> list[str]:
    padding = checkpoint.shape(EMBEDDING)[0] - mapping.config["vocab_size"]
    notes = {
        f"{padding:,} padding rows of the vocabulary are left out: no token has their ids.": padding,
        "Training dropped tokens at an expert's capacity; the exported model drops none.": (
            options_of(checkpoint.model)["moe_expert_capacity_factor"] is not None
        ),
        "The run has no tokenizer, so neither has the export, and the last ids may be padding. "
        "Give the data's tokenizer with --tokenizer.": codec is None,
        "This sentencepiece tokenizer needs trust_remote_code=True.": SENTENCEPIECE_CODE.name in files,
        "To fine-tune on packed samples, export with --own-code: transformers' linear attention can leak "
        "across them.": mapping.is_stock and "linear_attention" in mapping.config.get("layer_types", ()),
    }
    served = servers.warnings(mapping.config, mapping.fused_experts) if mapping.is_stock else []
    return [*mapping.notes, *(note for note, applies in notes.items() if applies), *served]
