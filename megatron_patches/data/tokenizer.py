"""Hugging Face and sentencepiece tokenizers behind one interface, with the end token kept out of text."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from megatron_patches.data import companions, hub
from megatron_patches.data.companions import Companions
from megatron_patches.errors import UserError

HUGGING_FACE_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer.model"
FILES = (HUGGING_FACE_FILE, SENTENCEPIECE_FILE)
# In order of preference: chat models name another `eos_token` than the one that ends a document.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
#: What sentencepiece writes for a space, and so takes for one.
SPACE_SYMBOL = "\u2581"


@dataclass(frozen=True)
class Tokenizer:
    file_name: str
    #: The tokenizer as it was given, by which data sets are matched.
    file_bytes: bytes
    #: The one that encodes. It differs where `file_bytes` would find the end token in a text.
    effective_bytes: bytes
    vocab_size: int
    eod_id: int
    eod_token: str
    encode: Callable[[str], list[int]]
    #: The ids, and how many characters became the unknown token or were dropped.
    encode_counting_loss: Callable[[str], tuple[list[int], int]]
    #: Each token's id.
    vocabulary: Callable[[], dict[str, int]]
    #: Whether sentencepiece's symbol for a space is written as its bytes, so that it survives.
    spells_space_symbol: bool = False
    companions: Companions = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """What a prepared data set, a run or an imported model stores of the tokenizer, beside its file."""
        record = {
            "file": self.file_name,
            "vocab_size": self.vocab_size,
            "eod_id": self.eod_id,
            "sha256": hashlib.sha256(self.file_bytes).hexdigest(),
        }
        return record | ({"companions": self.companions} if self.companions else {})


def load_tokenizer(source: str, eod_token: str | int | None = None) -> Tokenizer:
    """From a tokenizer file, a folder that holds one (a prepared data set too), or a Hugging Face name."""
    path = Path(source).expanduser()
    if not path.exists():
        if path.suffix.lower() in (".json", ".model") or not hub.may_be_a_name(source):
            raise UserError(f"The tokenizer {path} does not exist.")
        path = hub.download(source, [*FILES, *companions.PATTERNS], "the tokenizer")
    if path.is_dir():
        files = [path / name for name in FILES if (path / name).is_file()]
        if not files:
            raise UserError(f"{source} holds neither {HUGGING_FACE_FILE} nor {SENTENCEPIECE_FILE}.")
        path = files[0]
    try:
        beside = companions.read(path.parent)
        if path.suffix.lower() == ".json":
            tokenizer = _hugging_face(path, eod_token, companions.named_token(beside, "eos_token"))
        else:
            tokenizer = from_sentencepiece(path.read_bytes(), eod_token)
        return _with_companions(tokenizer, beside) if path.name in FILES else tokenizer
    except UserError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UserError(f"Cannot load the tokenizer {source}: {str(error).splitlines()[0]}") from None


def load_recorded(folder: Path, record: dict[str, Any]) -> Tokenizer:
    """The tokenizer of a folder of ours, given its `Tokenizer.record`."""
    tokenizer = load_tokenizer(str((folder / record["file"]).absolute()), record["eod_id"])
    return _with_companions(tokenizer, companions.checked(record.get("companions", {})))


def _with_companions(tokenizer: Tokenizer, files: Companions) -> Tokenizer:
    """Tokens that only these files add need rows in the model too."""
    size = max([tokenizer.vocab_size - 1, *companions.added_tokens(files).values()]) + 1
    return replace(tokenizer, vocab_size=size, companions=files)


def from_sentencepiece(model: bytes, eod_token: str | int | None = None) -> Tokenizer:
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocabulary = {processor.id_to_piece(i): i for i in range(processor.vocab_size())}
    own = processor.id_to_piece(processor.eos_id()) if processor.eos_id() >= 0 else None
    eod_id, effective = _eod(vocabulary.get, eod_token, own), model
    end, unknown_id = processor.id_to_piece(eod_id), processor.unk_id()
    if len(end) > 1 and not any(test(eod_id) for test in (processor.is_control, processor.is_byte)):
        effective = model if eod_id == unknown_id else _as_control_symbol(model, eod_id)
        processor = sentencepiece.SentencePieceProcessor(model_proto=effective)
    spelled = [vocabulary.get(f"<0x{byte:02X}>") for byte in SPACE_SYMBOL.encode()]
    # Only a model that keeps white space as it is can encode the text between the symbols on its own.
    spells = None not in spelled and processor.normalize("a  b ") == "a  b ".replace(" ", SPACE_SYMBOL)

    def encode(text: str) -> list[int]:
        first, *others = text.split(SPACE_SYMBOL) if spells else [text]
        ids: list[int] = processor.encode(first)
        for other in others:
            ids += spelled + processor.encode(other)
        return ids

    def encode_counting_loss(text: str) -> tuple[list[int], int]:
        ids = encode(text)
        if unknown_id not in ids:
            return ids, 0
        surfaces = processor.encode(text, out_type=str)  # an unknown piece comes back as its text
        return ids, sum(len(surface) for surface in surfaces if surface not in vocabulary)

    size = len(vocabulary)
    return Tokenizer(
        SENTENCEPIECE_FILE,
        model,
        effective,
        size,
        eod_id,
        end,
        encode,
        encode_counting_loss,
        vocabulary.copy,
        spells,
    )


def _as_control_symbol(model: bytes, piece_id: int) -> bytes:
    """Make the end token a control symbol, the only kind that sentencepiece never finds in text."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(model)
    proto.pieces[piece_id].type = ModelProto.SentencePiece.CONTROL
    return bytes(proto.SerializeToString())


