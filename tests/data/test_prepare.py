"""`idbal prepare`, read back with Megatron's own reader and the tokenizers' own decoders."""

import gzip
import json
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from megatron_patches.data import sources
from megatron_patches.data.indexed import IndexedWriter
from megatron_patches.data.prepare import prepare
from megatron_patches.errors import UserError
from tests.cluster.support import until
from tests.data.conftest import write_jsonl

LINES = '{"text": "été"}\n{"text": "b\\nc"}\n'


def documents(folder):
    """The text of each document, which must hold the end token once, at its end."""
    entry = json.loads((folder / "manifest.json").read_text())["tokenizer"]
    if entry["file"] == "tokenizer.json":
        decoder = tokenizers.Tokenizer.from_file(str(folder / entry["file"]))
    else:
        decoder = sentencepiece.SentencePieceProcessor(str(folder / entry["file"]))
    dataset = IndexedDataset(str(folder / "tokens"))
    rows = [dataset[index].tolist() for index in range(len(dataset))]
    assert all(row.index(entry["eod_id"]) == len(row) - 1 for row in rows)
    return [decoder.decode(row[:-1]) for row in rows]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def run(tmp_path, prepared):
    """Saves files under in/, and prepares that folder into out/."""

    def prepare_files(files, tokenizer=prepared, **options):
        for name, data in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        prepare([tmp_path / "in"], tmp_path / "out", tokenizer and str(tokenizer), workers=1, **options)
        return tmp_path / "out"

    return prepare_files


def test_a_trained_tokenizer_loses_no_character(prepared, texts):
    assert documents(prepared) == texts
    assert sorted(contents(prepared)) == ["manifest.json", "tokenizer.model", "tokens.bin", "tokens.idx"]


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


def test_the_result_does_not_depend_on_the_workers(corpus, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_CHARS", 1000)
    monkeypatch.setattr("megatron_patches.data.prepare.BLOCK_CHARS", 1000)
    seen = []
    prepare([corpus], tmp_path / "out", vocab_size=600, workers=3, progress=lambda *both: seen.append(both))
    assert contents(tmp_path / "out") == contents(prepared)
    assert len(seen) > 20 and seen == sorted(seen) and seen[-1] == (corpus.stat().st_size,) * 2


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


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": LINES.rstrip()},
        {"a.jsonl": "\ufeff" + LINES.replace("\n{", "\n\ufeff{")},
        {"a.ndjson": LINES.replace("}\n", "} \r\n\r\n")},
        {"a.json": "\n \n" + LINES.replace("é", "\\u00e9")},
        {"A.JSONL": LINES.replace("text", "Text")},
        {"a.jsonl": '{"text": ""}\n{"text": null}\n' + LINES + '{"text": " \\n"}'},
        {"a.jsonl.gz": b"".join(gzip.compress(line.encode()) for line in LINES.splitlines(True))},
        {"a/é.txt": "\ufeffété", "b.md.GZ": gzip.compress(b"b\r\nc"), ".hidden": "x", "c": "", "d": " \n"},
    ],
)
def test_files_as_people_save_them(run, files):
    assert documents(run(files)) == ["été", "b\nc"]


def test_progress_counts_a_gzipped_file_by_its_size_on_disk(run, corpus):
    data, seen = gzip.compress(corpus.read_bytes()), []
    run({"a.jsonl.gz": data}, progress=lambda *both: seen.append(both))
    assert seen[-1] == (len(data), len(data))


