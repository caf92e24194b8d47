"""Byte-level BPE through gigatoken, for the tokenizers and the text on which it equals `tokenizers`.

gigatoken ignores settings that it does not know, so only the shapes listed here reach it. It gets no
special token, which therefore stays text. Its Unicode tables are newer than those of `tokenizers`, so
a character on which the two could differ sends its text to `tokenizers`.
"""

import unicodedata
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

#: Ends each text of a batch. Unicode will never assign it, so no trusted text holds it.
SEPARATOR = "\U0010ffff"
#: gigatoken keeps every word that it has seen. It is loaded anew once it has grown by this much.
MAX_CACHE_PAGES, MIN_BYTES_A_LOAD = (192 << 20) // 4096, 32 << 20
_UNSEEN, _TRUSTED, _DISTRUSTED = 0, 1, 2
_ASCII = bytes(range(128))
#: Old scripts, among which Unicode still adds compositions.
_OLD_SCRIPTS = range(0x10000, 0x1D000)


class Unsupported(Exception):
    """The tokenizer has a setting that gigatoken lacks or would ignore."""


class FastBPE:
    def __init__(self, tokenizer_json: bytes, vocab_size: int) -> None:
        spec = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
        model: dict[str, Any] = msgspec.json.decode(spec["model"], type=dict[str, msgspec.Raw])
        small = {
            key: msgspec.json.decode(raw) for key, raw in model.items() if key not in ("vocab", "merges")
        }
        others = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        _require(small["type"] == "BPE" and not any(map(small.get, others)))
        normalizers = _steps(msgspec.json.decode(spec["normalizer"]), "normalizers")
        _require(all(step["type"] == "NFC" for step in normalizers))
        self._has_nfc = bool(normalizers)
        pre_tokenizer, self._splits_digits = _pre_tokenizer(msgspec.json.decode(spec["pre_tokenizer"]))
        added = _added_tokens(msgspec.json.decode(spec["added_tokens"]), self._has_nfc)

        vocabulary = msgspec.json.decode(model["vocab"], type=dict[str, int])
        alphabet = _byte_alphabet()
        self._missing_bytes = {byte for byte, symbol in enumerate(alphabet) if symbol not in vocabulary}
        _require(not self._has_nfc or not (self._missing_bytes or self._splits_digits))
        self.separator_id = vocab_size
        if self._missing_bytes:  # gigatoken needs them all; text that holds one is not trusted
            vocabulary |= {alphabet[byte]: vocab_size + 1 + byte for byte in self._missing_bytes}
            model["vocab"] = vocabulary
        if self._splits_digits:  # an added token splits the text as the Digits step does
            _require(not any(char.isdigit() for token in added for char in token["content"]))
            added += [_token(digit, vocabulary[digit]) for digit in "0123456789"]
        added.append(_token(SEPARATOR, self.separator_id))
        changed = {"model": model, "pre_tokenizer": pre_tokenizer, "added_tokens": added}
        self._json = msgspec.json.encode(spec | changed)
        self._trust = np.zeros(0x110000, np.uint8)
        self._pages = 0
        self._load()

    def encode(self, data: bytes) -> NDArray[np.uint32]:
        self._pages = self._pages or _resident_pages()
        self._encoded += len(data)
        ids: NDArray[np.uint32] = self._backend.encode(data)
        if self._encoded > MIN_BYTES_A_LOAD and _resident_pages() > self._pages + MAX_CACHE_PAGES:
            self._load()
        return ids

    def distrusted(self, data: bytes) -> NDArray[np.intp]:
        """The offsets in UTF-8 `data` of the characters that `tokenizers` must encode."""
        array, found = np.frombuffer(data, np.uint8), [np.zeros(0, np.intp)]
        found += [
            np.flatnonzero(array == byte) for byte in self._missing_bytes if byte < 128 and byte in data
        ]
        if not data.isascii():
            points = np.frombuffer(_without_ascii(data).encode("utf-32-le"), "<u4")
            trust = self._trust.take(points)
            if not trust.all():
                self._judge("".join(map(chr, np.unique(points[trust == _UNSEEN]).tolist())))
                trust = self._trust.take(points)
            if trust.max() == _DISTRUSTED:
                found.append(np.flatnonzero(array >= 0xC0)[trust == _DISTRUSTED])
        return np.concatenate(found)

    def _load(self) -> None:
        from gigatoken.gigatoken_rs import load_hf_json

        self._backend: Any = None  # frees the old cache first
        try:
            self._backend = load_hf_json(self._json)
        except (RuntimeError, ValueError) as error:  # such as a pattern that it has no code for
            raise Unsupported from error
        self._encoded = 0

    def _judge(self, chars: str) -> None:
        """Mark characters as trusted or not. It asks `tokenizers`, so it holds for each release of that."""
        from tokenizers import Regex, normalizers

        assigned = set(normalizers.Replace(Regex(r"\p{Cn}"), "").normalize_str(chars))
        decompose = normalizers.NFD().normalize_str
        for char in chars:
            category = unicodedata.category(char)
            trusted = char in assigned and category != "Cn" and self._missing_bytes.isdisjoint(char.encode())
            if self._splits_digits and category[0] == "N":
                trusted = False
            if trusted and self._has_nfc:
                marks = f"\u0345{char}\u0334"  # the last and the first in canonical order
                trusted = decompose(marks) == unicodedata.normalize("NFD", marks)
                trusted &= ord(char) not in _OLD_SCRIPTS
            self._trust[ord(char)] = _TRUSTED if trusted else _DISTRUSTED


