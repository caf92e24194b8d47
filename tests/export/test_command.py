"""What `idbal export` writes, what it refuses, and what it leaves behind."""

import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from megatron_patches.checkpoint import checksums
from megatron_patches.errors import UserError
from megatron_patches.export import export_run
from megatron_patches.export.checkpoint import Checkpoint
from megatron_patches.megatron_args import table
from megatron_patches.model.huggingface import mappings, options_of
from tests.export.support import SETTINGS, assert_computes, exported, load, saved_weights
from tests.support import oracles
from tests.support.ranks import on_ranks
from tests.test_inspection import Pause, fingerprint, wait_for
from tests.training.nano import start, train

LAST = "checkpoints/iter_0000002"
STOCK = (
    *("architecture=megatron", "megatron.experimental_attention_variant=null"),
    *("megatron.mtp_num_layers=null", "megatron.layernorm_zero_centered_gamma=false"),
)
COMMAND = """
import sys
sys.modules.update(transformers=None)
from megatron_patches.cli import main
main()
"""


def config_of(out):
    return json.loads((out / "config.json").read_text())


def refused(run, words, **options):
    before = set(run.parent.iterdir())
    with pytest.raises(UserError, match=words):
        export_run(run, run.parent / "out", **options)
    assert set(run.parent.iterdir()) == before


def test_the_command_needs_no_transformers_and_changes_nothing(seed, tmp_path):
    run, out = seed().run, tmp_path / "new" / "it's out"
    before = fingerprint(run)
    options = ("--out", f"{out}/", "--step", "1", "--dtype", "BF16", "--max-shard-size", "100kB")
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "export", run, *options], capture_output=True, text=True, umask=0o027
    )
    assert done.returncode == 0, done.stderr
    mtp = sum(tensor.numel() for name, tensor in saved_weights(out).items() if name.startswith("mtp."))
    assert "step 1 " in done.stdout and mtp
    assert f"{load(out).num_parameters() + 2 * 12 + mtp:,} parameters" in done.stdout  # with the two biases
    assert fingerprint(run) == before
    assert {path.stat().st_mode & 0o777 for path in out.glob("*.*")} == {0o640}
    saved = oracles.saved_tensors(oracles.checkpoint(run, 1), "output_layer.weight")["output_layer.weight"]
    assert torch.equal(saved_weights(out)["lm_head.weight"], saved.bfloat16())
    assert config_of(out)["id_balancing"].items() >= {"format": 2, "step": 1, "balancer": "id"}.items()


def test_shards_keep_their_limit_and_are_written_one_at_a_time(seed, tmp_path, monkeypatch):
    from safetensors.torch import load_file

    events, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *args: events.append(tensor := read(*args)) or tensor)
    ahead = []

    def progress(done, total):
        ahead.append(sum(tensor.nbytes for tensor in events) - done)

    out = exported(seed().run, tmp_path / "out", max_shard_size="64KiB", progress=progress)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    assert len(shards) > 8 and index["weight_map"] == {name: file for file in shards for name in shards[file]}
    for tensors in shards.values():
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors.values()) <= 2**16
    assert max(ahead) <= (2 * 2 * 32 * 48 + 12) * 4  # the keys and values that come with the queries, a bias
    assert_computes(load(out), seed().expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "int8"}, "Unknown --dtype 'int8'.*bfloat16"),
        ({"dtype": ""}, "Unknown --dtype"),
        ({"max_shard_size": "5"}, "such as 5GB"),
        ({"max_shard_size": "0GB"}, "such as 5GB"),
        ({"step": 7}, "no checkpoint of step 7. It has: 1, 2"),
        ({"step": 0}, "no checkpoint of step 0"),
        ({"tokenizer": "other.json"}, "Remove --tokenizer"),
    ],
)
def test_bad_options(run, options, words):
    refused(run, words, **options)


