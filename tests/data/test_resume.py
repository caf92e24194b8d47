"""An interrupted or shared job gives the folder that one whole job gives, and repeats no finished work."""

import gzip
import json
import os
import signal
import subprocess
import sys

import pytest

from megatron_patches.data import indexed, join, readers, shares, tokenise
from megatron_patches.data.prepare import prepare
from megatron_patches.errors import UserError
from tests.cluster.support import until
from tests.data.conftest import write_jsonl
from tests.data.support import contents, documents, names
from tests.data.test_formats import arrow, jsonl

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def encoded(monkeypatch):
    """The keys of the chunks that were sent to workers."""
    keys, submit = [], tokenise.Tokenising._submit
    monkeypatch.setattr(
        tokenise.Tokenising, "_submit", lambda self, key, chunk: keys.append(key) or submit(self, key, chunk)
    )
    return keys


def parts(tmp_path):
    return sorted(path for path in (tmp_path / ".out.partial/parts").glob("*") if not path.suffix)


def stop_after_tokenising(run, files, *tokenizer, **options):
    run(files, *tokenizer, task=(0, 1), **options)


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_job_goes_on_inside_one_file(tmp_path, corpus, prepared, texts, fault, encoded):
    (big := tmp_path / "big.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()) * 15)
    code = "from megatron_patches import cli, data; import megatron_patches.data.prepare as p"
    command = [sys.executable, "-c", f"{code}; p.CHUNK_BYTES = 4000; cli.main()", "prepare", big]
    with subprocess.Popen(
        [*command, f"--out={tmp_path / 'out'}", f"--tokenizer={prepared}", "--workers=1"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
    ) as process:
        until(lambda: parts(tmp_path), "the first part", 60)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="Another process is writing"):
            prepare([corpus], tmp_path / "out")
        process.send_signal(fault)
        process.send_signal(signal.SIGCONT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]  # ends once the workers are gone too
    finished = {path.name for path in parts(tmp_path)}
    assert process.returncode and finished and not (tmp_path / "out").exists()
    prepare([big], tmp_path / "out", str(prepared), workers=2, say=(said := []).append)
    assert finished.isdisjoint(encoded) and said[0].startswith("Kept ")
    assert names(tmp_path) == ["big.jsonl.gz", "out"] and documents(tmp_path / "out") == texts * 15


@pytest.mark.parametrize("remedy", ["repair", "skip"])
def test_a_bad_record_loses_no_finished_work(run, tmp_path, texts, encoded, remedy):
    files = {"a.jsonl": jsonl(texts[:100]), "b.jsonl": jsonl(texts[100:]) + b'{"text": "cut'}
    with pytest.raises(UserError, match=r"b\.jsonl, line 204: .* --skip-bad-records"):
        run(files)
    before = len(encoded)
    if remedy == "repair":
        assert documents(run({"b.jsonl": files["b.jsonl"] + b'"}'})) == [*texts, "cut"]
    else:
        assert documents(run({}, skip_bad_records=True)) == texts
    assert before > 15 and len(encoded) == before + 1


def test_skipped_records_are_counted_and_listed(tmp_path, prepared):
    files = {
        "a.jsonl": b'{"text": "\\ud83d"}\n' + jsonl(["a"] * 500) + b"{\n" + jsonl(["b"]),
        "b.csv": b"id,text\n1,c\n2,x,y\n3,d",
        "c.parquet": arrow([b"e", b"\xff"]),
        "d.txt": b"long " * 9000 + b"\n\xff",
        "e.txt": b"f",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    inputs, out = [tmp_path / name for name in files], tmp_path / "out"
    prepare(inputs, out, str(prepared), workers=1, skip_bad_records=True, task=(0, 1))
    with pytest.raises(UserError, match=r"a\.jsonl, line 1: "):  # those parts do not make the option stick
        prepare(inputs, out, str(prepared), workers=1)
    manifest = prepare(inputs, out, str(prepared), workers=1, skip_bad_records=True)
    listed = [json.loads(line) for line in (out / "skipped.jsonl").read_text().splitlines()]
    assert [(record["file"].rpartition("/")[2], record["place"]) for record in listed] == [
        ("a.jsonl", "line 1"),
        ("a.jsonl", "line 502"),
        ("b.csv", "line 3"),
        ("c.parquet", "row 2"),
        ("d.txt", "line 2"),
    ]
    assert manifest["skipped_records"] == 5 and documents(out) == [*"a" * 500, *"bcdef"]


@pytest.mark.parametrize("change", ["content", "field", "tokenizer", "end token", "fewer files", "damage"])
def test_stale_parts_are_never_used(run, tmp_path, texts, hugging_face, prepared, change):
    lines = "".join(json.dumps({"text": text, "body": text[::-1]}) + "\n" for text in texts)
    stop_after_tokenising(run, {"a.jsonl": lines, "b.jsonl": lines}, hugging_face)
    options = {"field": {"field": "body"}, "end token": {"eod_token": "<|im_end|>"}}.get(change, {})
    tokenizer, path = str(prepared if change == "tokenizer" else hugging_face), tmp_path / "in/a.jsonl"
    if change == "content":  # of the same size and time
        status = path.stat()
        path.write_text(lines.replace("ab", "ba"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "fewer files":
        path.unlink()
    elif change == "damage":
        parts(tmp_path)[3].write_bytes(b"")
        parts(tmp_path)[7].write_bytes(parts(tmp_path)[7].read_bytes()[:-1] + b"\1")
    prepare([tmp_path / "in"], tmp_path / "fresh", tokenizer, workers=1, **options)
    assert contents(run({}, tokenizer, **options)) == contents(tmp_path / "fresh")


@pytest.mark.parametrize("then", ["the same", "another start"])
@pytest.mark.parametrize(("where", "calls"), [("add", 9), ("sync", 9), ("finish", 1)])
def test_a_join_goes_on_and_keeps_one_copy(run, tmp_path, texts, encoded, monkeypatch, where, calls, then):
    stop_after_tokenising(run, {"a.jsonl": jsonl(texts)})
    count, original, seen = len(parts(tmp_path)), getattr(indexed.IndexedWriter, where), []

    def interrupted(*arguments):
        original(*arguments)
        seen.append(1)
        if len(seen) == calls:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(indexed.IndexedWriter, where, interrupted)
        run({})
    assert count < join.COMMITS and len(parts(tmp_path)) == (0 if where == "finish" else count - 8)
    if then == "the same":
        assert documents(run({})) == texts and len(encoded) == count
    else:
        changed = [texts[0][::-1], *texts[1:]]
        assert documents(run({"a.jsonl": jsonl(changed)})) == changed


@pytest.mark.parametrize("left", [None, 40])
@pytest.mark.parametrize("name", ["tokens.bin", "tokens.idx"])
def test_a_draft_that_is_gone_or_cut_is_made_again(run, tmp_path, texts, monkeypatch, name, left):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(indexed.IndexedWriter, "finish", None)
        run({"a.jsonl": jsonl(texts[:50])})
    path = tmp_path / ".out.partial/draft" / name
    os.truncate(path, left) if left else path.unlink()
    assert documents(run({})) == texts[:50]


@pytest.mark.parametrize("tasks", [1, 2, 5])
@pytest.mark.parametrize("sizes", [[303], [200, 3, 100], [3] * 101])
def test_any_number_of_tasks_gives_the_same_folder(
    tmp_path, texts, prepared, encoded, monkeypatch, tasks, sizes
):
    monkeypatch.setattr(shares, "UNIT_BYTES", 4000)
    rest, counts = iter(texts), []
    inputs = [
        write_jsonl(tmp_path / f"{i}.jsonl", [next(rest) for _ in range(n)]) for i, n in enumerate(sizes)
    ]
    for task in reversed(range(tasks)):
        prepare(inputs, tmp_path / "out", str(prepared), workers=1, task=(task, tasks))
        counts.append(len(encoded) - sum(counts))
    assert len(set(encoded)) == len(encoded) and max(counts) < 2 * len(encoded) / tasks
    monkeypatch.setattr(tokenise.Tokenising, "_chunks", None)  # joining reads no input again
    prepare(inputs, tmp_path / "out", str(prepared), workers=1)
    assert contents(tmp_path / "out") == contents(prepared)


def test_a_file_that_changes_under_the_job_is_refused(run, tmp_path, texts, monkeypatch):
    read = readers.Reader.blocks

    def appending(self, source, *reached):
        yield from read(self, source, *reached)
        with (tmp_path / "in/a.jsonl").open("ab") as file:
            file.write(jsonl(["more"]))

    monkeypatch.setattr(readers.Reader, "blocks", appending)
    with pytest.raises(UserError, match="changed while the job ran"):
        run({"a.jsonl": jsonl(texts)})


@pytest.mark.parametrize("text", ["2/2", "1", "-1/2", "0/0", "a/b"])
def test_a_task_that_does_not_exist(text):
    with pytest.raises(UserError, match="--task takes I/N"):
        shares.parse_task(text)
