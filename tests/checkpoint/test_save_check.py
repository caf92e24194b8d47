"""A job that cannot save is refused before its first step."""

import os
import re
import resource
import shutil

import pytest

from megatron_patches import load_run
from megatron_patches.checkpoint import storage
from megatron_patches.errors import UserError
from tests.checkpoint.support import names_in
from tests.cluster.support import ROOT
from tests.hooks.stock_models import MIXTRAL
from tests.support import oracles
from tests.support.ranks import on_ranks
from tests.support.training import EP, PP
from tests.training.nano import train

LATE = ("megatron.train_iters=12", "megatron.save_interval=1000", "megatron.eval_iters=0")


def _probe(folder, fault):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    # One relative path that leads elsewhere on a rank, as on a node without the mount.
    (place := folder / (fault if rank == 1 else "shared")).mkdir(exist_ok=True)
    os.chdir(place)
    if fault == "unwritable" and rank == 1:
        (place / "saves").touch()
    try:
        storage.require_shared(type(folder)("saves"))
    except UserError as error:
        return str(error)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("shared", None), ("local", "does not see the file that rank"), ("unwritable", "by rank 1 on")],
)
def test_every_rank_must_write_to_the_same_folder(tmp_path, fault, words):
    results = on_ranks(_probe, tmp_path, fault, ranks=3).ok().results
    assert results == results[:1] * 3 and (words in results[0] if words else results[0] is None)
    assert not list(tmp_path.glob("*/saves/*")) + list(tmp_path.glob("*/saves/.*"))


class Plant:
    def __init__(self, fault, *args):
        self.fault, self.args = fault, args

    def on_setup_start(self, context):
        self.fault(*self.args)

    def on_train_step_start(self, context):
        print("A step has begun")


def free_space(size):
    usage = shutil.disk_usage(".")._replace(free=size)
    shutil.disk_usage = lambda path: usage


def tensor_bytes(checkpoint):
    return sum(tensor.nbytes for tensor in oracles.saved_tensors(checkpoint).values())


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ()),
        pytest.param(2, (PP,), marks=pytest.mark.matrix),
        (2, ("megatron.bf16=true", "megatron.use_distributed_optimizer=true", EP)),
    ],
)
def test_the_size_that_is_required_is_a_close_lower_bound(shared, tmp_path, ranks, flags):
    real = tensor_bytes(oracles.checkpoint(shared(*flags, ranks=ranks), 2))
    outcome = train(tmp_path, *flags, ranks=ranks, probe=Plant(free_space, 10)).refused("cannot be written")
    required = float(re.search(r"at least ([\d.]+) MiB", outcome.output)[1]) * 2**20
    assert 0.93 * real < required < real + 0.005 * 2**20 and "A step has begun" not in outcome.output


def test_a_disk_for_fewer_checkpoints_is_refused_with_an_interval_that_fits(shared, tmp_path):
    probe = Plant(free_space, int(3.5 * tensor_bytes(oracles.checkpoint(shared(), 2))))
    outcome = train(tmp_path, "megatron.save_interval=1", probe=probe).refused("keeps 4 further checkpoints")
    fix = re.search(r"megatron.save_retain_interval=\d+", outcome.output)[0]
    train(tmp_path, "megatron.save_interval=1", fix, probe=probe).ok()


def test_a_resume_stops_only_if_its_next_save_cannot_fit(tmp_path, monkeypatch):
    (tmp_path / "iter_0000010").mkdir()
    usage, said = shutil.disk_usage(tmp_path)._replace(free=250), []
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    storage.require_room(tmp_path, 100, range(10, 30), 10, None, said.append)
    assert not said
    storage.require_room(tmp_path, 100, range(10, 40), 10, None, said.append)
    assert "keeps 3 further" in said[0]
    with pytest.raises(UserError, match="cannot be written"):
        storage.require_room(tmp_path, 251, range(10, 20), 10, None, said.append)


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))


def break_saving():
    import torch.distributed.checkpoint as dcp

    def fail(*args, **kwargs):
        raise OSError(122, "Disk quota exceeded")

    dcp.FileSystemWriter.write_data = fail


@pytest.mark.parametrize(("fault", "words"), [(break_saving, "quota exceeded"), (limit_files, "ulimit -f")])
def test_a_save_that_would_fail_later_fails_at_the_start(tmp_path, fault, words):
    assert "A step has begun" not in train(tmp_path, *LATE, probe=Plant(fault)).refused(words).output


def test_the_trial_changes_nothing_and_leaves_nothing(shared, tmp_path):
    train(tmp_path, PP, *LATE, ranks=2).ok()
    assert ".save-check-" in (tmp_path / "logs/rank0.log").read_text()
    assert names_in(tmp_path / "checkpoints") == ["iter_0000012"]
    assert load_run(tmp_path).bias[:4].tobytes() == load_run(shared(PP, ranks=2)).bias.tobytes()


def test_a_script_that_counts_samples_makes_the_trial_too(tmp_path):
    model = [*MIXTRAL]
    del model[(place := model.index("--train-iters")) : place + 2]
    outcome = on_ranks(
        _script, [*model, "--train-samples", "96", "--eval-iters", "0", "--save", str(tmp_path)]
    ).ok()
    assert ".save-check-" in outcome.output and names_in(tmp_path) == ["balancing", "iter_0000012"]


def _script(flags):
    from megatron_patches.train.wrap import wrap_script

    wrap_script(["device=cpu", str(ROOT / "tests/hooks/pretrain_gpt.py"), *flags])


@pytest.mark.parametrize("flag", ["async_save", "ckpt_assume_constant_structure"])
def test_what_needs_a_missing_package_is_refused(tmp_path, flag):
    outcome = train(tmp_path / "run", f"megatron.{flag}=true", "megatron.use_persistent_ckpt_worker=true")
    outcome.refused("needs nvidia-resiliency-ext 0.7.1", f"megatron.{flag}=false")
    assert not (tmp_path / "run").exists()
