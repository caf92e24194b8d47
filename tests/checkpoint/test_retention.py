"""`save_retain_interval` leaves a recent checkpoint to fall back to, and deletes none that was to stay."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.checkpoint import find, retention
from tests.checkpoint.support import damage_weights, names_in
from tests.support import oracles
from tests.training.nano import train


def save(root, step, retain_interval):
    (folder := find.at_step(root, step)).mkdir()
    (folder / "run_config.yaml").write_text(
        yaml.safe_dump({"checkpoint": {"save_retain_interval": retain_interval}})
    )
    (folder / "train_state.pt").touch()


def steps_in(root):
    return sorted(map(find.step_of, find.newest_first(root)))


def test_a_run_falls_back_to_the_checkpoint_before(shared, tmp_path):
    flags = ("megatron.save_interval=1", "megatron.save_retain_interval=100")
    train(tmp_path, *flags).ok()
    assert names_in(tmp_path / "checkpoints") == ["iter_0000003", "iter_0000004"]
    damage_weights(oracles.checkpoint(tmp_path, 4))
    assert "resuming after step 3" in train(tmp_path, *flags).ok().output
    oracles.assert_same_checkpoint(tmp_path, shared(), 4)
    assert names_in(tmp_path / "checkpoints") == ["broken_iter_0000004", "iter_0000003", "iter_0000004"]


def test_only_what_was_never_meant_to_stay_is_deleted(tmp_path):
    for step, retain_interval in ((1, None), (2, 2), (3, 2), (5, 2), (6, 5), (7, 5), (9, 5), (12, 5)):
        save(tmp_path, step, retain_interval)
    find.at_step(tmp_path, 6).rename(tmp_path / "elsewhere")
    find.at_step(tmp_path, 6).symlink_to(tmp_path / "elsewhere")
    find.at_step(tmp_path, 8).mkdir()  # cut off, so it is no checkpoint to fall back to
    (tmp_path / "deleting_iter_0000004").mkdir()
    retention.delete_old(tmp_path, 9, 5)
    assert steps_in(tmp_path) == [1, 2, 5, 6, 7, 8, 9, 12] and not list(tmp_path.glob("deleting_*"))


@given(st.integers(0, 9), st.integers(1, 30), st.integers(1, 4), st.sampled_from([None, 1, 2, 3, 50]))
def test_the_count_of_checkpoints_is_what_a_run_leaves(tmp_path_factory, start, steps, interval, multiple):
    root, last, most = tmp_path_factory.mktemp("saves"), start + steps, 0
    retain_interval = multiple and multiple * interval
    for step in (step for step in range(start + 1, last + 1) if step % interval == 0 or step == last):
        save(root, step, retain_interval)
        most = max(most, len(steps_in(root)))
        if retain_interval:
            retention.delete_old(root, step, retain_interval)
    assert retention.most_on_disk(start, last, interval, retain_interval) == most


@pytest.mark.parametrize(("interval", "most"), [(None, 1), (0, 1)])
def test_without_an_interval_only_the_end_is_saved(interval, most):
    assert retention.most_on_disk(0, 100, interval, None) == most
