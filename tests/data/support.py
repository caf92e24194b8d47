"""Read a prepared folder back, with the tokenizers' own decoders."""

import json

import numpy as np
import sentencepiece
import tokenizers

LINES = '{"text": "été"}\n{"text": "b\\nc"}\n'


def rows(folder):
    """The ids of each document, which must hold the end token once, at its end."""
    manifest = json.loads((folder / "manifest.json").read_text())
    entry = manifest["tokenizer"]
    tokens = np.fromfile(folder / "tokens.bin", np.uint16 if entry["vocab_size"] <= 2**16 else np.int32)
    lengths = np.fromfile(folder / "tokens.idx", np.int32, manifest["documents"], offset=34)
    found = [row.tolist() for row in np.split(tokens, lengths.cumsum()[:-1])]
    assert lengths.sum() == len(tokens) and all(row.index(entry["eod_id"]) == len(row) - 1 for row in found)
    return found


def documents(folder):
    if (folder / "tokenizer.json").exists():
        decoder = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        decoder = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return [decoder.decode(row[:-1]) for row in rows(folder)]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
