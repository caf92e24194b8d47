"""After any fault a run goes on, or stops with the cause; and it resumes as if nothing had happened."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import PP, routers
from tests.training.nano import NANO, start, train


def assert_recovers(shared, folder, *flags, after, ranks=1):
    output = train(folder, *flags, ranks=ranks).ok().output
    assert f"resuming after step {after}" in output if after else "resuming" not in output
    unbroken = shared(*flags, ranks=ranks)
    oracles.assert_same_records(folder, unbroken)
    oracles.assert_same_checkpoint(folder, unbroken, 4)
    return output


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class At:
    """Calls `action(context)` on one rank as a step begins."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_train_step_start(self, context):
        if context.train_state.iteration + 1 == self.step and self.rank in (None, int(os.environ["RANK"])):
            self.action(context)


def die(context=None):
    os.kill(os.getpid(), signal.SIGKILL)


def terminate(context):
    os.kill(os.getpid(), signal.SIGTERM)


class DieAtFile:
    """SIGKILL just before the process opens, renames or removes a file with this ending, from `step` on."""

    def __init__(self, event, ending, step=4):
        self.event, self.ending, self.step = event, ending, step

    def on_train_step_end(self, context):
        if context.train_state.iteration + 1 == self.step:
            sys.addaudithook(
                lambda event, args: event == self.event and str(args[0]).endswith(self.ending) and die()
            )


@pytest.mark.parametrize(
    ("probe", "after"),
    [
        (At(2, die), 0),
        (At(4, die), 2),
        (DieAtFile("open", "run_config.yaml", step=2), 0),
        (DieAtFile("open", ".metadata.tmp"), 2),
        (DieAtFile("open", "metadata.json"), 2),
        (DieAtFile("open", "latest_train_state.pt"), 4),
        (DieAtFile("open", "latest_checkpointed_iteration.txt"), 4),
    ],
    ids=["unsaved", "step", "first-save", "index", "metadata", "pointer", "tracker"],
)
def test_sigkill(shared, tmp_path, probe, after):
    assert train(tmp_path, probe=probe).codes == [-signal.SIGKILL]
    assert_recovers(shared, tmp_path, after=after)
    assert (tmp_path / "finished").exists() and not list(tmp_path.glob("checkpoints/broken_*"))


def test_sigkill_while_an_old_checkpoint_is_deleted(shared, tmp_path):
    flags = ("megatron.save_retain_interval=100", "megatron.save_interval=1")
    probe = DieAtFile("os.rmdir", "iter_0000001", step=3)
    assert train(tmp_path, *flags, "megatron.train_iters=3", probe=probe).codes == [-signal.SIGKILL]
    train(tmp_path, *flags).ok()
    oracles.assert_same_checkpoint(tmp_path, shared(), 4)
    kept = [oracles.checkpoint(tmp_path, step) for step in (3, 4)]
    assert sorted(tmp_path.glob("checkpoints/*iter_*")) == kept


def test_sigterm_to_one_rank_saves_and_stops_all(shared, tmp_path):
    assert "Saved and stopped at step 3" in train(tmp_path, PP, probe=At(3, terminate), ranks=2).ok().output
    assert not (tmp_path / "finished").exists()
    assert_recovers(shared, tmp_path, PP, after=3, ranks=2)


