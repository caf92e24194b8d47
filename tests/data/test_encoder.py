"""The ids are those that `tokenizers` or sentencepiece gives for each whole document."""

import json
import random
import unicodedata
from itertools import product

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from megatron_patches.data import fast_bpe, pieces
from megatron_patches.data.encoder import Encoder
from megatron_patches.data.prepare import prepare
from megatron_patches.data.tokenizer import load_tokenizer
from megatron_patches.errors import UserError
from tests.data import tokenizer_kinds as kinds
from tests.data.conftest import write_jsonl
from tests.data.support import contents, documents, names, rows
from tests.data.tokenizer_kinds import BYTE_LEVEL, END, MIXED

FRAGMENTS = [
    *MIXED,
    *MIXED.split(),
    END,
    "<|im_end|>",
    "</think>",
    "\u0338",
    "\u1dfa",
    "\4",
    "\U0010ffff",
    "   ",
]
TEXT = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=30).map("".join)


def saved(tokenizer, folder):
    tokenizer.save(str(folder / "given.json"))
    tokenizer.encode_special_tokens = True
    return str(folder / "given.json")


def expected_ids(tokenizer, texts):
    return [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]


def encoded_ids(encoder, texts):
    encoded = encoder.encode(texts)
    return [row[:-1].tolist() for row in np.split(encoded.tokens, encoded.ends[:-1])]


@pytest.fixture(scope="module", params=BYTE_LEVEL)
def pair(request, tmp_path_factory, texts):
    reference = kinds.byte_level(request.param, texts)
    encoder = Encoder(load_tokenizer(saved(reference, tmp_path_factory.mktemp("kind"))))
    assert encoder.fast
    return encoder, reference


@settings(max_examples=60)
@given(st.lists(TEXT, min_size=1, max_size=10))
def test_the_fast_encoder_gives_the_ids_of_tokenizers(pair, batch):
    assert encoded_ids(pair[0], batch) == expected_ids(pair[1], batch)


@pytest.mark.parametrize("pair", ["gpt2", "qwen"], indirect=True)
def test_every_mark_and_a_sample_of_all_other_characters(pair):
    """Unicode has grown since the tables of `tokenizers` were made, most of all by marks."""
    every = [chr(point) for point in range(0x20000) if not 0xD800 <= point < 0xE000]
    chars = [*filter(unicodedata.combining, every), *every[::41], "\U00011935\U00011930", "\U000105d2\u0307"]
    batch = [f"{char}'s a\u0345{char}\u0334 {char}1" for char in chars]
    assert encoded_ids(pair[0], batch) == expected_ids(pair[1], batch)


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec.update(normalizer={"type": "Lowercase"}),
        lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(behavior="MergedWithNext"),
        lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": r"\w+"}),
        lambda spec: spec["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
        lambda spec: spec["pre_tokenizer"]["pretokenizers"][1].update(use_regex=True),
        lambda spec: spec["pre_tokenizer"]["pretokenizers"].insert(0, {"type": "WhitespaceSplit"}),
        lambda spec: spec["added_tokens"][-2].update(lstrip=True),
        lambda spec: spec["added_tokens"][-2].update(single_word=True),
        lambda spec: spec["added_tokens"][-2].update(content="im_end"),
    ],
)
def test_settings_that_the_fast_encoder_would_ignore_are_obeyed(tmp_path, texts, change):
    reference = kinds.changed(kinds.byte_level("qwen", texts), change)
    batch = [MIXED, "a<think>b  <think> <|im_end|> im_end"]
    assert encoded_ids(Encoder(load_tokenizer(saved(reference, tmp_path))), batch) == expected_ids(
        reference, batch
    )


def test_the_fast_encoder_is_loaded_anew_to_bound_its_cache(pair, texts, monkeypatch):
    monkeypatch.setattr(fast_bpe, "MIN_BYTES_A_LOAD", 0)
    monkeypatch.setattr(fast_bpe, "MAX_CACHE_PAGES", -(2**40))
    before = pair[0].fast._backend
    assert encoded_ids(pair[0], texts[:3]) == expected_ids(pair[1], texts[:3])
    assert pair[0].fast._backend is not before


