"""The tokenizer that a prepared data set, a run or an imported model has, and whether two agree."""

from pathlib import Path
from typing import Any

from megatron_patches.data.manifest import PREFIX
from megatron_patches.data.tokenizer import SPACE_SYMBOL, Tokenizer, load_recorded, load_tokenizer
from megatron_patches.formats import IMPORTED, PREPARED, RUN

#: Text on which normalisers and pre-tokenizers differ.
_PROBES = (
    "It's 1234567 o'clock, I'LL say:  two spaces.\n\n\tdef main(x):\r\n        return x**2  # \n",
    " camelCase snake_case 3.14159 a/b... \u00e9 e\u0301 \ufb01 \u00bd",
    "\u4e13\u5bb6\uff0c\u30c6\u30b9\u30c8 \U0001f642",
)
_PROBED_TOKENS = 4096


def record_in(folder: Path) -> dict[str, Any] | None:
    """A folder's `Tokenizer.record`, if it is ours and has a tokenizer."""
    is_prepared = (folder / f"{PREFIX}.idx").is_file()
    for kind in (*[PREPARED] * is_prepared, RUN, IMPORTED):
        if (folder / kind.file).is_file():
            return kind.read(folder).get("tokenizer")
    return None


def load_with_its_record(source: str, eod_token: str | None = None) -> Tokenizer:
    """`load_tokenizer`; a folder of ours also passes on its end token and its chat template."""
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path
    record = record_in(folder)
    if not record or path not in (folder, folder / record["file"]):
        return load_tokenizer(source, eod_token)
    return load_recorded(folder, record | ({"eod_id": eod_token} if eod_token else {}))


def gives_same_ids(model: Tokenizer, data: Tokenizer) -> bool:
    """Whether a model with the first tokenizer can read what the second has encoded.

    Their files may differ: by another library's way of saving, or by tokens that the model has gained. Each
    id must be the same token, and both must split a sample text alike.
    """
    ours, theirs = _tokens(model), _tokens(data)
    if not theirs.items() <= ours.items():
        return False
    sample = [theirs[number] for number in sorted(theirs)[:: -(-len(theirs) // _PROBED_TOKENS)]]
    words = [token.replace("\u0120", " ") for token in sample if token.strip("\u0120 ").isalnum()]
    words = [word for word in words if not any(end in word for end in (model.eod_token, data.eod_token))]
    return all(model.encode(text) == data.encode(text) for text in (*_PROBES, "".join(words)))


def _tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token.replace(SPACE_SYMBOL, " ") for token, number in tokenizer.vocabulary().items()}
