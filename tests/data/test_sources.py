"""Globs, pipes and URLs give what the file gives."""

import gzip
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

from megatron_patches.data.prepare import prepare
from megatron_patches.errors import UserError
from tests.data.support import contents
from tests.data.test_formats import arrow, jsonl, table


@pytest.fixture
def shards(tmp_path, texts):
    (folder := tmp_path / "shards").mkdir()
    (folder / "a").mkdir()
    (folder / "a/1.jsonl.gz").write_bytes(gzip.compress(jsonl(texts[:100])))
    (folder / "a.parquet").write_bytes(arrow(texts[100:200]))
    (folder / "b.csv").write_bytes(table(texts[200:]))
    (folder / "README.md").write_text("A corpus.")
    (folder / ".hidden.jsonl").write_text("{")
    return folder


class Handler(SimpleHTTPRequestHandler):
    """It sends no ranges, so that a Parquet file has to be fetched whole, unless the query asks for them."""

    def do_GET(self):
        if not (self.path.endswith("?ranges=1") and self.headers["Range"]):
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        data = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@pytest.fixture
def server(shards):
    handler = partial(Handler, directory=shards)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{http.server_port}"
        http.shutdown()


@pytest.mark.parametrize(
    "kind", ["glob", "deep glob", "file", "memory", "memory glob", "zip", "tar", "http", "ranges"]
)
def test_globs_and_urls(request, tmp_path, shards, prepared, kind):
    inputs = {"glob": [f"{shards}/[ab]*"], "deep glob": [f"{shards}/**"], "file": [f"file://{shards}"]}.get(
        kind
    )
    if kind.startswith("memory"):
        fsspec.filesystem("memory").put(str(shards), root := f"/{tmp_path.name}", recursive=True)
        inputs = [f"memory://{root}" + "/**" * kind.endswith("glob")]
    elif kind in ("zip", "tar"):
        with (zipfile.ZipFile if kind == "zip" else tarfile.open)(tmp_path / "all", "w") as archive:
            for path in shards.rglob("*.*"):
                (archive.write if kind == "zip" else archive.add)(path, str(path.relative_to(shards)))
        inputs = [f"{kind}://::{tmp_path / 'all'}"]
    elif kind in ("http", "ranges"):
        host = request.getfixturevalue("server")
        inputs = [f"http://{host}/a/", f"http://{host}/a.parquet?{kind}=1", f"http://{host}/b.csv"]
    prepare(inputs, tmp_path / "out", str(prepared), workers=2)
    assert contents(tmp_path / "out") == contents(prepared)


def test_credentials_reach_neither_a_message_nor_the_disk(tmp_path, shards, server, prepared):
    (shards / "bad.jsonl").write_text('{"text": "a"}\n{')
    options, said = {"skip_bad_records": True, "workers": 1}, []
    with pytest.raises(UserError, match=f"Cannot read http://{server}/none.jsonl") as error:
        prepare([f"http://me:secret@{server}/none.jsonl?key=secret"], tmp_path / "out", str(prepared))
    for out, task in (("task", (0, 1)), ("out", None)):
        url = f"http://me:secret@{server}/bad.jsonl?key=secret"
        prepare([url], tmp_path / out, str(prepared), task=task, say=said.append, **options)
    assert f"{server}/bad.jsonl, line 2" in said[0] and "secret" not in f"{error.value} {said}"
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("trains", [False, True])
def test_pipes_that_one_program_fills_in_turn(tmp_path, texts, prepared, trains):
    data = {
        "one": gzip.compress(jsonl(texts[:100])),
        "two": arrow(texts[100:200]),
        "3.csv": table(texts[200:]),
    }
    for name in data:
        os.mkfifo(tmp_path / name)
    fill = threading.Thread(target=lambda: [(tmp_path / name).write_bytes(data[name]) for name in data])
    fill.start()
    pipes = [tmp_path / name for name in data]
    prepare(pipes, tmp_path / "out", None if trains else str(prepared), vocab_size=600, workers=2)
    fill.join()
    assert contents(tmp_path / "out") == contents(prepared)


def test_standard_input(tmp_path, texts, prepared):
    command = [sys.executable, "-m", "megatron_patches", "prepare", "-", "--vocab-size=600", "--format=CSV"]
    subprocess.run([*command, "--out", tmp_path / "out"], input=table(texts), check=True)
    assert contents(tmp_path / "out") == contents(prepared)


def test_inputs_that_are_refused(tmp_path, shards):
    for inputs, options, message in [
        ([shards / "b.csv", shards], {}, "would be read twice"),
        ([shards / "*.txt"], {}, "No file matches"),
        ([shards / "none"], {}, "does not exist"),
        (["memory://none"], {}, "Cannot read memory://none"),
        (["nothing://a"], {}, "Protocol not known"),
        (["-"], {"task": (0, 2)}, "machines cannot share standard input"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(inputs, tmp_path / "out", **options)
    (shards / "loop").symlink_to(shards)
    with pytest.raises(UserError, match="loop would be read twice"):
        prepare([shards], tmp_path / "out")


def test_one_corpus_in_a_folder_for_each_format_is_refused(tmp_path):
    for name, content in (("jsonl/a.jsonl", '{"text": "one"}\n'), ("csv/a.csv", "text\none\n")):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        (tmp_path / "in" / name).write_text(content)
    with pytest.raises(UserError, match="looks like a copy"):
        prepare([tmp_path / "in"], tmp_path / "out")