def test_a_text_file_of_many_blocks_is_one_document(run, texts, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_CHARS", 100)
    book = "\n".join(texts[:50]) + "\n" * 300
    assert documents(run({"a.txt": book, "b.txt": '{"not": "JSONL"}'})) == [book, '{"not": "JSONL"}']


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": LINES * 50 + "\n{'text': 1}"}, r"a.jsonl, line 102: this is not a JSON object"),
        (
            {"a.jsonl": LINES + '{"content": "x"}'},
            r"line 3: this has no 'text' field \(its fields: 'content'",
        ),
        ({"a.jsonl": LINES + '{"text": 5}'}, "line 3: this has a 'text' that is not a string"),
        ({"a.json": '[{"text": "x"}]'}, "line 1: this is a JSON list"),
        ({"a.jsonl": '{"text": "\\ud83d"}'}, "line 1: this escapes half a Unicode character"),
        ({"a.jsonl": "[" * 100_000}, "line 1: this is not a JSON object"),
        ({"a.txt": "ok\nété".encode("latin-1")}, "a.txt, line 2: this is not UTF-8"),
        ({"a.txt": "plain".encode("utf-16-le")}, "a.txt, line 1: this is not UTF-8"),
        ({"a.txt": gzip.compress(b"x")}, "a.txt, line 1: this is not UTF-8"),
        ({"part-0001": LINES}, "part-0001, line 1: this is JSONL"),
        ({"a.jsonl.gz": gzip.compress(LINES.encode())[:-9]}, "gzip data is damaged"),
        ({"a.txt": "ok\n" + "x" * 300_000}, "line 2: longer than the limit"),
        ({"a.jsonl": '{"text": ""}', "b.txt": ""}, "holds no text"),
        ({".only-hidden": "x"}, "holds no files"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_left(run, tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(sources, "BLOCK_CHARS", 100)
    monkeypatch.setattr(sources, "MAX_LINE_CHARS", 200_000)
    with pytest.raises(UserError, match=message):
        run(files)
    assert names(tmp_path) == ["in"]


def test_no_file_is_read_twice(run, tmp_path, corpus):
    with pytest.raises(UserError, match="would be read twice"):
        prepare([corpus, corpus.parent], tmp_path / "out")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    with pytest.raises(UserError, match="loop would be read twice"):
        run({"a.txt": "x"})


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


def test_a_tokenizer_for_another_language_is_refused(run, tmp_path):
    english = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "[SEP]": 1, "the": 2}, unk_token="?"))
    english.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    english.save(str(tmp_path / "english.json"))
    with pytest.raises(UserError, match="does not fit the data: 75%"):
        run({"a.txt": "der die das"}, tmp_path / "english.json")
    assert documents(run({"a.txt": "the " * 50 + "der"}, tmp_path / "english.json")) == ["the " * 50 + "?"]


def test_nothing_is_overwritten(run):
    before = contents(out := run({"a.txt": "x"}))
    with pytest.raises(UserError, match="already exists"):
        run({"a.txt": "y"})
    assert contents(out) == before


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_data_set_and_no_obstacle(tmp_path, corpus, prepared, texts, fault):
    (tmp_path / "big.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()) * 500)
    command = [sys.executable, "-m", "megatron_patches", "prepare", "--out=out", f"--tokenizer={prepared}"]
    with subprocess.Popen(
        [*command, "--workers=2", "big.jsonl.gz"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as process:
        until(lambda: any(tmp_path.rglob("tokens.bin")), "the first tokens", 60)
        with pytest.raises(UserError, match="Another process is writing"):
            prepare([corpus], tmp_path / "out")
        process.send_signal(fault)
        assert b"Traceback" not in process.communicate(timeout=60)[1]  # ends once the workers are gone too
    assert process.returncode and not (tmp_path / "out").exists()
    assert fault == signal.SIGKILL or names(tmp_path) == ["big.jsonl.gz"]
    prepare([corpus], tmp_path / "out", str(prepared), workers=1)
    assert names(tmp_path) == ["big.jsonl.gz", "out"] and documents(tmp_path / "out") == texts


def test_memory_does_not_grow_with_the_input(tmp_path, prepared, monkeypatch):
    """The writing process, on short documents. benchmarks/prepare.py measures the workers too."""
    monkeypatch.setattr(sources, "BLOCK_CHARS", 8000)
    monkeypatch.setattr("megatron_patches.data.prepare.BLOCK_CHARS", 8000)
    monkeypatch.setattr("megatron_patches.data.indexed._CHUNK", 1000)
    peaks = []
    for count in (5_000, 50_000):
        path = write_jsonl(tmp_path / f"{count}.jsonl", ["abc"] * count)
        tracemalloc.start()
        assert prepare([path], tmp_path / str(count), str(prepared), workers=1)["documents"] == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * 45_000  # under two bytes for each further document
