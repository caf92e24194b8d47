"""`idbal prepare`, read back with Megatron's own reader and the tokenizers' own decoders."""

import gzip
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from megatron_patches.data.fingerprint import fingerprint
from megatron_patches.data.indexed import IndexedWriter
from megatron_patches.data.prepare import prepare
from megatron_patches.errors import UserError
from tests.data.conftest import write_jsonl
from tests.data.support import LINES, contents, documents, rows


def test_a_trained_tokenizer_loses_no_character(prepared, texts):
    assert documents(prepared) == texts
    assert sorted(contents(prepared)) == ["manifest.json", "tokenizer.model", "tokens.bin", "tokens.idx"]


def test_megatron_reads_the_files_and_the_manifest_has_their_fingerprint(prepared):
    dataset = IndexedDataset(str(prepared / "tokens"))
    assert [dataset[index].tolist() for index in range(len(dataset))] == rows(prepared)
    assert json.loads((prepared / "manifest.json").read_text())["fingerprint"] == fingerprint(
        prepared / "tokens"
    )


def test_the_sample_for_a_new_tokenizer_spans_the_corpus_however_it_is_stored(tmp_path, texts):
    many = texts[:300] * 4 + ["wxyz " * 20_000]  # more than the sample holds
    prepare([write_jsonl(tmp_path / "all.jsonl", many)], tmp_path / "one", vocab_size=600, workers=1)
    shards = [write_jsonl(tmp_path / "a.jsonl", many[:7]), write_jsonl(tmp_path / "b.jsonl", many[7:-1])]
    (tmp_path / "c.txt").write_text(many[-1])
    prepare([*shards, tmp_path / "c.txt"], tmp_path / "three", vocab_size=600, workers=1)
    assert contents(tmp_path / "one") == contents(tmp_path / "three")
    assert (
        len(sentencepiece.SentencePieceProcessor(str(tmp_path / "one/tokenizer.model")).encode(" wxyz")) == 1
    )


def test_training_loads_no_library_that_only_preparing_needs():
    heavy = "{'pyarrow', 'fsspec', 'gigatoken'}"
    code = f"import sys, megatron_patches.data.selection; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_hugging_face_tokenizer_neither_cuts_nor_pads_nor_obeys_the_text(run, corpus, texts, hugging_face):
    out = run({"a.jsonl": corpus.read_bytes()}, hugging_face)
    manifest = json.loads((out / "manifest.json").read_text())
    tokens = np.fromfile(out / "tokens.bin", np.uint16)
    assert documents(out) == texts and 0 not in tokens
    assert (manifest["tokenizer"]["eod_id"], manifest["tokenizer"]["vocab_size"]) == (1, 400)
    assert (manifest["documents"], manifest["tokens"]) == (len(texts), len(tokens))


@pytest.mark.parametrize("source", ["out", "out/tokenizer.json"])
def test_a_prepared_folder_passes_on_its_tokenizer_and_end_token(run, tmp_path, hugging_face, source):
    first = run({"a.jsonl": LINES}, hugging_face, eod_token="<|im_end|>")
    manifest = prepare([tmp_path / "in"], tmp_path / "again", str(tmp_path / source), workers=1)
    assert manifest["tokenizer"]["eod_id"] == 2 and contents(tmp_path / "again") == contents(first)


def test_the_result_does_not_depend_on_the_workers(corpus, prepared, tmp_path, small_chunks):
    seen = []
    prepare([corpus], tmp_path / "out", vocab_size=600, workers=3, progress=lambda *both: seen.append(both))
    assert contents(tmp_path / "out") == contents(prepared)
    assert len(seen) > 1 and seen == sorted(seen) and seen[-1] == (corpus.stat().st_size,) * 2


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=9),
    st.sampled_from([2**16, 2**16 + 1]),
    st.integers(1, 9),
)
def test_the_files_are_those_that_megatrons_builder_writes(tmp_path_factory, lengths, vocabulary, chunk):
    folder, ends = tmp_path_factory.mktemp("index"), np.cumsum(lengths)
    tokens = vocabulary - 1 - np.arange(ends[-1])
    writer = IndexedWriter(folder / "ours", vocabulary)
    for start in range(0, len(tokens), chunk):
        writer.add(tokens[start : start + chunk], ends[(ends > start) & (ends <= start + chunk)] - start)
    writer.finish()
    builder = IndexedDatasetBuilder(str(folder / "its.bin"), np.uint16 if vocabulary <= 2**16 else np.int32)
    for document in np.split(tokens, ends[:-1]):
        builder.add_document(document, [len(document)])
    builder.finalize(str(folder / "its.idx"))
    for suffix in ("bin", "idx"):
        assert (folder / f"ours.{suffix}").read_bytes() == (folder / f"its.{suffix}").read_bytes()


def test_progress_counts_a_gzipped_file_by_its_size_on_disk(run, corpus):
    data, seen = gzip.compress(corpus.read_bytes()), []
    run({"a.jsonl.gz": data}, progress=lambda *both: seen.append(both))
    assert seen[-1] == (len(data), len(data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "missing/tokenizer.json"}, "does not exist"),
        ({"tokenizer": "./missing"}, "does not exist"),
        ({"tokenizer": "in"}, "holds neither"),
        ({"tokenizer": "in/a.json"}, "Cannot load the tokenizer"),
        ({"tokenizer": "in/b.txt"}, "Cannot load the tokenizer"),
        ({"eod_token": "<end>"}, "has no token '<end>'"),
        ({"tokenizer": None, "vocab_size": 256}, "at least 512"),
    ],
)
def test_bad_tokenizers(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run({"a.json": LINES, "b.txt": "x"}, **options)


def test_nothing_is_overwritten(run):
    before = contents(out := run({"a.txt": "x"}))
    with pytest.raises(UserError, match="already exists"):
        run({"a.txt": "y"})
    assert contents(out) == before


def test_memory_does_not_grow_with_the_input(tmp_path, prepared, monkeypatch):
    """The writing process, on short documents. benchmarks/prepare.py measures the workers too."""
    monkeypatch.setattr("megatron_patches.data.prepare.CHUNK_BYTES", 20_000)
    monkeypatch.setattr("megatron_patches.data.indexed._CHUNK", 1000)
    peaks = []
    for count in (10_000, 60_000):
        path = write_jsonl(tmp_path / f"{count}.jsonl", ["abc"] * count)
        tracemalloc.start()
        assert prepare([path], tmp_path / str(count), str(prepared), workers=1)["documents"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * 50_000  # under two bytes for each further document


def test_a_dry_run_checks_and_writes_nothing(run, tmp_path, hugging_face):
    run({"a.jsonl": LINES, "b.csv": "text\nx"}, hugging_face, dry_run=True, say=(said := []).append)
    assert said[0].startswith("Files to read: 1 jsonl, 1 csv;") and said[1].startswith("Encoder: gigatoken")
    with pytest.raises(UserError, match="has no 'text' column"):
        run({"b.csv": "body\nx"}, dry_run=True)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