def test_a_mismatch_makes_the_job_start_again_with_tokenizers(tmp_path, texts, small_chunks, monkeypatch):
    """The fault shows late, when parts that the fast encoder made exist already."""
    reference, encode, said = kinds.byte_level("gpt2", texts), fast_bpe.FastBPE.encode, []

    def faulty(self, data):
        ids = encode(self, data).copy()
        ids[0] += b"late" in data
        return ids

    monkeypatch.setattr(fast_bpe.FastBPE, "encode", faulty)
    batch = [*texts[:100], "late " * 1000, "late " * 1000]
    source = write_jsonl(tmp_path / "a.jsonl", batch)
    prepare([source], tmp_path / "out", saved(reference, tmp_path), workers=1, say=said.append)
    assert [row[:-1] for row in rows(tmp_path / "out")] == expected_ids(reference, batch)
    assert len(said) == 1 and "Starting again" in said[0]


@pytest.mark.parametrize(
    "kind", ["qwen", "llama3", "prefix space", "smollm", "unigram", "llama2", "sentencepiece"]
)
def test_long_documents_give_the_ids_of_the_whole(tmp_path, texts, kind, small_chunks, monkeypatch):
    monkeypatch.setattr("megatron_patches.data.encoder.PIECE_CHARS", 2400)
    chance, plain = random.Random(0), MIXED.replace("\r", "")
    books = [
        "\n\n".join(texts[:40]),
        "".join(chance.choices([*plain, "\n\n", "   "], k=9000)) + "\u1dfa",
        *("a" + run * (9000 // len(run)) for run in ("a", "ab", "123", "专家，", " ", " \n")),  # noqa: RUF001
    ]
    if kind == "sentencepiece":
        source = kinds.sentencepiece_model(tmp_path, [*texts[:50], *[MIXED] * 50], model_type="bpe")
        expected = sentencepiece.SentencePieceProcessor(str(source)).encode(books)
    else:
        reference = (
            kinds.byte_level(kind, texts) if kind in BYTE_LEVEL else getattr(kinds, kind)([MIXED, *texts])
        )
        source, expected = saved(reference, tmp_path), expected_ids(reference, books)
    for index, book in enumerate(books):
        (tmp_path / f"{index}.txt").write_text(book)
    prepare([tmp_path / "*.txt"], tmp_path / "files", str(source), workers=1)
    prepare([write_jsonl(tmp_path / "a.jsonl", books)], tmp_path / "lines", str(source), workers=1)
    assert [row[:-1] for row in rows(tmp_path / "files")] == expected
    assert contents(tmp_path / "lines") == contents(tmp_path / "files")


@pytest.mark.parametrize("unit", ["two words ", "专家很多没有空格"])
def test_a_tokenizer_is_never_given_a_long_document_at_once(prepared, unit):
    encode, text = load_tokenizer(str(prepared)).encode, unit * (500_000 // len(unit))
    found = list(pieces.pieces(encode, text, 50_000))
    assert "".join(piece[context:] for piece, context in found) == text
    assert max(len(piece) for piece, _ in found) < 80_000


@pytest.mark.parametrize("kind", ["user-defined", "added", "ordinary", "unigram", "word level"])
def test_the_end_token_in_a_text_stays_text(run, tmp_path, texts, kind):
    end = {"ordinary": "ab", "unigram": "</s>"}.get(kind, END)
    if kind == "user-defined":
        source = kinds.sentencepiece_model(
            tmp_path, [*texts, "< | endoftext | >"], user_defined_symbols=[END], character_coverage=1
        )
    elif kind == "word level":
        words = tokenizers.Tokenizer(
            models.WordLevel({"?": 0, END: 1, "a": 2, "<": 3, END[1:]: 4}, unk_token="?")
        )
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        source = saved(words, tmp_path)
    elif kind == "unigram":
        source = saved(kinds.unigram(texts), tmp_path)
    else:
        tokenizer = kinds.byte_level("gpt2", texts)
        tokenizer = kinds.changed(tokenizer, lambda spec: spec["added_tokens"][0].update(special=False))
        source = saved(tokenizer, tmp_path)
    text = f"a {end} a {end}"
    (found,) = documents(run({"a.txt": text}, source, eod_token=end))
    assert found.replace(" ", "") == text.replace(" ", "")


def test_an_end_token_that_text_cannot_do_without_is_refused(run, hugging_face):
    with pytest.raises(UserError, match="needs its end token 'z' for ordinary text"):
        run({"a.txt": "z"}, hugging_face, eod_token="z")


@pytest.mark.parametrize("kind", ["sentencepiece", "unigram", "word piece", "no unknown token"])
def test_a_tokenizer_is_judged_by_the_text_that_it_loses(run, tmp_path, texts, kind):
    """A run of unknown characters is one token, or none."""
    if kind == "sentencepiece":
        source = kinds.sentencepiece_model(tmp_path, texts[:300])
    elif kind == "unigram":
        source = saved(kinds.unigram(texts[:300]), tmp_path)
    else:
        vocabulary = {"?": 0, "[SEP]": 1, "a": 2}
        model = (
            models.WordPiece(vocabulary, unk_token="?")
            if kind == "word piece"
            else models.BPE(vocabulary, [])
        )
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizers.Whitespace(), normalizers.Lowercase()
        source = saved(tokenizer, tmp_path)
    with pytest.raises(UserError, match="no token for 25% of the text"):
        run({"a.txt": "a " * 1500, "b.txt": "中文" * 500}, source)
    assert not any(name.startswith((".out", "out")) for name in names(tmp_path))
    said = []
    run({"b.txt": "中文" * 5}, source, say=said.append)
    assert said == ["The tokenizer has no token for 10 characters, 0.33% of the text."]


def test_an_added_token_that_is_not_special_is_matched(run, tmp_path, texts):
    tokenizer = kinds.byte_level("gpt2", texts)
    tokenizer.add_tokens([AddedToken("<tool>")])
    out = run({"a.jsonl": json.dumps({"text": "<tool>"})}, saved(tokenizer, tmp_path))
    assert rows(out) == [[tokenizer.token_to_id("<tool>"), tokenizer.token_to_id(END)]]


def test_merges_that_make_the_same_token_keep_their_order(tmp_path):
    """A tokenizer that was converted from tiktoken, as Llama 3's, lists every way to make each token."""
    words = ["".join(letters) for length in range(1, 8) for letters in product("ab", repeat=length)]
    for seed in range(5):
        chance = random.Random(seed)
        made = chance.sample(words[2:30], 14)
        ids = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *made, END])}
        ways = [(token[:i], token[i:]) for token in made for i in range(len(token) - 1, 0, -1)]
        reference = tokenizers.Tokenizer(models.BPE(ids, [way for way in ways if ids.keys() >= set(way)]))
        reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        fast = Encoder(load_tokenizer(saved(reference, tmp_path))).fast
        assert [fast.encode(word.encode()).tolist() for word in words] == expected_ids(reference, words)


def test_an_end_token_of_unknown_characters_does_not_make_the_tokenizer_unfit(run, tmp_path, texts):
    source = kinds.sentencepiece_model(tmp_path, texts[:300], user_defined_symbols=[END])
    assert len(rows(run({"a.txt": f"abc {END} abc"}, source))) == 1


def test_composed_characters_are_not_lost(tmp_path, texts):
    tokenizer = load_tokenizer(saved(kinds.byte_level("qwen", texts), tmp_path))
    assert tokenizer.encode_counting_loss(unicodedata.normalize("NFD", "전문가 été"))[1] == 0
