"""What cannot be carried is refused by name, and nothing is written."""

import json
import resource
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from megatron_patches.errors import UserError
from megatron_patches.importer import import_model
from tests.export.support import exported, saved_weights
from tests.importer.support import assert_same_tensors, edit_json, run_import, write_weights
from tests.support.ranks import on_ranks

QUERY = "model.layers.1.self_attn.q_a_proj.weight"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def refused(source, words, **options):
    """These come before Megatron's model is built, so this process can run them."""
    before = set(source.parent.iterdir())
    with pytest.raises(UserError, match=words):
        import_model(str(source), source.parent / "base", **options)
    assert set(source.parent.iterdir()) == before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": FP8}, "quantization_config=.*fp8.*dequantise"),
        ({"model_type": "llama"}, "model_type=llama.*deepseek_v3"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"index_topk": 2048}, "index_topk"),
        ({"vocab_size": 300}, "304 tokens, and the model only 300"),
        ({"q_lora_rank": 32}, r"q_a_proj.weight has the shape \[28, 48\].*\[32, 48\]"),
        ({"id_balancing": {"format": 99}}, "format 99"),
    ],
)
def test_options(source, changes, words):
    edit_json(source / "config.json", **changes)
    refused(source, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({QUERY: torch.ones(28, 48).to(torch.float8_e4m3fn)}, f"{QUERY} has the number format F8_E4M3"),
        ({QUERY: torch.ones(28, 48, dtype=torch.int8)}, "number format I8"),
        ({f"{QUERY}_scale_inv": torch.ones(1, 1)}, "no place for .*weight_scale_inv"),
        ({QUERY: None}, f"has no {QUERY}"),
    ],
)
def test_tensors(source, changes, words):
    write_weights(source, {k: v for k, v in (saved_weights(source) | changes).items() if v is not None})
    refused(source, words)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("model.layers.3.embed_tokens.weight", 1.0, "differs from model.embed_tokens.weight"),
        ("model.layers.2.mlp.experts.7.up_proj.weight", torch.nan, "experts.7.up_proj.weight of"),
    ],
)
def test_numbers(source, tmp_path, name, value, words):
    weights = saved_weights(source)
    weights[name] = weights[name].index_fill(0, torch.tensor(3), value)
    write_weights(source, weights)
    run_import(source, tmp_path / "base").refused(words)
    assert list(tmp_path.iterdir()) == [source]


def test_files(source, tmp_path):
    refused(source / "missing", "no such folder")
    refused(source, "--revision is for a name", revision="main")
    (source / "tokenizer.json").rename(source / "tiktoken.model")
    refused(source, "tiktoken.model.*--tokenizer")
    (source / "tiktoken.model").unlink()
    with (source / "model-1.safetensors").open("r+b") as file:
        file.truncate(30_000)
    refused(source, "model-1.safetensors is cut short")
    (source / "model-1.safetensors").unlink()
    refused(source, "has no model-1.safetensors")
    edit_json(index := source / "model.safetensors.index.json", weight_map={QUERY: "../other.safetensors"})
    refused(source, "in the same folder")
    index.unlink()
    torch.save({}, source / "pytorch_model-1.bin")
    refused(source, "pytorch_model-1.bin, are not read: a pickle")
    (source / "config.json").write_text("[")
    refused(source, "config.json .* is not a JSON object")
    (source / "adapter_config.json").write_text("{}")
    refused(source, "adapter_config.json")


def _import_with_little_room(source, out):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    with pytest.raises(OSError, match="File too large"):
        import_model(str(source), out)


def test_a_full_disk_leaves_nothing(source, tmp_path):
    on_ranks(_import_with_little_room, source, tmp_path / "base").ok()
    assert list(tmp_path.iterdir()) == [source]


def test_an_existing_folder_is_kept(source, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/model.yaml").write_text("mine")
    refused(source, "already exists")
    assert [path.read_text() for path in (tmp_path / "base").iterdir()] == ["mine"]


COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(source, tmp_path):
    """A server that has `source` as the model team/model. Gives its address, and the files it has sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, files = self.path.partition("?")[0], [file for file in source.rglob("*") if file.is_file()]
            names = {str(file.relative_to(source)): file.stat().st_size for file in files}
            if "team/model/" not in f"{path}/":
                return self.send_error(404)
            if "/resolve/" in path:
                name = path.partition(f"/{COMMIT}/")[2]
                body = (source / name).read_bytes()
                sent.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                listed = [
                    {
                        "type": "file",
                        "path": n,
                        "size": size,
                        "oid": f"{hash(n):040x}"[-40:].replace("-", "0"),
                    }
                    for n, size in names.items()
                ]
                body = json.dumps(listed).encode()
            else:
                body = json.dumps(
                    {"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
                ).encode()
            self.send_response(200)
            for header in {
                "Content-Length": len(body),
                "X-Repo-Commit": COMMIT,
                "ETag": f'"{abs(hash(body))}"',
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()


def test_a_name_on_the_hub_is_judged_before_its_weights_are_fetched(source, hub, tmp_path):
    (endpoint, sent), config = hub, (source / "config.json").read_text()
    (source / "pytorch_model.bin").write_text("never fetched")
    edit_json(source / "config.json", hidden_act="gelu")
    run_import("team/other", tmp_path / "base", hub=(endpoint, tmp_path / "cache")).refused(
        "Cannot load the model team/other"
    )
    run_import("team/model", tmp_path / "base", hub=(endpoint, tmp_path / "cache")).refused("hidden_act")
    assert "config.json" in sent and not any(name.endswith(".safetensors") for name in sent)

    (source / "config.json").write_text(config)
    run_import("team/model", tmp_path / "base", hub=(endpoint, tmp_path / "new"), revision="v1").ok()
    assert json.loads((tmp_path / "base/import.json").read_text())["commit"] == COMMIT
    assert "pytorch_model.bin" not in sent and (tmp_path / "base/additional_chat_templates").is_dir()
    assert_same_tensors(exported(tmp_path / "base", tmp_path / "out"), source)
