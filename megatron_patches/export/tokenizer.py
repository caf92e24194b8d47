"""The files from which `AutoTokenizer` loads a run's tokenizer, with its special tokens and chat template."""

import hashlib
import json
from pathlib import Path
from typing import Any

from megatron_patches.data import companions
from megatron_patches.data.recorded import gives_same_ids, load_with_its_record
from megatron_patches.data.tokenizer import HUGGING_FACE_FILE, Tokenizer, load_recorded
from megatron_patches.errors import UserError
from megatron_patches.export.sentencepiece_json import as_tokenizer_json

SENTENCEPIECE_CODE = Path(__file__).with_name("remote") / "tokenization_id_balancing.py"
#: Takes tokenizer.json as it is. A model's own class may rebuild parts of it.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
#: Settings that choose or configure another class, or add tokens to a text.
_DROPPED = (
    *("auto_map", "backend", "legacy", "add_prefix_space", "sp_model_kwargs", "processor_class"),
    *("add_bos_token", "add_eos_token", "special_tokens_pattern"),
)


def find_tokenizer(
    folder: Path, record: dict[str, Any] | None, given: str | None, eod: str | None
) -> Tokenizer | None:
    """Load the recorded tokenizer, or the given one, which may add a chat template and tokens."""
    if not record:
        return load_with_its_record(given, eod) if given else None
    file = folder / record["file"]
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != record["sha256"]:
        raise UserError(f"{file} is missing or has changed. Copy it back from the data set of the run.")
    own = load_recorded(folder, record)
    if not given:
        return own
    advice = f"{folder} has the tokenizer that it was trained with. Remove --tokenizer."
    try:
        other = load_with_its_record(given, eod or own.eod_token)
    except UserError as error:
        raise UserError(f"{error} {advice}") from None
    if not gives_same_ids(other, own):
        raise UserError(f"The tokenizer {given} gives other ids. {advice}")
    return other


def tokenizer_files(tokenizer: Tokenizer, length: int, is_imported: bool) -> dict[str, bytes]:
    """An imported model gets its own files back. Otherwise the ids are those of training: no start token."""
    files = {name: text.encode() for name, text in tokenizer.companions.items()}
    settings = companions.parsed(tokenizer.companions, companions.SETTINGS)
    if is_imported and "tokenizer_class" in settings and "auto_map" not in settings:
        return files | {tokenizer.file_name: tokenizer.file_bytes}

    settings = {name: value for name, value in settings.items() if name not in _DROPPED}
    settings = {"padding_side": "left", "clean_up_tokenization_spaces": False} | settings
    settings |= {"model_max_length": length, "model_input_names": ["input_ids", "attention_mask"]}
    settings |= {"tokenizer_class": _PLAIN_CLASS, "split_special_tokens": False}
    for role in ("eos_token", "pad_token"):
        settings[role] = companions.named_token(tokenizer.companions, role) or tokenizer.eod_token
    if tokenizer.file_name == HUGGING_FACE_FILE:
        content = json.loads(tokenizer.effective_bytes)
        if not is_imported:
            content["post_processor"] = None  # it adds tokens that training never saw
        files[HUGGING_FACE_FILE] = json.dumps(content, ensure_ascii=False).encode()
    elif converted := as_tokenizer_json(tokenizer):
        files[HUGGING_FACE_FILE] = converted
    else:
        name = "IDBalancingTokenizer"
        settings |= {"tokenizer_class": name, "spells_space_symbol": tokenizer.spells_space_symbol}
        settings["auto_map"] = {"AutoTokenizer": [f"{SENTENCEPIECE_CODE.stem}.{name}", None]}
        files[tokenizer.file_name] = tokenizer.effective_bytes
        files[SENTENCEPIECE_CODE.name] = SENTENCEPIECE_CODE.read_bytes()
    return files | {companions.SETTINGS: json.dumps(settings, indent=2, ensure_ascii=False).encode()}


def token_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    """The ids of the start, end and padding tokens. The last two default to the end of a document."""
    vocabulary = tokenizer.vocabulary() | companions.added_tokens(tokenizer.companions)
    defaults = {"bos_token": None, "eos_token": tokenizer.eod_id, "pad_token": tokenizer.eod_id}
    return {
        f"{role}_id": vocabulary.get(companions.named_token(tokenizer.companions, role) or "", default)
        for role, default in defaults.items()
    }
