"""An import and an export give the model back as it came."""

import json
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch

from megatron_patches.checkpoint import chunks, writer
from megatron_patches.errors import UserError
from megatron_patches.export import export_run, servers
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.model.huggingface import from_hugging_face
from tests.cluster.support import ROOT
from tests.export.support import TOKENS, exported, load, saved_weights
from tests.export.test_command import COMMAND, config_of
from tests.export.test_heads import assert_has_other_heads, assert_keeps_samples_apart
from tests.export.test_tokenizer import CHAT, tokenizer_of
from tests.importer.support import VOCABULARY, assert_same_tensors, imported, save_model, write_weights
from tests.model.families import MODELS
from tests.test_inspection import fingerprint

QUICK = {"deepseek": {"mtp": True}, "qwen3": {}, "qwen3-next": {"mtp": True, "dtype": torch.bfloat16}}
CASES = [
    *QUICK.items(),
    ("glm air", {"mtp": True, "dtype": torch.bfloat16}),
    *(pytest.param(name, {"dtype": torch.float16}, marks=pytest.mark.matrix) for name in MODELS),
]


def mapping_of(folder):
    return from_hugging_face(config_of(folder), saved_weights(folder))


@torch.no_grad()
def logits(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)(
        TOKENS % VOCABULARY
    ).logits


@pytest.mark.parametrize(("name", "options"), CASES)
def test_every_tensor_comes_back_for_transformers_own_class(model, tmp_path, name, options):
    source, out = model(name, **options).source, exported(model(name, **options).base, tmp_path / "out")
    assert_same_tensors(out, source)
    assert torch.equal(logits(out, trust_remote_code=False), logits(source))
    assert mapping_of(out).flags == mapping_of(source).flags
    assert not list(out.glob("*.py")) and "auto_map" not in config_of(out)
    for key in ("model_type", "architectures", "vocab_size", "max_position_embeddings", "bos_token_id"):
        assert config_of(out)[key] == config_of(source)[key]
    for file in ("generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        assert json.loads((out / file).read_text()) == json.loads((source / file).read_text())
    ours, theirs = tokenizer_of(out), tokenizer_of(source)
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)
    assert ours("a<|im_end|>").input_ids == [301, *ours.encode("a", add_special_tokens=False), 302]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}),
        ("deepseek", {"n_routed_experts": 12, "num_nextn_predict_layers": 1, "rope_theta": 100}),
        ("qwen3-next", {"full_attention_interval": 3, "partial_rotary_factor": 0.25, "rope_theta": 10_000}),
    ],
)
def test_the_config_has_what_vllm_and_sglang_read(model, tmp_path, name, keys):
    assert config_of(exported(model(name, **QUICK[name]).base, tmp_path / "out")).items() >= keys.items()


@pytest.mark.parametrize("name", ["deepseek", "glm air", "qwen3", "qwen3-next"])
def test_our_own_classes_compute_the_same_model(model, tmp_path, name):
    made = model(name, **dict(CASES[:4])[name])
    out = exported(made.base, tmp_path / "out", own_code=True, dtype="fp32")
    torch.testing.assert_close(logits(out, trust_remote_code=True), logits(made.source), atol=1e-4, rtol=0)
    assert_keeps_samples_apart(load(out), TOKENS % VOCABULARY)
    load(out).save_pretrained(tmp_path / "tuned")  # as a fine-tune does; it has no MTP
    assert mapping_of(tmp_path / "tuned").flags.items() <= mapping_of(made.source).flags.items()
    assert_has_other_heads(out, tmp_path / "classifier", TOKENS % VOCABULARY)


def test_the_command_needs_no_transformers_and_changes_nothing(source, tmp_path):
    """With experts in one tensor, Kimi's frequencies, a single file, and no MTP."""
    weights = saved_weights(source)
    for layer in (f"model.layers.{number}.mlp.experts" for number in (1, 2, 3)):
        gate, up, down = (
            torch.stack([weights.pop(f"{layer}.{expert}.{name}_proj.weight") for expert in range(12)])
            for name in ("gate", "up", "down")
        )
        weights |= {f"{layer}.gate_up_proj": torch.cat((gate, up), 1), f"{layer}.down_proj": down}
    write_weights(source, weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}, files=1)
    (source / "model-0.safetensors").rename(source / "model.safetensors")
    before, base = fingerprint(source), tmp_path / "new" / "it's base"
    command = [sys.executable, "-c", COMMAND, "import", source, "--out", f"{base}/", "--without-mtp"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, umask=0o027)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert "deepseek-v3" in done.stdout and "inv_freq" in done.stdout and fingerprint(source) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hf", "new"]
    assert {path.stat().st_mode & 0o777 for path in base.rglob("*") if path.is_file()} == {0o640}
    assert_same_tensors(exported(base, tmp_path / "out"), source, leaving_out=r"inv_freq|layers\.3\.")


