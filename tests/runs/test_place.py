"""A run is its folder: moved, copied, nested or found again by its settings."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from megatron_patches import load_run
from megatron_patches.config import load_config
from megatron_patches.data.builtin import builtin_corpus
from megatron_patches.errors import UserError
from tests.support.ranks import on_ranks
from tests.support.training import _train
from tests.training.nano import NANO, train

LONGER = "megatron.train_iters=6"


def in_folder(folder, *arguments):
    os.chdir(folder)
    _train(arguments[0], ["device=cpu", *arguments[1:]], None)


def idbal_train(folder, *arguments):
    """With no run.dir of the test's own."""
    return on_ranks(in_folder, folder, *map(str, arguments))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wandb_id(folder):
    return json.loads((folder / "run.json").read_text())["wandb_id"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    own = ("megatron.save_retain_interval=100", "megatron.tensorboard_dir=runs/a/board")
    idbal_train(root, NANO, "run.dir=runs/a", *own).ok()
    return root / "runs" / "a"


@pytest.mark.parametrize(("option", "config"), [("-r", "runs/b/config.yaml"), ("-al", "runs/c")])
def test_a_copy_goes_on_by_itself(original, option, config):
    root, before = original.parent.parent, files(original)
    copy = root / config.removesuffix("/config.yaml")
    subprocess.run(["cp", option, original, copy], check=True)
    assert "resuming after step 4" in idbal_train(root, config, LONGER).ok().output
    assert load_run(copy).steps.tolist() == [1, 2, 3, 4, 5, 6]
    changed = {path.name for path, data in files(original).items() if before.pop(path, None) != data}
    assert not before and changed <= ({"lock", "rank0.log"} if option == "-al" else set())
    assert wandb_id(copy) != wandb_id(original)


def test_a_moved_run_goes_on_where_it_is_as_the_same_wandb_run(tmp_path):
    idbal_train(tmp_path, NANO, "run.dir=a", "megatron.train_iters=1").ok()
    before, moved = wandb_id(tmp_path / "a"), (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "more.yaml").write_text("extends: b\nmegatron: {train_iters: 2}")
    assert "resuming after step 1" in idbal_train(tmp_path, "more.yaml").ok().output
    assert wandb_id(moved) == before and not (tmp_path / "a").exists()


def test_a_copy_of_a_run_that_did_not_record_its_place_is_told_too(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    info = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps({key: info[key] for key in info if key != "place"}))
    idbal_train(original.parent.parent, copy).ok()
    assert wandb_id(copy) != wandb_id(original)


def test_only_what_names_the_runs_folder_follows_it(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    shutil.copy(copy / "config.yaml", copy / "edited.yaml")
    (copy / "other.yaml").write_text("extends: tiny\nrun: {dir: elsewhere}")
    assert load_config(copy / "edited.yaml").run.dir == str(copy)
    assert load_config(copy).megatron["tensorboard_dir"] == f"{copy}/board"
    assert load_config(copy / "other.yaml").run.dir == "elsewhere"
    assert load_config(copy, ["run.dir=new"]).run.dir == "new"
    with pytest.raises(UserError, match="a folder without a run"):
        load_config(tmp_path)


def test_a_copy_that_shares_its_checkpoints_is_refused(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints"))
    (copy / "checkpoints").symlink_to(original / "checkpoints")
    before = files(original)
    idbal_train(tmp_path, copy, LONGER).refused("is a copy of", "Replace the link")
    assert files(original) == before


@pytest.mark.parametrize("inside", ["checkpoints", "new/deeper"])
def test_a_run_inside_a_run_is_refused(original, inside):
    before = sorted(original.rglob("*"))
    train(original / inside).refused(f"inside the run folder {original}")
    assert sorted(original.rglob("*")) == before


def test_no_output_goes_into_another_run(original, tmp_path):
    outcome = idbal_train(original.parent.parent, original, f"run.dir={tmp_path}")
    outcome.refused("megatron.tensorboard_dir=runs/a/board is in the folder of another run")


def test_another_programs_run_json_is_no_run(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1}')
    train(tmp_path / "run", "megatron.train_iters=1").ok()


def chosen_folders(root, commands):
    from megatron_patches.megatron_args.default_folder import in_its_folder

    os.chdir(root)
    return [Path(in_its_folder(load_config(NANO, words)).run.dir).name for words in commands]


def test_a_setting_that_may_change_never_starts_a_new_run(tmp_path):
    idbal_train(tmp_path, NANO, "megatron.train_iters=2").ok()
    free = ("megatron.save_interval=3", "run.window=5", "kernels=megatron", "megatron.micro_batch_size=1")
    assert "resuming after step 2" in idbal_train(tmp_path, NANO, *free).ok().output
    (run,) = (tmp_path / "runs").iterdir()
    moved = shutil.copytree(builtin_corpus(print), tmp_path / "moved")
    same = [
        *("wandb.project=p", "megatron.no_rope_fusion=true", "megatron.seed=1234", "megatron.lr=0.001"),
        *("balancer.ki=0.006", "megatron.expert_model_parallel_size=2", f"data={moved}"),
    ]
    other = [
        *("megatron.seed=1", "megatron.lr=2e-3", "balancer.kd=0", "architecture=qwen3-next", "experiment=b"),
        *(
            f"megatron.load={run}",
            "data=missing",
            "megatron.rerun_mode=null megatron.split=null",
            "run.dir=x",
        ),
    ]
    (names,) = on_ranks(chosen_folders, tmp_path, [words.split() for words in same + other]).ok().results
    assert [name == run.name for name in names] == [True] * len(same) + [False] * len(other)

    shutil.copytree(run, run.with_name("nano-id-000000"))
    idbal_train(tmp_path, NANO, LONGER).refused("hold runs with these settings", "run.dir=runs/nano-id-")
