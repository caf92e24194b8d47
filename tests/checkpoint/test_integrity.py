"""A changed byte is noticed wherever a checkpoint is read, and a resume falls back without deleting."""

import json
import random
import shutil
import signal
import sys
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_patches.checkpoint import archives, checksums, verify
from megatron_patches.errors import UserError
from tests.checkpoint.support import damage_weights, flip, names_in
from tests.checkpoint.test_checkpoints import STOCK_BALANCING, stock_megatron
from tests.cluster.support import ROOT
from tests.support import oracles
from tests.support.ranks import on_ranks
from tests.support.training import PP
from tests.training.nano import train
from tests.training.test_faults import DieAtFile, assert_recovers


@pytest.fixture
def small(tmp_path):
    """Two tensors whose data the digest leaves out, with equal sizes; a small one; and an object."""
    torch.manual_seed(0)
    state = {"a": torch.randn(17_000), "b": torch.randn(17_000), "c": torch.randn(3), "d": {"step": 4}}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    return tmp_path, state


def tensor_bytes(file, tensor):
    start = file.read_bytes().index(tensor.numpy().tobytes())
    return range(start, start + tensor.nbytes)


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.matrix)])
def test_any_changed_byte_of_any_file_is_noticed(small, stride):
    folder, state = small
    checksums.write(folder)
    generator, data = random.Random(0), folder / "__0_0.distcp"
    inner = {offset for key in "ab" for offset in tensor_bytes(data, state[key])[1:-1] if offset % 997}
    for file in list(folder.iterdir()):
        offsets = [offset for offset in range(file.stat().st_size) if file != data or offset not in inner]
        for offset in (*offsets[::stride], offsets[-1]):
            flip(file, offset, bits := generator.randrange(1, 256))
            assert file.name in (verify.damage(folder, ours=False) or ""), (offset, bits)
            flip(file, offset, bits)
    assert verify.damage(folder, ours=False) is None


def test_every_byte_of_a_real_checkpoint_is_covered(shared, copy):
    folder, generator = oracles.checkpoint(copy(shared()), 4), random.Random(1)
    files = sorted(folder.iterdir())
    assert {*checksums.read(folder), checksums.FILE} == {file.name for file in files} and len(files) == 6
    for file in files:
        for offset in generator.sample(range(file.stat().st_size), 4):
            flip(file, offset)
            assert file.name in verify.damage(folder)
            flip(file, offset)


def test_a_save_reads_no_large_tensor_back(small):
    folder, state = small
    before = archives.digest(file := folder / "__0_0.distcp")
    for key in "ab":
        flip(file, tensor_bytes(file, state[key])[0])
    assert archives.digest(file) == before


def test_chunks_that_have_changed_places_are_noticed(small):
    folder, _ = small
    checksums.write(folder)
    places = {
        index.fqn: place for index, place in dcp.FileSystemReader(folder).read_metadata().storage_data.items()
    }
    data = bytearray((folder / "__0_0.distcp").read_bytes())
    a, b = (slice(places[key].offset, places[key].offset + places[key].length) for key in "ab")
    data[a], data[b] = data[b], data[a]
    (folder / "__0_0.distcp").write_bytes(data)
    assert verify.damage(folder, ours=False) == "__0_0.distcp has changed"


def test_tensors_are_verified_without_checksums_and_in_pieces(small, monkeypatch):
    folder, state = small
    monkeypatch.setattr(verify, "_PIECE_BYTES", 1000)
    assert verify.damage(folder, ours=False) is None
    for key in "abc":
        flip(file := folder / "__0_0.distcp", offset := tensor_bytes(file, state[key])[-1])
        assert "has changed between bytes" in verify.damage(folder, ours=False)
        flip(file, offset)