def test_what_is_not_an_exportable_run(run):
    refused(run / "checkpoints", "not a run folder")
    (run / LAST / "train_state.pt").unlink()
    refused(run, "not a whole checkpoint: train_state.pt is missing", step=2)
    refused(run, "last checkpoint.* is not whole: train_state.pt is missing.* add --step 1")
    assert config_of(exported(run, run.parent / "earlier", step=1))["id_balancing"]["step"] == 1
    shutil.rmtree(run / "checkpoints")
    refused(run, "no whole checkpoint")
    (run / "tokenizer.model").write_bytes(b"other")
    refused(run, "tokenizer.model is missing or has changed")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (STOCK, "no equivalent of Megatron's layernorm_zero_centered_gamma=False"),
        (("megatron.activation_func_clamp_value=1",), "activation_func_clamp_value=1"),
        pytest.param(("megatron.linear_attention_freq=3",), "full attention", marks=pytest.mark.matrix),
        *(
            pytest.param((f"megatron.{flag}",), words, marks=pytest.mark.matrix)
            for flag, words in {
                "qk_layernorm=false": "qk_layernorm=False",
                "rotary_interleaved=true": "rotary_interleaved",
                "use_rope_scaling=true": "rope_scaling",
                "add_qkv_bias=true": "add_qkv_bias",
                "layernorm_zero_centered_gamma=false": "layernorm_zero_centered_gamma",
                "moe_shared_expert_intermediate_size=null": "moe_shared_expert_intermediate_size",
            }.items()
        ),
    ],
)
def test_another_model_is_refused(tmp_path, flags, words):
    train(tmp_path / "run", *SETTINGS, *flags).ok()
    refused(tmp_path / "run", words)


#: The export reads these, sees them in the tensors, or refuses what they need; the parity tests cover each.
FOLLOWED = {
    *mappings()["qwen3-next"].sizes.values(),
    *("ffn_hidden_size", "kv_channels", "num_experts", "num_moe_experts", "layernorm_epsilon"),
    *("untie_embeddings_and_output_weights", "share_embeddings_and_output_weights"),
    *("linear_attention_freq", "moe_layer_freq", "vocab_size", "seq_length", "num_query_groups"),
    *("rotary_base", "rotary_percent", "seq_len_interpolation_factor", "moe_router_topk_scaling_factor"),
    *("moe_router_num_groups", "moe_router_group_topk", "moe_router_pre_softmax"),
}
#: Precision, initialisation, and what only training or an option that is refused reads.
NO_EFFECT = {
    *("bf16", "fp16", "params_dtype", "moe_router_dtype", "fp32_residual_connection", "should_pad_vocab"),
    *("apply_query_key_layer_scaling", "attention_softmax_in_fp32", "use_arbitrary_attention_mask"),
    *("init_method", "embedding_init_method", "output_layer_init_method", "mtp_layer_spec"),
    *("hash_moe_vocab_size", "moe_router_topk_limited_devices", "moe_token_dropping"),
}


def test_every_option_of_megatrons_model_is_accounted_for(seed):
    """When the table gains an option of the model, the export must follow it or refuse it."""
    options = options_of(Checkpoint(seed().run / LAST).model)
    rows = [row for row in map(table.entry, options) if row.role == "model" and row.resume != "balancer"]
    live = {row.name for row in rows if not (row.export or row.is_idle(options))}
    assert live <= {*FOLLOWED, *NO_EFFECT}
    assert {*FOLLOWED, *NO_EFFECT} <= options.keys()


def edit_options(run, **options):
    file = run / LAST / "run_config.yaml"
    saved = yaml.safe_load(file.read_text())
    saved["model"]["transformer"] |= options
    file.write_text(yaml.safe_dump(saved))
    checksums.write(run / LAST)


def test_options_that_need_a_gpu_to_train_are_refused_by_name(run):
    edit_options(run, moe_mlp_glu_interleave_size=32, softmax_type="learnable")
    refused(run, "softmax_type=learnable, moe_mlp_glu_interleave_size=32")


def test_a_model_that_is_not_ours_is_refused_whatever_the_run_says(run):
    (run / LAST / "run_config.yaml").write_text("model: {transformer: {}}\n")
    checksums.write(run / LAST)
    refused(run, "Only the architectures")