def test_sigterm_to_torchrun_saves_and_stops(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["-m", "megatron_patches", "train", NANO, "device=cpu", f"run.dir={tmp_path}"]
    with subprocess.Popen(
        [*command, "megatron.train_iters=5000"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as torchrun:
        try:
            wait_until(lambda: (tmp_path / "steps.bin").exists() or torchrun.poll() is not None)
            torchrun.terminate()
            output = torchrun.communicate(timeout=60)[0]
        finally:
            torchrun.kill()
    step = load_run(tmp_path).steps[-1]
    assert f"Saved and stopped at step {step}" in output
    assert (oracles.checkpoint(tmp_path, step) / "train_state.pt").exists()


class DieWhileTheOthersAreStuck:
    """The survivors sit in a call that never notices, as in NCCL."""

    def on_train_step_start(self, context):
        if context.train_state.iteration == 1:
            torch.distributed.barrier()
            die() if os.environ["RANK"] == "0" else threading.Event().wait()


def test_a_dead_rank_stops_ranks_that_are_stuck(tmp_path):
    job = start(tmp_path, "megatron.micro_batch_size=1", probe=DieWhileTheOthersAreStuck(), ranks=4)
    job.processes[0].join(300)
    outcome = job.wait(timeout=60, kill_others=False)
    assert outcome.codes == [-signal.SIGKILL, 1, 1, 1]
    outcome.refused("Error on rank 1: rank 0 has stopped")


def test_a_dead_rank_is_named_as_the_cause(shared, tmp_path):
    start(tmp_path, PP, probe=At(4, die, rank=1), ranks=2).wait(kill_others=False).refused("has stopped")
    assert_recovers(shared, tmp_path, PP, after=2, ranks=2)


def test_a_refusal_on_one_rank_stops_the_others(shared, copy):
    outcome = start(copy(shared()), "balancer=sign", ranks=2).wait(timeout=120, kill_others=False)
    assert outcome.refused("balancer: id -> sign").codes == [1, 1]


def pause(context):
    threading.Event().wait()


def test_two_jobs_cannot_share_a_folder_and_a_killed_one_leaves_no_lock(shared, tmp_path):
    first = start(tmp_path, probe=At(3, pause))
    try:
        wait_until((tmp_path / "checkpoints" / "latest_checkpointed_iteration.txt").exists)
        train(tmp_path).refused(f"in use by another job (process {first.processes[0].pid}")
    finally:
        first.processes[0].kill()
        first.wait()
    assert_recovers(shared, tmp_path, after=2)


def fill_the_disk(context):
    """The next checkpoint's data goes to the device that is always full."""
    from megatron.training import get_args

    target = Path(get_args().save, "iter_0000004", "__0_0.distcp")
    target.parent.mkdir()
    target.symlink_to("/dev/full")


def limit_file_size(context):
    """Every file that is longer than a few lines, the log and the metrics among them, is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))


@pytest.mark.parametrize(
    ("fault", "cause"), [(fill_the_disk, "No space left"), (limit_file_size, "File too large")]
)
def test_a_full_disk(shared, tmp_path, fault, cause):
    train(tmp_path, probe=At(3, fault)).refused("cannot be written", cause)
    assert_recovers(shared, tmp_path, after=2)


def cut(path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "train_state.pt"])
def test_a_truncated_last_checkpoint(shared, copy, name):
    folder = copy(shared())
    cut(oracles.checkpoint(folder, 4) / name)
    assert "Setting aside" in assert_recovers(shared, folder, after=2)


def test_truncated_pointers_metrics_and_data_indices(shared, copy):
    folder = copy(shared())
    for path in (
        *folder.glob("checkpoints/latest_*"),
        *folder.glob("data-cache/*/*.npy"),
        *folder.glob("*.bin"),
    ):
        cut(path, 0.9)
    assert load_run(folder).steps.tolist() == [1, 2, 3]
    assert_recovers(shared, folder, after=4)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(shared, copy):
    folder = copy(shared())
    (folder / "finished").unlink()
    shutil.rmtree(oracles.checkpoint(folder, 2))
    cut(oracles.checkpoint(folder, 4) / "__0_0.distcp")
    train(folder).refused("no whole checkpoint", "__0_0.distcp is cut short")
    oracles.assert_same_records(folder, shared())
    assert oracles.checkpoint(folder, 4).exists()


def poison(context):
    routers(context)[-2].weight.data.fill_(torch.nan)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "The loss is NaN at step 4"), (["megatron.check_for_nan_in_loss_and_grad=false"], "nan at step 4")],
    ids=["checked", "unchecked"],
)
def test_a_nan_is_never_saved(shared, tmp_path, flags, cause):
    train(tmp_path, *flags, probe=At(4, poison)).refused(cause)
    assert load_run(tmp_path).steps.tolist() == [1, 2, 3] and not oracles.checkpoint(tmp_path, 4).exists()
    assert_recovers(shared, tmp_path, after=2)


def test_the_rerun_machines_checkpoint_lacks_the_step_that_failed(shared, tmp_path):
    outcome = train(tmp_path, "megatron.rerun_mode=validate_results", probe=At(4, poison))
    outcome.refused("Unexpected result nan", "rejected step 4")
    saved = oracles.saved_tensors(oracles.checkpoint(tmp_path, 3), "layers.0.mlp.router.expert_bias")
    assert [bias.numpy().tobytes() for bias in saved.values()] == [load_run(shared()).bias[2, 0].tobytes()]


def kill_wandbs_service(context):
    children = [
        pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()
    ]
    (service,) = [pid for pid in children if b"wandb" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(int(service), signal.SIGKILL)


def test_training_outlives_wandbs_service(shared, tmp_path):
    flags = ("wandb.project=faults", "megatron.log_interval=1")
    assert "wandb has failed" in train(tmp_path, *flags, probe=At(2, kill_wandbs_service)).ok().output
    oracles.assert_same_records(tmp_path, shared())


def test_a_model_that_megatron_cannot_save_is_refused_before_it_trains(tmp_path):
    tied = "megatron.untie_embeddings_and_output_weights=false"
    train(tmp_path / "run", tied, "megatron.pipeline_model_parallel_size=2", ranks=2).refused(
        "cannot save tied"
    )
    assert not (tmp_path / "run").exists()


def test_an_assertion_without_a_message_shows_its_condition(tmp_path):
    train(tmp_path, "megatron.swiglu=false").refused("gdn.py has failed: assert self.activation in")


def test_adaptive_refuses_weights_that_it_cannot_read(tmp_path):
    flags = ("balancer=adaptive", "architecture=megatron", "megatron.use_torch_fsdp2=true")
    flags += ("megatron.experimental_attention_variant=null",)
    train(tmp_path, *flags).refused("does not support megatron.use_torch_fsdp2")