def test_a_checkpoint_of_release_0_2_0_is_verified_as_it_is(tmp_path):
    with tarfile.open(ROOT / "tests/released/0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    checkpoint = oracles.checkpoint(tmp_path / "single", 3)
    assert verify.damage(checkpoint) is None
    assert damage_weights(checkpoint) in verify.damage(checkpoint)


def test_tensors_that_were_saved_without_a_crc_are_hashed(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save({"a": torch.ones(50_000)}, checkpoint_id=tmp_path, no_dist=True)
    finally:
        torch.serialization.set_crc32_options(True)
    checksums.write(tmp_path)
    assert verify.damage(tmp_path, ours=False) is None
    flip(tmp_path / "__0_0.distcp", 100_000)
    assert verify.damage(tmp_path, ours=False) == "__0_0.distcp has changed"


def test_checksums_of_a_later_release_are_not_taken_for_damage(small, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checksums, "FORMAT", 2)
        checksums.write(small[0])
    with pytest.raises(UserError, match="has format 2"):
        verify.damage(small[0], ours=False)


class FilesRead:
    """The data files that this rank has opened while it verifies."""

    def on_setup_start(self, context):
        self.result = list(self.opened)

    def __setstate__(self, state):
        self.opened = set()
        sys.addaudithook(
            lambda event, args: (
                event == "open" and str(args[0]).endswith(".distcp") and self.opened.add(str(args[0]))
            )
        )

    def __getstate__(self):
        return True


def test_a_resume_falls_back_and_keeps_each_damaged_checkpoint(shared, copy):
    folder = copy(shared(PP, ranks=2))
    last, root = oracles.checkpoint(folder, 4), folder / "checkpoints"
    (root / "broken_iter_0000004").mkdir()  # from an earlier fault
    data = (last / (name := damage_weights(last))).read_bytes()
    outcome = train(folder, PP, ranks=2, probe=FilesRead()).ok()
    assert f"{name} has changed" in outcome.output and "resuming after step 2" in outcome.output
    oracles.assert_same_records(folder, shared(PP, ranks=2))
    oracles.assert_same_checkpoint(folder, shared(PP, ranks=2), 4)
    assert names_in(root) == ["broken_iter_0000004", "broken_iter_0000004_2", "iter_0000002", "iter_0000004"]
    assert (root / "broken_iter_0000004_2" / name).read_bytes() == data
    first, second = ({file for file in files if "iter_0000004" in file} for files in outcome.results)
    assert len(first) == len(second) == 1 and first != second
    assert {"__0_0.distcp", "__1_0.distcp"} <= json.loads((last / checksums.FILE).read_text())["files"].keys()


def test_nothing_changes_if_every_checkpoint_is_damaged(shared, copy):
    folder = copy(shared())
    damage_weights(oracles.checkpoint(folder, 2))
    flip(oracles.checkpoint(folder, 4) / "run_config.yaml", 700)
    train(folder).refused("no whole checkpoint", "run_config.yaml has changed", "__0_0.distcp has changed")
    assert (
        names_in(folder / "checkpoints") == ["iter_0000002", "iter_0000004"]
        and (folder / "finished").exists()
    )


def test_a_kill_before_the_checksums_loses_nothing(shared, tmp_path):
    assert train(tmp_path, probe=DieAtFile("os.rename", "checksums.json.partial")).codes == [-signal.SIGKILL]
    assert_recovers(shared, tmp_path, after=4)


@pytest.mark.parametrize("flag", ["load", "pretrained_checkpoint"])
def test_a_damaged_start_is_refused(shared, copy, tmp_path, flag):
    source = copy(shared(), "source")
    if flag == "load":  # as releases 0.2.0 and 0.3.0 saved it
        (oracles.checkpoint(source, 4) / checksums.FILE).unlink()
    damage_weights(oracles.checkpoint(source, 4))
    outcome = train(tmp_path / "run", f"megatron.{flag}={source}", "megatron.train_iters=6")
    outcome.refused("__0_0.distcp has changed", "megatron.ckpt_step to another: 2")
    assert names_in(source / "checkpoints") == ["iter_0000002", "iter_0000004"]


def test_load_is_the_start_that_is_verified_if_both_are_set(shared, copy, tmp_path):
    damage_weights(oracles.checkpoint(source := copy(shared(), "source"), 2))
    start = (f"megatron.load={source}", f"megatron.pretrained_checkpoint={shared()}", "megatron.ckpt_step=2")
    train(tmp_path / "run", *start).refused(f"{oracles.checkpoint(source, 2)} is not a whole checkpoint")


def test_a_damaged_pointer_of_a_start_is_refused(shared, copy, tmp_path):
    pointer = copy(shared(), "source") / "checkpoints" / "latest_train_state.pt"
    flip(pointer, pointer.read_bytes().index(b"consumed_train"))
    train(tmp_path / "run", f"megatron.load={pointer.parent}").refused("latest_train_state.pt is damaged")


def test_a_scripts_resume_falls_back_also_among_stock_checkpoints(tmp_path):
    root = tmp_path / "saves"
    flags = (*STOCK_BALANCING["sign"], "--save", root, "--save-interval", 2, "--load", root)
    on_ranks(stock_megatron, *flags).ok()
    damage_weights(root / "iter_0000004")
    shutil.copytree(root, tmp_path / "other")
    outcome = on_ranks(stock_megatron, *flags, callbacks=1).ok()
    assert outcome.results[0]["step"] == 2 and "Setting aside" in outcome.output
    assert names_in(root) == ["balancing", "broken_iter_0000004", "iter_0000002", "iter_0000004"]
    assert checksums.read(root / "iter_0000004")
    refused = on_ranks(
        stock_megatron,
        *STOCK_BALANCING["sign"],
        "--load",
        tmp_path / "other",
        "--save",
        tmp_path / "new",
        callbacks=1,
    )
    assert refused.codes == [1] and "__0_0.distcp has changed" in refused.output
