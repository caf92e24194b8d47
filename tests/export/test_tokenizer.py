"""`AutoTokenizer` on an export gives the ids that are in the prepared data."""

import shutil

import pytest
import tokenizers

from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.prepare import prepare
from megatron_patches.errors import UserError
from megatron_patches.export import export_run
from tests.data.conftest import corpus, hugging_face, prepared, texts  # noqa: F401
from tests.data.tokenizer_kinds import sentencepiece_model, unigram
from tests.export.support import SETTINGS, exported, load
from tests.training.nano import train


def tokenizer_of(out):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(out, trust_remote_code=True)


def assert_gives_the_data(tokenizer, data, documents):
    ids = [i for text in tokenizer(documents).input_ids for i in (*text, tokenizer.eos_token_id)]
    assert ids == read_tokens(str(data / "tokens")).tolist()


@pytest.mark.parametrize(("kind", "size", "end"), [("trained", 600, "</s>"), ("given", 400, "<|endoftext|>")])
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
    assert model.generation_config.eos_token_id == model.config.eos_token_id == tokenizer.eos_token_id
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