def test_dropped_tokens_are_pointed_out(run):
    edit_options(run, moe_expert_capacity_factor=1.0)
    assert any("drops none" in line for line in export_run(run, run.parent / "out"))


NORM = "decoder.layers.1.self_attention.q_layernorm.weight"


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"decoder.layers.0.mlp.router.bias": torch.ones(12)}, {}, "no place for .*router.bias"),
        ({"decoder.layers.1.mlp.router.expert_bias": None}, {}, "has no .*expert_bias"),
        ({NORM: torch.full((32,), torch.nan)}, {}, "q_norm.weight .* not finite"),
        ({NORM: torch.full((32,), 1e5)}, {"dtype": "float16"}, "choose --dtype bfloat16"),
    ],
)
def test_tensors_that_do_not_fit(run, changes, options, words):
    tensors = oracles.saved_tensors(run / LAST) | changes
    dcp.save({k: v for k, v in tensors.items() if v is not None}, checkpoint_id=run / LAST, no_dist=True)
    checksums.write(run / LAST)
    refused(run, words, max_shard_size="100kB", **options)


def test_damaged_bytes_are_named(run):
    for file in (run / LAST).glob("*.distcp"):
        file.write_bytes(bytes(file.stat().st_size))
    refused(run, r"__0_0.distcp has changed between bytes 0 and.* add --step 1")
    refused(run, "__0_0.distcp has changed", step=2)


def test_a_save_that_was_cut_off_is_pointed_out(run):
    (oracles.checkpoint(run, 3)).mkdir()
    assert "This is step 2, as" in export_run(run, run.parent / "out")[-1]


def test_an_index_cannot_run_code(run, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (run / LAST / checksums.FILE).unlink()
    (run / LAST / ".metadata").write_bytes(pickle.dumps(Touch()))
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, "export", run, "--out", tmp_path / "out"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "its index is unreadable" in done.stderr
    assert not (tmp_path / "touched").exists()


def test_an_existing_folder_is_kept(run):
    (out := run.parent / "out").mkdir()
    (out / "config.json").write_text("mine")
    refused(run, "already exists")
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("config.json", "mine")]


def test_too_little_disk_space_is_noticed_first(run, monkeypatch):
    usage = shutil.disk_usage(run)._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    refused(run, r"needs \d.\d MB, and .* has 0.1 MB free")


def _export_until(run, out, end):
    def progress(done, total):
        if done and end == "full disk":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        elif done:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.kill(os.getpid(), getattr(signal, end))

    export_run(run, out, max_shard_size="100kB", progress=progress)


@pytest.mark.parametrize("end", ["SIGINT", "SIGTERM", "SIGKILL", "full disk"])
def test_an_export_that_is_cut_off_leaves_no_model(seed, tmp_path, end):
    outcome = on_ranks(_export_until, seed().run, tmp_path / "out", end)
    assert any(outcome.codes) and ("Cannot write model-" in outcome.output) == (end == "full disk")
    assert [path.name for path in tmp_path.iterdir()] == [".out.partial"] * (end == "SIGKILL")
    assert saved_weights(exported(seed().run, tmp_path / "out")).keys() == saved_weights(seed().out).keys()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_run_that_is_training(tmp_path):
    probe = Pause(tmp_path / "reached", tmp_path / "release")
    job = start(tmp_path / "run", *SETTINGS, "megatron.train_iters=2", probe=probe)
    try:
        wait_for(probe.reached, job)
        out = exported(tmp_path / "run", tmp_path / "out")
    finally:
        probe.release.touch()
    job.wait().ok()
    assert config_of(out)["id_balancing"]["step"] == 1


def test_a_checkpoint_that_training_deletes_meanwhile_gives_way_to_the_next(seed, run):
    (run / LAST).rename(run / "later")

    def save_and_delete(done, total):
        if done and (run / "later").exists():
            (run / "later").rename(run / LAST)
            shutil.rmtree(oracles.checkpoint(run, 1))

    out = exported(run, run.parent / "out", max_shard_size="100kB", progress=save_and_delete)
    assert config_of(out)["id_balancing"]["step"] == 2
    assert_computes(load(out), seed().expected)