def _without_ascii(data: bytes) -> str:
    """Drop ASCII, eight bytes at a time first, which is several times faster on English text."""
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    mixed = words[words & np.uint64(0x8080808080808080) != 0].tobytes() + data[words.nbytes :]
    return mixed.translate(None, _ASCII).decode()


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [leaf for child in step[key] for leaf in _steps(child, key)]
    return [step] if step else []


def _pre_tokenizer(spec: dict[str, Any] | None) -> tuple[Any, bool]:
    """What to give gigatoken, and whether each digit must be split off first."""
    steps = _steps(spec, "pretokenizers")
    _require(steps and steps[-1]["type"] == "ByteLevel")
    *splits, last = steps
    _require(not (splits and last["add_prefix_space"]))
    if last["use_regex"]:
        _require(splits in ([], [{"type": "Digits", "individual_digits": True}]))
        return last, bool(splits)
    _require(splits and all(step["type"] == "Split" and "Regex" in step["pattern"] for step in splits))
    # A lone pattern that gigatoken knows matches all text, so keeping only its matches is the same.
    ways = [("Isolated", False)] + [("Removed", True)] * (len(splits) == 1)
    _require(all((step["behavior"], step["invert"]) in ways for step in splits))
    return spec, False


def _added_tokens(tokens: list[dict[str, Any]], has_nfc: bool) -> list[dict[str, Any]]:
    """Those that are matched in text. `tokenizers` matches in rounds, and gigatoken all at once."""
    matched = [token for token in tokens if not token["special"]]
    for token in matched:
        _require(not (token["lstrip"] or token["rstrip"] or token["single_word"]))
        _require(not (has_nfc and token["normalized"] and token["content"].strip(" ")))
    rounds: dict[tuple[bool, bool], set[str]] = {}
    for token in tokens:
        rounds.setdefault((token["special"], token["normalized"]), set()).add(token["content"])
    for kind, contents in rounds.items():
        starts = {content[:end] for content in contents for end in range(1, len(content) + 1)}
        for other_kind, others in rounds.items():
            if other_kind != kind and not (kind[0] and other_kind[0]):
                whole = tuple(contents)
                ends = {other[start:] for other in others for start in range(len(other))}
                _require(ends.isdisjoint(starts) and not any(end.startswith(whole) for end in ends))
    return matched


def _token(content: str, token_id: int) -> dict[str, Any]:
    flags = dict.fromkeys(("special", "normalized", "lstrip", "rstrip", "single_word"), False)
    return {"id": token_id, "content": content, **flags}


def _byte_alphabet() -> list[str]:
    """The character that stands for each byte: itself if it is visible, else one from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def _resident_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1])
