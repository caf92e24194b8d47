"""The same documents give the same folder in every format, and nothing else becomes a document."""

import bz2
import csv
import gzip
import io
import json
import lzma
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_patches.data import blocks
from megatron_patches.data.compression import zstd
from megatron_patches.data.prepare import prepare
from megatron_patches.errors import UserError
from tests.data.support import LINES, contents, documents, names

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def jsonl(texts):
    return "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts).encode()


def table(texts, delimiter=",", column="text", encoding="utf-8"):
    rows = [("id", column), *enumerate(texts)]
    csv.writer(file := io.StringIO(newline=""), delimiter=delimiter).writerows(rows)
    return file.getvalue().encode(encoding)


def arrow(texts, write=pq.write_table, kind=None, column="text", **options):
    values = pa.array(texts)
    values = values.dictionary_encode() if kind == "dictionary" else pa.array(texts, kind)
    write(pa.table({"id": range(len(texts)), column: values}), file := io.BytesIO(), **options)
    return file.getvalue()


def ipc(new, data, file):
    with new(file, data.schema) as writer:
        writer.write_table(data, max_chunksize=70)


def long_window(data):
    """Without its size, so that the frame asks for the whole window."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(data) + compressor.flush()


def frames(compress, texts):
    data = jsonl(texts)
    return compress(data[:999]) + compress(b"") + compress(data[999:])


STREAM, FILE = partial(ipc, pa.ipc.new_stream), partial(ipc, pa.ipc.new_file)
COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}
WRITERS = {
    **{f"a.jsonl.{suffix}": partial(frames, compress) for suffix, compress in COMPRESSORS.items()},
    "a.jsonl.zstd": lambda texts: b"\x50\x2a\x4d\x18\0\0\0\0" + long_window(jsonl(texts)),
    "a.json.gz": lambda texts: gzip.compress(jsonl(texts)),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=2).encode(),
    "a.jsonl.00": jsonl,
    "part-0001": jsonl,
    "a.csv": table,
    "excel.CSV": partial(table, delimiter=";", column="Text", encoding="utf-8-sig"),
    "a.tsv.xz": lambda texts: lzma.compress(table(texts, "\t")),
    "a.parquet": arrow,
    "groups.zstd.parquet": partial(arrow, row_group_size=50, compression="zstd", column="TEXT"),
    "a.parquet.gz": lambda texts: gzip.compress(arrow(texts, kind=pa.large_string())),
    "000_00000": partial(arrow, kind="dictionary"),
    "stream.arrow": partial(arrow, write=STREAM, kind=pa.string_view()),
    "joined.arrow": lambda texts: arrow(texts[:9], STREAM) + arrow(texts[9:], STREAM),
    "a.feather": partial(arrow, write=FILE, kind=pa.binary()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_folder(run, texts, prepared, name, small_chunks):
    assert contents(run({name: WRITERS[name](texts)}, None, vocab_size=600)) == contents(prepared)


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": LINES.rstrip()},
        {"a.jsonl": LINES.replace("}\n", "}\r")},
        {"a.jsonl": "\ufeff" + LINES.replace("\n{", "\n\ufeff{")},
        {"a.ndjson": LINES.replace("}\n", "} \r\n\r\n")},
        {"a.json": "\n \n" + LINES.replace("é", "\\u00e9")},
        {"A.JSONL": LINES.replace("text", "Text")},
        {"a.jsonl": LINES.replace("}", ', "score": NaN, "title": "\\ud83d"}')},
        {"a.jsonl": '{"text": ""}\n{"text": null}\n' + LINES + '{"text": " \\n"}'},
        {"a.jsonl.aa": LINES.splitlines()[0], "a.jsonl.ab": LINES.splitlines()[1]},
        {"a.csv": '\r\n id , text \r\n1, été\r\n\r\n,\r\n id , text \r\n2, "b\nc"'},
        {"a.parquet": arrow([None, "été", "", "b\nc"]), "b.parquet": arrow([], kind=pa.string())},
        {"a/é.txt": "\ufeffété", "b.md.GZ": gzip.compress(b"b\r\nc"), ".hidden": "x", "c": "", "d": " \n"},
        {"a.json.py": "été", "\udcff.txt.zst": zstd.compress(b"b\nc")},
    ],
)
def test_files_as_people_save_them(run, files):
    assert documents(run(files)) == ["été", "b\nc"]


def test_another_field(run):
    files = {"a.csv": "text,body\nno,a", "b.parquet": arrow(["b"], column="body"), "c.jsonl": '{"body": "c"}'}
    assert documents(run(files, field="body")) == ["a", "b", "c"]


def test_text_that_looks_like_something_else(run):
    files = {"a.csv": "id,text\n1,x", "b.json": "{\n}", "c.txt": LINES}
    assert documents(run(files, format="text")) == list(files.values())


STRAYS = {
    "README.md": "# A corpus",
    "README.zh-CN.md": "# A corpus",
    "LICENSE": "MIT",
    "LICENSE-APACHE-2.0.txt": "Apache",
    "SHA256SUMS": "x",
    "hashes.txt": "0" * 64 + "  a.jsonl\n",
    "a.jsonl.md5": "x",
    "a.jsonl.bak": LINES,
    "_SUCCESS": "",
    "dataset_info.json": '{\n"features": {}}',
    "state.json": "{}",
    "cache-0123abcd.arrow": arrow(["x"], STREAM),
    "figure.png": POINTER,
}


@pytest.mark.parametrize("files", [{"a.jsonl": LINES}, {"a.txt": "été", "license.py": "b\nc"}])
def test_stray_files_are_left_out_and_named(run, files):
    said = []
    assert documents(run(files | STRAYS, say=said.append)) == ["été", "b\nc"]
    assert len(said) == 1 and "in/README.md" in said[0] and said[0].endswith("and 8 more")


def test_a_readme_is_read_if_it_is_named_but_not_beside_shards(run, tmp_path, prepared):
    run({"a.jsonl": LINES, "README.md": "read me"})
    prepare(sorted((tmp_path / "in").iterdir()), tmp_path / "star", str(prepared), workers=1)
    prepare([tmp_path / "in/README.md"], tmp_path / "named", str(prepared), workers=1)
    assert documents(tmp_path / "star") == ["été", "b\nc"] and documents(tmp_path / "named") == ["read me"]


def test_an_unclosed_quote_costs_one_row(run):
    out = run({"a.csv": 'id,text\n1,"cut\n2,a\n3,"b\nc"\n4,"cut\n5,d\n6,e'}, skip_bad_records=True)
    places = [json.loads(line)["place"] for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert documents(out) == ["a", "b\nc", "d", "e"] and places == ["line 2", "line 6"]


def test_exclude(run):
    files = {"a.jsonl": LINES, "get.sh": "wget", "test/b.jsonl": LINES}  # all under a folder test_exclude0
    assert documents(run(files, exclude=["*.sh", "test*"])) == ["été", "b\nc"]


def test_exclude_what_would_be_refused(run, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/latest").symlink_to("v2")
    (tmp_path / "in/old.jsonl").symlink_to("gone")
    assert documents(run({"v2/a.jsonl": LINES}, exclude=["latest", "old.*", "old.jsonl"])) == ["été", "b\nc"]


def test_the_jobs_own_logs_are_no_documents(tmp_path, prepared):
    (tmp_path / "out.logs").mkdir()
    (tmp_path / "out.logs/1_0.out").write_text("Tokenising")
    (tmp_path / "a.txt").write_text("a")
    prepare([tmp_path], tmp_path / "out", str(prepared), workers=1)
    assert documents(tmp_path / "out") == ["a"]


def test_a_folder_that_datasets_saved(tmp_path, texts, prepared):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "in", num_shards=3)
    prepare([tmp_path / "in"], tmp_path / "out", str(prepared), workers=1)
    assert contents(tmp_path / "out") == contents(prepared)


DAMAGED = {
    f"{how}.jsonl.{suffix}": damage(compress(LINES.encode()))
    for suffix, compress in COMPRESSORS.items()
    for how, damage in {"cut": lambda data: data[:-9], "second": lambda data: data + b"?" + data[1:]}.items()
}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.jsonl": LINES + "\n{'text': 1}"}, {}, r"a.jsonl, line 4: this is not a JSON object"),
        ({"a.jsonl": LINES + '{"body": "x"}'}, {}, r"line 3: this has no 'text' field \(its fields: 'body'"),
        ({"a.jsonl": '{"body": "x"}'}, {"skip_bad_records": True}, "has no 'text' field"),
        ({"part-0": '{"body": "x"}\n' * 2}, {}, "has no 'text' field"),
        ({"a.jsonl": LINES + '{"text": 5}'}, {}, "line 3: this has a 'text' that is not a string"),
        ({"a.jsonl": '{"text": "\\ud83d"}'}, {}, "line 1: this escapes half a Unicode character"),
        ({"a.jsonl": LINES.encode("latin-1")}, {}, "line 1: this is not UTF-8"),
        ({"a.jsonl": LINES.encode("utf-16")}, {}, "is not UTF-8"),
        ({"a.jsonl": LINES + "[" * 100_000}, {}, "line 3: this is not a JSON object"),
        ({"a.json": '[{"text": "x"}, "y"]'}, {}, "item 2: this is a JSON str"),
        ({"a.json": '[{"text": "x"}'}, {}, "starts as a JSON array, but is not one"),
        ({"a.json": '{\n "text": "x"\n}'}, {}, "is pretty-printed JSON"),
        ({"a.jsonl": LINES + "x" * 300_000}, {}, "line 3: longer than the limit"),
        ({"a.json": "[" + " " * 300_000}, {}, "JSON array of more than 200,000 bytes"),
        ({"a.csv": "id,body\n1,x"}, {}, r"no 'text' column \(its columns: 'id', 'body'"),
        ({"a.csv": "text,text\n1,x"}, {}, "more than one 'text' column"),
        ({"a.csv": 'id,text\n1,"a\nb"\n2,c,d'}, {}, "line 4: this has 3 fields, and the header 2"),
        ({"a.csv": 'id,text\n1,a\n2,"b\n3,c'}, {}, "line 3: this has a misplaced or unclosed quote"),
        ({"a.csv": b"id,text\n1,a\n2,\xe9"}, {}, "line 3: this is not UTF-8"),
        ({"a.txt": "id\ttext\n1\tx"}, {}, "starts like a table"),
        ({"a.txt": "x"}, {"field": "body"}, "--field body: the input is plain text"),
        ({"a.txt": "x"}, {"format": "xml"}, "Unknown format 'xml'"),
        ({"a.txt": "x"}, {"exclude": ["*.md"]}, r"--exclude \*.md matches no file"),
        ({"a.txt": "ok\nété".encode("latin-1")}, {}, "a.txt, line 2: this is not UTF-8"),
        ({"a.txt": "plain".encode("utf-16-le")}, {}, "a.txt, line 1: this is not UTF-8"),
        ({"a.jsonl": LINES, "_temporary/0/a.jsonl": LINES}, {}, "0/a.jsonl looks unfinished"),
        ({"a.zip": b"PK\3\4"}, {}, "is an archive"),
        ({"a.jsonl": LINES, "b.parquet": arrow(["x"], column="body")}, {}, "b.parquet has no 'text' column"),
        ({"a.parquet": arrow([1])}, {}, "holds int64, not text"),
        ({"a.parquet": arrow([b"a", b"\xff"])}, {}, "row 2: this is not UTF-8"),
        ({"a.parquet": arrow(["x"])[:-9]}, {}, "a.parquet cannot be read as Parquet"),
        ({"a.arrow": arrow(["x" * 99], STREAM)[:-50]}, {}, "a.arrow cannot be read as Arrow"),
        ({"a.jsonl": LINES, "b.parquet": POINTER}, {}, "b.parquet is a Git LFS pointer"),
        ({"a.jsonl": LINES, "b.jsonl.zst": ""}, {}, "b.jsonl.zst is empty"),
        ({"a.jsonl": LINES, "b.jsonl.part": LINES}, {}, "b.jsonl.part looks unfinished"),
        ({"a.jsonl": LINES, "notes.txt": "x"}, {}, r"both files of records \(.*a.jsonl\) and plain text"),
        ({"a.jsonl": LINES, "a.jsonl.gz": gzip.compress(LINES.encode())}, {}, "gz looks like a copy of"),
        ({"a.jsonl": LINES, "a.parquet": arrow(["été"])}, {}, "a.parquet looks like a copy of"),
        ({"a.jsonl": LINES, "a.jsonl.00": LINES}, {}, "a.jsonl.00 looks like a copy of"),
        ({"a.txt": "x", "a.txt.xz": lzma.compress(b"x")}, {}, "looks like a copy of"),
        ({"a.jsonl": '{"text": ""}', "b.txt": ""}, {}, "holds no text"),
        ({"README.md": "x"}, {}, "holds no text"),
        ({".only-hidden": "x"}, {}, "holds no files"),
        *(({name: data}, {"skip_bad_records": True}, "data is damaged") for name, data in DAMAGED.items()),
    ],
)
def test_bad_input_is_named_and_nothing_is_left(run, tmp_path, monkeypatch, files, options, message):
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 200_000)
    monkeypatch.setattr("megatron_patches.data.prepare.CHUNK_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        run(files, **options)
    assert names(tmp_path) == ["in"]
