"""`AutoTokenizer` on an export gives the ids that are in the prepared data."""

import json
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.prepare import prepare
from megatron_patches.data.recorded import gives_same_ids
from megatron_patches.data.tokenizer import load_tokenizer
from megatron_patches.errors import UserError
from megatron_patches.export import export_run
from megatron_patches.export.sentencepiece_json import as_tokenizer_json
from megatron_patches.formats import PREPARED
from tests.data.conftest import corpus, hugging_face, prepared, texts  # noqa: F401
from tests.data.tokenizer_kinds import BYTE_LEVEL, byte_level, sentencepiece_model, unigram
from tests.export.support import SETTINGS, chat_tokenizer, exported, load
from tests.training.nano import train


def tokenizer_of(out):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(out, trust_remote_code=True)


def assert_gives_the_data(tokenizer, data, documents):
    """In a corpus, a special token's spelling is text. In a prompt it is that token."""
    end, encoded = PREPARED.read(data)["tokenizer"]["eod_id"], tokenizer(documents, split_special_tokens=True)
    assert [i for text in encoded.input_ids for i in (*text, end)] == read_tokens(
        str(data / "tokens")
    ).tolist()
    assert tokenizer("c" + tokenizer.eos_token).input_ids == [
        *tokenizer("c").input_ids,
        tokenizer.eos_token_id,
    ]


@pytest.mark.parametrize(("kind", "size", "end"), [("trained", 600, "</s>"), ("given", 400, "<|im_end|>")])
def test_a_runs_tokenizer(request, tmp_path, kind, size, end):
    data, documents = request.getfixturevalue("prepared"), request.getfixturevalue("texts")
    if kind == "given":
        source = str(request.getfixturevalue("hugging_face"))
        prepare([request.getfixturevalue("corpus")], data := tmp_path / "data", source, workers=1)
    train(tmp_path / "run", *SETTINGS, f"data={data}").ok()
    lines = export_run(tmp_path / "run", out := tmp_path / "out")
    tokenizer, model = tokenizer_of(out), load(out)

    assert_gives_the_data(tokenizer, data, documents)
    assert tokenizer.batch_decode(tokenizer(documents).input_ids) == documents
    ended = [*tokenizer.encode(" é "), tokenizer.eos_token_id, *tokenizer.encode(" a")]
    assert tokenizer.decode(ended) == f" é {end} a"
    assert tokenizer.decode(ended, skip_special_tokens=True) == " é  a"
    assert model.config.eos_token_id == tokenizer.eos_token_id
    assert model.generation_config.eos_token_id == {"trained": 1, "given": [2, 1]}[kind]
    assert not list(out.glob("tokenization*.py"))
    # Every id that the model can generate is a token.
    batch = tokenizer(["a b c d", "e"], padding=True, return_tensors="pt")
    assert model(**batch).logits.shape[-1] == len(tokenizer) == size
    assert f"{-size % 128} padding rows" in "".join(lines) and batch.attention_mask[:, -1].all()

    tokenizer.save_pretrained(tmp_path / "again")
    assert_gives_the_data(tokenizer_of(tmp_path / "again"), data, documents)


@pytest.fixture(scope="module")
def plain_run(request, tmp_path_factory):
    """Trained on a plain Megatron data set, which brings no tokenizer."""
    folder = tmp_path_factory.mktemp("plain")
    for file in request.getfixturevalue("prepared").glob("tokens.*"):
        shutil.copy(file, folder)
    flags = ("megatron.tokenizer_type=NullTokenizer", "megatron.vocab_size=600")
    train(folder / "run", *SETTINGS, f"data={folder / 'tokens'}", *flags).ok()
    return folder / "run"


def test_a_run_without_a_tokenizer_says_so(plain_run, tmp_path):
    assert any("no tokenizer" in line for line in export_run(plain_run, tmp_path / "out"))
    assert not list((tmp_path / "out").glob("token*")) and load(tmp_path / "out").config.vocab_size == 600


def test_a_tokenizer_that_is_too_large_is_refused(plain_run, seed, tmp_path):
    with pytest.raises(UserError, match="1,024 tokens, and the model only 640"):
        export_run(plain_run, tmp_path / "out", tokenizer=str(seed().run))


