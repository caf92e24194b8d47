"""The files from which `AutoTokenizer` gives the ids that `idbal prepare` gave."""

import hashlib
import json
from pathlib import Path
from typing import Any

from megatron_patches.data.tokenizer import SENTENCEPIECE_FILE, Tokenizer, load_tokenizer
from megatron_patches.errors import UserError

SENTENCEPIECE_CODE = "tokenization_id_balancing.py"


def find_tokenizer(run: Path, info: dict[str, Any], given: str | None, eod: str | None) -> Tokenizer | None:
    """Load the run's tokenizer. A run on a plain Megatron data set has none, unless it is given."""
    recorded = info.get("tokenizer")
    if not recorded:
        return load_tokenizer(given, eod) if given else None
    if given:
        raise UserError(f"{run} has the tokenizer that it was trained with. Remove --tokenizer.")
    file = run / recorded["file"]
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != recorded["sha256"]:
        raise UserError(f"{file} is missing or has changed. Copy it back from the data set of the run.")
    return load_tokenizer(str(file), recorded["eod_id"])


def tokenizer_files(tokenizer: Tokenizer, length: int) -> dict[str, Any]:
    """The tokenizer's files by name: bytes, or what to write as JSON."""
    settings = {
        "eos_token": tokenizer.eod_token,
        "pad_token": tokenizer.eod_token,
        "padding_side": "left",
        "model_max_length": length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": True,  # "<|endoftext|>" in a text stays text, as in training
    }
    content: Any = tokenizer.effective_bytes
    if tokenizer.file_name == SENTENCEPIECE_FILE:
        name = "IDBalancingTokenizer"
        code = f"{Path(SENTENCEPIECE_CODE).stem}.{name}"
        settings |= {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [code, None]}}
        settings["spells_space_symbol"] = tokenizer.spells_space_symbol
    else:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        content = json.loads(content) | {"post_processor": None}  # it adds tokens that training never saw
    return {tokenizer.file_name: content, "tokenizer_config.json": settings}