def test_an_export_of_format_1_loads_and_is_imported(tmp_path):
    with tarfile.open(ROOT / "tests/released/0.4.0-export.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old, expected = tmp_path / "export", torch.tensor(json.loads((tmp_path / "logits.json").read_text()))
    new = exported(imported(old, tmp_path / "base"), tmp_path / "out")
    assert config_of(old)["id_balancing"]["format"] == 1
    assert_same_tensors(new, old)
    for folder in (old, new):
        with torch.no_grad():
            last = load(folder, dtype=torch.float32)(torch.arange(40)[None]).logits[0, -1]
        torch.testing.assert_close(last, expected, atol=1e-4, rtol=0)
    assert tokenizer_of(new)("def f():</s>").input_ids == [*tokenizer_of(old)("def f():").input_ids, 1]


def test_a_damaged_import_is_not_exported(model, tmp_path):
    base = shutil.copytree(model("qwen3").base, tmp_path / "base")
    with pytest.raises(UserError, match="has no steps"):
        export_run(base, tmp_path / "out", step=1)
    with (base / "checkpoints/release/__0_0.distcp").open("r+b") as file:
        file.seek(20_000)
        file.write(b"damage")
    with pytest.raises(UserError, match=r"__0_0.distcp has changed"):
        export_run(base, tmp_path / "out")


class _RunConfig:
    def to_yaml(self, path):
        with open(path, "w") as file:  # noqa: PTH123
            file.write("model: {}\n")


@pytest.mark.parametrize("seed", range(5))
def test_small_chunks_files_and_blocks_hold_the_same_numbers(tmp_path, monkeypatch, seed):
    import torch.distributed.checkpoint as dcp

    torch.manual_seed(seed)
    shape, limits = tuple(torch.randint(2, 12, (3,)).tolist()), torch.randint(8, 300, (2,)).tolist()
    monkeypatch.setattr(writer, "CHUNK_BYTES", limits[0])
    monkeypatch.setattr(writer, "FILE_BYTES", 3000)
    monkeypatch.setattr(chunks, "_BLOCK_BYTES", limits[1])
    tensors = {"mtp.whole": torch.randn(shape).mT, "mtp.experts": torch.randn(shape).bfloat16()}
    parts = [writer.Part("mtp.experts", shape, (i,), part) for i, part in enumerate(tensors["mtp.experts"])]
    parts.append(writer.Part("mtp.whole", tensors["mtp.whole"].shape, (), tensors["mtp.whole"]))
    path = writer.write_release(tmp_path, parts, _RunConfig())
    assert len(list(path.glob("*.distcp"))) > 1

    loaded = {key: torch.empty_like(tensor) for key, tensor in tensors.items()}
    dcp.load(loaded, checkpoint_id=path, no_dist=True)
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)
    for _ in ("as written here", "as torch writes it, with the strides that it has"):
        for key, tensor in tensors.items():
            assert torch.equal(Checkpoint(path).read(key), tensor)
            assert torch.equal(Checkpoint(path).read(key, torch.float64, 1), tensor[1].double())
        dcp.save(tensors, checkpoint_id=path, no_dist=True)


def test_a_model_without_a_tokenizer_takes_one_or_says_so(model, tmp_path):
    source = save_model(tmp_path / "hf", "qwen3")
    for file in source.glob("tokenizer*"):
        file.unlink()
    assert not list(exported(imported(source, tmp_path / "bare"), tmp_path / "out").glob("token*"))
    assert tokenizer_of(
        imported(source, tmp_path / "base", tokenizer=str(model("qwen3").source))
    ).chat_template


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"layer_types": ["full_attention", "linear_attention"]}, "SGLang .* irregular layer_types"),
        ({"mlp_only_layers": [0]}, "SGLang .* mlp_only_layers"),
        ({"kv_lora_rank": 8, "rope_interleave": False}, "vLLM .* rope_interleave"),
        ({"kv_lora_rank": 8, "rope_interleave": True, "rms_norm_eps": 1e-5}, "epsilon"),
    ],
)
def test_what_a_server_would_ignore_is_said(changes, words):
    config = {"layer_types": 2 * ["linear_attention", "full_attention"], "rms_norm_eps": 1e-6} | changes
    assert [bool(re.search(words, line)) for line in servers.warnings(config, False)] == [True] * bool(words)