@pytest.mark.parametrize(
    "kind", ["unigram", "user-defined end", "chat end", "ordinary end", "added end", "unigram.json"]
)
def test_a_given_tokenizer(request, plain_run, tmp_path, kind):
    documents, source = request.getfixturevalue("texts"), request.getfixturevalue("hugging_face")
    end = {"chat end": "<|im_end|>", "ordinary end": "ab", "added end": "quote"}.get(kind)
    if kind == "user-defined end":
        source = sentencepiece_model(tmp_path, documents[:300], user_defined_symbols=["<|endoftext|>"])
    if kind == "added end":
        added = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        added.add_tokens([end])
        added.save(str(source := tmp_path / "added.json"))
    if kind == "unigram.json":
        unigram(documents).save(str(source := tmp_path / kind))
    if kind == "unigram":  # sentencepiece's defaults: it normalises, adds a space, and has unknown pieces
        source = sentencepiece_model(tmp_path, documents[:300])
    prepare([request.getfixturevalue("corpus")], tmp_path / "data", str(source), eod_token=end, workers=1)
    out = exported(plain_run, tmp_path / "out", tokenizer=str(source), eod_token=end)
    assert_gives_the_data(tokenizer_of(out), tmp_path / "data", documents)


def test_a_trained_tokenizer_as_json_has_the_same_ids(request):
    own = load_tokenizer(str(request.getfixturevalue("prepared")))
    converted = tokenizers.Tokenizer.from_str(as_tokenizer_json(own).decode())
    converted.encode_special_tokens = True

    @given(st.text("aab é\u2581\n", max_size=300) | st.text() | st.just("<unk></s><0x41>"))
    def check(text):
        assert converted.encode(text).ids == own.encode(text)
        assert converted.decode(own.encode(text)) == text

    check()


CHAT = [{"role": "user", "content": "abc <think>"}, {"role": "assistant", "content": "de"}]


@pytest.mark.parametrize("form", ["files", "one config", "special_tokens_map", "sentencepiece"])
def test_special_tokens_and_chat_templates_pass_through_prepare(request, plain_run, tmp_path, form):
    source = chat_tokenizer(tmp_path / "source", request.getfixturevalue("texts"))
    settings = json.loads((file := source / "tokenizer_config.json").read_text())
    if form != "files":
        settings["chat_template"] = (source / "chat_template.jinja").read_text()
        (source / "chat_template.jinja").unlink()
        shutil.rmtree(source / "additional_chat_templates")
    if form == "special_tokens_map":
        named = {role: settings.pop(role) for role in ("eos_token", "pad_token")}
        (source / "special_tokens_map.json").write_text(json.dumps(named))
    if form == "sentencepiece":  # its added tokens are in no file but the config
        (source / "tokenizer.json").unlink()
        sentencepiece_model(source, request.getfixturevalue("texts")[:300]).rename(source / "tokenizer.model")
        added = enumerate(("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>"), 100)
        settings["added_tokens_decoder"] = {i: {"content": text, "special": i < 103} for i, text in added}
        settings["tokenizer_class"] = "SentencePieceBackend"
    file.write_text(json.dumps(settings))
    expected, text = tokenizer_of(source), request.getfixturevalue("corpus")
    prepare([text], tmp_path / "first", str(source), workers=1)
    shutil.rmtree(source)
    prepare([text], tmp_path / "data", str(tmp_path / "first"), workers=1)
    if form == "files":
        train(run := tmp_path / "run", *SETTINGS, f"data={tmp_path / 'data'}").ok()
        out = exported(run, tmp_path / "out")
    else:
        out = exported(plain_run, tmp_path / "out", tokenizer=str(tmp_path / "data"))
    tokenizer = tokenizer_of(out)

    assert tokenizer.chat_template == expected.chat_template
    assert tokenizer.special_tokens_map == expected.special_tokens_map
    assert tokenizer.get_vocab() == expected.get_vocab()
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert ids == expected.apply_chat_template(CHAT)["input_ids"] and ids.count(tokenizer.eos_token_id) == 2
    assert json.loads((out / "config.json").read_text())["vocab_size"] == len(expected)
    assert tokenizer.eos_token_id in json.loads((out / "generation_config.json").read_text())["eos_token_id"]


def test_a_run_takes_a_chat_template_later_but_no_other_ids(request, seed, tmp_path):
    source = shutil.copytree(seed().out, tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert tokenizer_of(exported(seed().run, tmp_path / "out", tokenizer=str(source))).chat_template
    with pytest.raises(UserError, match="gives other ids"):
        export_run(seed().run, tmp_path / "other", tokenizer=str(request.getfixturevalue("prepared")))


def test_tokenizers_agree_only_if_they_split_alike(request, tmp_path):
    """These have one vocabulary, and differ in their pre-tokenizers and normalisers."""
    base, loaded = byte_level("gpt2", request.getfixturevalue("texts")), []
    for kind in sorted({*BYTE_LEVEL} - {"neox"}):
        other = byte_level(kind, request.getfixturevalue("texts"))
        base.pre_tokenizer, base.normalizer = other.pre_tokenizer, other.normalizer
        base.save(str(tmp_path / f"{kind}.json"))
        loaded.append(load_tokenizer(str(tmp_path / f"{kind}.json")))
    assert all(gives_same_ids(one, other) == (one is other) for one in loaded for other in loaded)
