"""`idbal export`: a run's checkpoint as a Hugging Face model. It needs no GPU and no transformers."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_patches import __version__
from megatron_patches.atomic_dir import require_free, staged_folder
from megatron_patches.balancers import BALANCERS
from megatron_patches.checkpoint import find, verify
from megatron_patches.data.tokenizer import Tokenizer
from megatron_patches.errors import UserError, unknown
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.export.shards import Shards, parse_size
from megatron_patches.export.tokenizer import SENTENCEPIECE_CODE, find_tokenizer, token_ids, tokenizer_files
from megatron_patches.formats import RUN
from megatron_patches.model.huggingface import Mapping, options_of, to_hugging_face
from megatron_patches.runs.folder import CHECKPOINTS

FORMAT = 1
#: What is copied into each export: the model's code, and the task lists for lm-evaluation-harness.
REMOTE = Path(__file__).with_name("remote")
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
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[str]:
    """Write the folder, and return what the user should know of it. Nothing in the run changes."""
    limit, dtype = parse_size(max_shard_size), dtype and DTYPES.get(dtype.lower(), dtype.lower())
    if dtype is not None and dtype not in DTYPES.values():
        raise unknown("--dtype", dtype, DTYPES.values())
    info = RUN.read(run)
    settings = info["settings"]
    foreign = UserError(
        f"{run} holds Megatron's stock model, or that of a script of your own. Only the architectures "
        "qwen3.8-next and qwen3-next can be exported."
    )
    if settings["architecture"] not in ("qwen3.8-next", "qwen3-next"):
        raise foreign
    if "biased" not in info and settings["balancer"] not in BALANCERS:
        raise UserError(f"{run} has the balancer '{settings['balancer']}', which is newer than this release.")
    biased = info["biased"] if "biased" in info else BALANCERS[settings["balancer"]].biased
    codec = find_tokenizer(run, info.get("tokenizer"), tokenizer, eod_token)

    def export(path: Path) -> list[str]:
        checkpoint = Checkpoint(path)
        if "stock_parts" not in checkpoint.model:  # a script can give the callback any config
            raise foreign
        mapping = _mapping(checkpoint, settings, biased, codec, dtype)
        config, shards = mapping.config, Shards(checkpoint, mapping, limit)
        with staged_folder(out) as folder:
            if shards.bytes > (free := shutil.disk_usage(folder).free):
                raise UserError(f"The export needs {_size(shards.bytes)}, and {out} has {_size(free)} free.")
            _write_small_files(folder, config, codec)
            shards.write(folder, progress)
        return [
            f"{out}: step {find.step_of(path):,} of {run}, {shards.parameters:,} parameters in "
            f"{config['dtype']}, {_size(shards.bytes)} in {len(shards.plan)} file(s).",
            *_notes(checkpoint, config, codec),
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
    return export(_saved_at(run, step)) if step is not None else find.read_last_whole(run, export_last)


def _saved_at(run: Path, step: int) -> Path:
    saved = {find.step_of(path): path for path in find.newest_first(run / CHECKPOINTS)}
    if step not in saved:
        steps = ", ".join(map(str, sorted(saved))) or "none"
        raise UserError(f"{run} has no checkpoint of step {step}. It has: {steps}.")
    if reason := verify.damage(saved[step]):
        raise UserError(f"{saved[step]} is not a whole checkpoint: {reason}.")
    return saved[step]


def _mapping(
    checkpoint: Checkpoint, settings: dict[str, Any], biased: bool, codec: Tokenizer | None, dtype: str | None
) -> Mapping:
    rows = checkpoint.shape("embedding.word_embeddings.weight")[0]
    tokens = min(rows, settings.get("megatron.vocab_size") or rows)
    if codec and codec.vocab_size > rows:
        raise UserError(f"The tokenizer has {codec.vocab_size:,} tokens, and the model only {rows:,}.")
    mapping = to_hugging_face(
        checkpoint.model,
        {name: checkpoint.shape(name) for name in checkpoint.tensors},
        architecture=settings["architecture"],
        biased=biased,
        vocabulary=codec.vocab_size if codec else tokens,
        stock=False,
    )
    origin = {"version": __version__, "balancer": settings["balancer"]}
    code = mapping.config["auto_map"]
    for auto in ("Model", "ModelForSequenceClassification"):
        code[f"Auto{auto}"] = code["AutoModelForCausalLM"].replace(
            "ForCausalLM", auto.removeprefix("Model") or auto
        )
    mapping.config |= {
        "dtype": dtype or options_of(checkpoint.model)["params_dtype"].removeprefix("torch."),
        **(token_ids(codec) if codec else {"eos_token_id": settings.get("megatron.null_tokenizer_eod_id")}),
        "id_balancing": {"format": FORMAT, **origin, "step": find.step_of(checkpoint.path)},
    }
    return mapping


def _write_small_files(folder: Path, config: dict[str, Any], codec: Tokenizer | None) -> None:
    # A document follows the end token of the one before, so that token also starts an empty prompt.
    generation = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), config["eos_token_id"])
    if codec:
        ends = list(dict.fromkeys((config["eos_token_id"], codec.eod_id)))
        generation = {"bos_token_id": codec.eod_id, "eos_token_id": ends if ends[1:] else ends[0]}
        generation["pad_token_id"] = config["pad_token_id"]
    files: dict[str, Any] = {"config.json": config, "generation_config.json": generation}
    for path in (*REMOTE.glob("*.py"), *REMOTE.glob("tasks/*.yaml")):
        if path != SENTENCEPIECE_CODE:
            files[str(path.relative_to(REMOTE))] = path.read_bytes()
    files |= tokenizer_files(codec, config["max_position_embeddings"], False) if codec else {}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
        (folder / name).write_bytes(data)


def _notes(checkpoint: Checkpoint, config: dict[str, Any], codec: Tokenizer | None) -> list[str]:
    options = options_of(checkpoint.model)
    padding = checkpoint.shape("embedding.word_embeddings.weight")[0] - config["vocab_size"]
    notes = {
        "The MTP module is left out: the next token's logits do not depend on it.": options["mtp_num_layers"],
        f"{padding:,} padding rows of the vocabulary are left out: no token has their ids.": padding,
        "Training dropped tokens at an expert's capacity; the exported model drops none.": (
            options["moe_expert_capacity_factor"] is not None
        ),
        "The run has no tokenizer, so neither has the export, and the last ids may be padding. "
        "Give the data's tokenizer with --tokenizer.": codec is None,
    }
    return [note for note, applies in notes.items() if applies]


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 10**9 else f"{count / 1e6:,.1f} MB"
