"""The files beside a tokenizer that name its special tokens and hold its chat template.

They change no id of a prepared data set. They travel with it to the run, so that an export has them.
"""

import json
from pathlib import Path
from typing import Any

from megatron_patches.errors import UserError

SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
PATTERNS = (
    SETTINGS,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)

#: Each file's text, by its path within the tokenizer's folder.
Companions = dict[str, str]


def read(folder: Path) -> Companions:
    files = (file for pattern in PATTERNS for file in sorted(folder.glob(pattern)))
    return {str(file.relative_to(folder)): file.read_bytes().decode("utf-8-sig") for file in files}


def checked(companions: Companions) -> Companions:
    """Refuse a stored name that `read` cannot have found: it would be written as a path."""
    for name in companions:
        if not any(Path("/", name).match(f"/{pattern}") for pattern in PATTERNS) or Path(name).is_absolute():
            raise UserError(f"The tokenizer's record lists {name}, which is no file of a tokenizer.")
    return companions


def parsed(companions: Companions, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(companions.get(name, "{}")))
    except (ValueError, TypeError):
        raise UserError(f"The tokenizer's {name} is not a JSON object.") from None


def named_token(companions: Companions, role: str) -> str | None:
    """The text of a token such as `eos_token`, as transformers finds it."""
    settings = parsed(companions, SETTINGS)
    if "added_tokens_decoder" not in settings:
        settings |= parsed(companions, SPECIAL_TOKENS)
    token = settings.get(role)
    return token["content"] if isinstance(token, dict) else token


def added_tokens(companions: Companions) -> dict[str, int]:
    """The ids of the added tokens. The tokenizer's own file may lack some."""
    if (decoder := parsed(companions, SETTINGS).get("added_tokens_decoder")) is None:
        return parsed(companions, ADDED_TOKENS)
    return {token["content"]: int(number) for number, token in decoder.items()}
