"""What release 0.2.0 stored opens and resumes, in its own data order."""

import collections
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from megatron_patches import load_run
from megatron_patches.data.indexed import read_tokens
from tests.support.documents import Batches
from tests.support.training import train

GO_ON = "megatron.exit_interval=null"


@pytest.fixture
def stored(tmp_path):
    for file in Path(__file__).parent.glob("0.2.0*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path, filter="data")
    return tmp_path


def resume(stored, name, *flags, folder=None):
    items = f"[0.7, {stored / 'a'}, 0.3, {stored / 'b'}]" if name == "blend" else stored / "a"
    config = str(stored / name / "config.yaml")
    return train(stored / (folder or name), f"data={items}", GO_ON, *flags, config=config, probe=Batches())


@pytest.mark.parametrize("name", ["single", "blend"])
def test_a_run_goes_on_as_that_release_would_have(stored, name):
    whole = json.loads((stored / f"{name}.json").read_text())
    rows = resume(stored, name, "megatron.exit_interval=6").ok().results[0]
    rows += resume(stored, name).ok().results[0]  # from a checkpoint of this release
    assert rows == whole["rows"][12:]
    np.testing.assert_allclose(load_run(stored / name).lm_loss, whole["lm_loss"], rtol=1e-4)


def test_a_longer_run_from_its_checkpoint_keeps_its_order_and_then_evens_out(stored):
    whole = json.loads((stored / "single.json").read_text())["rows"]
    longer = (f"megatron.load={stored / 'single'}", "megatron.train_iters=24")
    rows = whole[:12] + resume(stored, "single", *longer, folder="longer").ok().results[0]
    assert rows[:48] == whole and len(rows) == 96
    tokens = read_tokens(str(stored / "a/tokens"))
    training = collections.Counter(tokens[: np.flatnonzero(tokens == 1)[15] + 1].tolist())
    seen, epochs = collections.Counter(np.ravel(rows).tolist()), 96 * 32 // training.total()
    assert all(epochs <= seen[token] / count <= epochs + 1 for token, count in training.items())


def test_changed_tokens_in_its_prepared_folder_are_noticed(stored):
    tokens = np.memmap(stored / "a/tokens.bin", np.uint16)
    tokens[100] ^= 1
    tokens.flush()
    resume(stored, "single").refused("holds other tokens than `idbal prepare` wrote")


def test_a_new_run_lists_the_same_settings(stored):
    """`compare` and `study` would otherwise show the two as different."""
    resume(stored, "single", "megatron.exit_interval=1", folder="new").ok()
    assert load_run(stored / "new").info["settings"] == load_run(stored / "single").info["settings"]


def test_a_flag_that_it_did_not_record_counts_now(stored):
    resume(stored, "single", "megatron.mscale=2").refused("megatron.mscale: 1.0 -> 2.0")


def test_a_run_with_flags_that_it_ignored_resumes_as_the_refusals_say(stored):
    flags, whole = ["megatron.exit_interval=4"], json.loads((stored / "single.json").read_text())
    for name in ("rampup_batch_size", "attn_logit_softcapping"):
        resume(stored, "ignored", *flags).refused(f"add megatron.{name}=null")
        flags.append(f"megatron.{name}=null")
    assert "padded_vocab_size stays 512" in resume(stored, "ignored", *flags).ok().output
    np.testing.assert_allclose(load_run(stored / "ignored").lm_loss, whole["lm_loss"][:4], rtol=1e-4)


def test_a_run_can_drop_the_restarted_positions_that_it_ignored(stored):
    info = json.loads((stored / "single/run.json").read_text())
    info["settings"]["megatron.reset_position_ids"] = True
    (stored / "single/run.json").write_text(json.dumps(info))
    resume(stored, "single", "megatron.reset_position_ids=true").refused("reset_position_ids=null")
    resume(stored, "single", "megatron.reset_position_ids=null", "megatron.exit_interval=4").ok()
    whole = json.loads((stored / "single.json").read_text())
    np.testing.assert_allclose(load_run(stored / "single").lm_loss, whole["lm_loss"][:4], rtol=1e-4)
