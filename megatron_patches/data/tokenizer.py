"""Hugging Face and sentencepiece tokenizers behind one interface."""

import io
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from megatron_patches.errors import UserError

HUGGING_FACE_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer.model"
MIN_TRAINED_VOCABULARY = 512
# In order of preference: chat models name another `eos_token` than the one that ends a document.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    file_name: str
    file_bytes: bytes
    vocab_size: int
    eod_id: int
    encode: Callable[[str], list[int]]
    #: The id for text that it cannot encode, if it has one.
    unknown_id: int | None
    eod_token: str


def load_tokenizer(source: str, eod_token: str | int | None = None) -> Tokenizer:
    """From a tokenizer file, a folder that holds one (a prepared data set too), or a Hugging Face name."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = [path / name for name in (HUGGING_FACE_FILE, SENTENCEPIECE_FILE) if (path / name).is_file()]
        if not files:
            raise UserError(f"{path} holds neither {HUGGING_FACE_FILE} nor {SENTENCEPIECE_FILE}.")
        path = files[0]
    elif not path.exists() and (path.suffix.lower() in (".json", ".model") or _is_surely_a_path(source)):
        raise UserError(f"The tokenizer {path} does not exist.")
    try:
        if path.is_file() and path.suffix.lower() != ".json":
            return _sentencepiece(path.read_bytes(), eod_token)
        return _hugging_face(path if path.is_file() else source, eod_token)
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UserError(f"Cannot load the tokenizer {source}: {str(error).splitlines()[0]}") from None


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A BPE model that can encode any text and keeps its white space."""
    import sentencepiece

    if vocab_size < MIN_TRAINED_VOCABULARY:
        raise UserError(f"--vocab-size must be at least {MIN_TRAINED_VOCABULARY}, to hold every byte.")
    lines = (line for text in texts for line in text.split("\n") if line)
    sentences = [line[start : start + 1000] for line in lines for start in range(0, len(line), 1000)]
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("The input holds no text to train a tokenizer on.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            bos_id=-1,
            eos_id=1,
            num_threads=1,  # the model records it, and must be the same on every machine
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(
            f"Cannot train a tokenizer of {vocab_size} tokens: {str(error).rpartition('] ')[2]}"
        ) from None
    return _sentencepiece(model.getvalue(), None)


def _is_surely_a_path(source: str) -> bool:
    """A Hugging Face name has at most two parts."""
    return source.startswith(("/", ".", "~")) or source.count("/") > 1


def _sentencepiece(model: bytes, eod_token: str | int | None) -> Tokenizer:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocabulary = {processor.id_to_piece(i): i for i in range(processor.vocab_size())}
    own = [processor.id_to_piece(processor.eos_id())] if processor.eos_id() >= 0 else []
    eod_id = _eod(vocabulary, eod_token, own)
    unknown_id, end = processor.unk_id(), processor.id_to_piece(eod_id)
    return Tokenizer(SENTENCEPIECE_FILE, model, len(vocabulary), eod_id, processor.encode, unknown_id, end)


def _hugging_face(source: Path | str, eod_token: str | int | None) -> Tokenizer:
    import tokenizers

    own = []
    if isinstance(source, Path):
        tokenizer = tokenizers.Tokenizer.from_str(source.read_text(encoding="utf-8-sig"))
        if (settings := source.with_name("tokenizer_config.json")).is_file():
            named = json.loads(settings.read_bytes()).get("eos_token")
            own = [named["content"] if isinstance(named, dict) else named]
    else:
        tokenizer = tokenizers.Tokenizer.from_pretrained(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a document stays text
    vocabulary = tokenizer.get_vocab()

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    saved, eod_id = tokenizer.to_str().encode(), _eod(vocabulary, eod_token, own)
    model = json.loads(saved)["model"]
    unknown_id = vocabulary.get(model.get("unk_token"), model.get("unk_id"))
    size, end = max(vocabulary.values()) + 1, str(tokenizer.id_to_token(eod_id))
    return Tokenizer(HUGGING_FACE_FILE, saved, size, eod_id, encode, unknown_id, end)


def _eod(vocabulary: dict[str, int], wanted: str | int | None, own: list[str]) -> int:
    if isinstance(wanted, int):
        return wanted
    for token in [wanted] if wanted else [*_END_TOKENS[:2], *own, *_END_TOKENS[2:]]:
        if token in vocabulary:
            return vocabulary[token]
    if wanted:
        raise UserError(f"--eod-token: the tokenizer has no token '{wanted}'.")
    raise UserError("The tokenizer has no usual end-of-text token. Name one with --eod-token.")