class _Model(msgspec.Struct):
    unk_token: str | None = None
    unk_id: int | None = None


class _Spec(msgspec.Struct):
    """The little that is needed of a tokenizer.json, whose vocabulary is slow to parse."""

    model: _Model


def _hugging_face(file: Path, eod_token: str | int | None, own: str | None) -> Tokenizer:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a document stays text
    saved, eod_id = tokenizer.to_str().encode(), _eod(tokenizer.token_to_id, eod_token, own)
    size, end = max(tokenizer.get_vocab().values()) + 1, str(tokenizer.id_to_token(eod_id))
    effective = tokenizer.to_str().encode() if _make_safe(tokenizer, end, eod_id) else saved
    model = msgspec.json.decode(saved, type=_Spec).model
    unknown_id = tokenizer.token_to_id(model.unk_token) if model.unk_token else model.unk_id

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False).ids

    @cache
    def is_dropped(char: str) -> bool:
        """Whether the tokenizer drops this.

        BPE without an unknown token drops what it lacks, and a normaliser can drop anything.
        """
        return not char.isspace() and unknown_id not in (ids := encode(char)) and ids == encode(2 * char)

    def encode_counting_loss(text: str) -> tuple[list[int], int]:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        ids, lost = encoding.ids, sum(map(text.count, filter(is_dropped, set(text))))
        if unknown_id in ids:
            spans = (span for token, span in zip(ids, encoding.offsets, strict=True) if token == unknown_id)
            lost += sum(len(text[start:stop].strip()) for start, stop in spans)
        return ids, lost

    return Tokenizer(
        HUGGING_FACE_FILE,
        saved,
        effective,
        size,
        eod_id,
        end,
        encode,
        encode_counting_loss,
        tokenizer.get_vocab,
    )


def _make_safe(tokenizer: Any, end: str, eod_id: int) -> bool:
    """Keeps the end token out of text, and chance out of the ids. Returns whether that took a change."""
    from tokenizers import AddedToken, Regex, pre_tokenizers

    changed = False
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout, changed = None, True
    added = tokenizer.get_added_tokens_decoder().get(eod_id)
    if added and not added.special:
        tokenizer.add_special_tokens([AddedToken(end, normalized=added.normalized, special=True)])
        changed = True
    # A Unigram or word-level model has the token among its own, and an ordinary token can be merged.
    spelled = tokenizer.decode([eod_id], skip_special_tokens=False)
    probes = (form.format(text) for text in (end, spelled) for form in ("{}", "a{}", "a {} a", "a\n{}"))
    if len(end) > 1 and any(
        eod_id in tokenizer.encode(text, add_special_tokens=False).ids for text in probes
    ):
        first, *rest = (f"\\x{{{ord(char):X}}}" for char in end)
        inside = pre_tokenizers.Split(Regex(f"{first}(?={''.join(rest)})"), "merged_with_previous")
        steps = [] if tokenizer.pre_tokenizer is None else [tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer, changed = pre_tokenizers.Sequence([*steps, inside]), True
    return changed


def _eod(id_of: Callable[[str], int | None], wanted: str | int | None, own: str | None) -> int:
    if isinstance(wanted, int):
        return wanted
    for token in [wanted] if wanted else [*_END_TOKENS[:2], *filter(None, [own]), *_END_TOKENS[2:]]:
        if (found := id_of(token)) is not None:
            return found
    if wanted:
        raise UserError(f"--eod-token: the tokenizer has no token '{wanted}'.")
    raise UserError("The tokenizer has no usual end-of-text token. Name one with --eod-token.")
