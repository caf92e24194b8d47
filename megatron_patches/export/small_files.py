"""Everything in an export but the weights: config.json, the generation config, the tokenizer and the code."""

import json
from pathlib import Path
from typing import Any

from megatron_patches.data.tokenizer import Tokenizer
from megatron_patches.export import servers
from megatron_patches.export.tokenizer import SENTENCEPIECE_CODE, token_ids, tokenizer_files
from megatron_patches.model.huggingface import Mapping

#: What is copied into an export: the code of our classes, and the task lists for lm-evaluation-harness.
REMOTE = Path(__file__).with_name("remote")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HEADS = {"AutoModel": "Model", "AutoModelForSequenceClassification": "ForSequenceClassification"}


def small_files(
    mapping: Mapping, codec: Tokenizer | None, end: int | None, base: dict[str, Any] | None
) -> dict[str, bytes]:
    """By name. `end` is the token that ended documents, and `base` the record of an imported model."""
    ids = token_ids(codec) if codec else {"bos_token_id": None, "eos_token_id": end, "pad_token_id": end}
    # A document follows the end token of the one before, so that token also starts an empty prompt.
    ends = list(dict.fromkeys((ids["eos_token_id"], end)))
    generation = ids | {"bos_token_id": end, "eos_token_id": ends if ends[1:] else end}
    if base:
        own = {name: base["config"][name] for name in _TOKEN_IDS if base["config"].get(name) is not None}
        ids, generation = ids | own, base["generation_config"] or generation | own

    config: dict[str, Any] = mapping.config | ids
    copied = list(REMOTE.glob("tasks/*.yaml"))
    if mapping.is_stock:
        config |= servers.extra_keys(config)
    else:
        stem = config["auto_map"]["AutoModelForCausalLM"].removesuffix("ForCausalLM")
        config["auto_map"] = config["auto_map"] | {auto: stem + head for auto, head in _HEADS.items()}
        copied += [path for path in REMOTE.glob("*.py") if path != SENTENCEPIECE_CODE]
    files = {str(path.relative_to(REMOTE)): path.read_bytes() for path in copied}
    for name, content in {"config.json": config, "generation_config.json": generation}.items():
        files[name] = json.dumps(content, indent=2).encode()
    return files | (tokenizer_files(codec, config["max_position_embeddings"], bool(base)) if codec else {})


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
