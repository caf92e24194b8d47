"""After a spike: go back to an earlier checkpoint, skip batches, and lower the learning rate."""

import shlex

import numpy as np
import pytest

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import CP, EP, PP, TP, train
from tests.training.nano import NANO
from tests.training.test_resume import OVERLAP, SHARDED, contents, killed_before_the_last_save

matrix = pytest.mark.matrix
#: Step 3 has the peak rate, and the decay begins after it.
WSD = tuple(
    f"megatron.{flag}"
    for flag in (
        *("train_iters=6", "lr_decay_iters=6", "lr_warmup_iters=2", "min_lr=0", "save_interval=1"),
        *("lr_decay_style=WSD", "lr_wsd_decay_style=linear", "lr_wsd_decay_iters=4"),
    )
)


class Steps:
    """Each step's learning rate, and the tokens that this rank is given."""

    def __init__(self):
        self.result = {"lr": [], "tokens": {}}

    def on_train_start(self, context):
        def note(module, args):
            if module.training and args[0] is not None:
                self.result["tokens"].setdefault(self.step, []).extend(args[0].tolist())

        for chunk in context.model:
            chunk.register_forward_pre_hook(note)

    def on_train_step_start(self, context):
        self.step = context.train_state.iteration + 1
        self.result["lr"].append(context.optimizer.param_groups[0]["lr"])


def go_back(source, folder, step, *overrides, **options):
    """The command of docs/spikes.md."""
    start = (f"megatron.load={source}", f"megatron.ckpt_step={step}")
    return train(folder, *start, *overrides, config=str(source), **options)


def weights(run, step):
    tensors = oracles.saved_tensors(oracles.checkpoint(run, step), "decoder.")
    return {k: v for k, v in tensors.items() if k.startswith("decoder.") and not k.endswith("expert_bias")}


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, []), (2, [SHARDED, EP, *OVERLAP]), pytest.param(2, [EP], marks=matrix)],
    ids=["plain", "presets", "ep"],
)
def test_half_the_rate_makes_half_of_the_same_update(shared, tmp_path, ranks, flags):
    """Only with the saved moments, Adam's step count and the schedule's position."""
    source = shared(*WSD, *flags, ranks=ranks)
    before = contents(source)
    outcome = go_back(source, tmp_path, 3, "megatron.lr=5e-4", ranks=ranks, probe=Steps()).ok()
    assert outcome.results[0]["lr"] == pytest.approx([5e-4 * share for share in (3 / 4, 2 / 4, 1 / 4)])
    start, theirs, ours = weights(source, 3), weights(source, 4), weights(tmp_path, 4)
    assert max(float((theirs[key] - start[key]).abs().max()) for key in start) > 3e-4
    for key in start:
        np.testing.assert_allclose(ours[key] - start[key], (theirs[key] - start[key]) / 2, atol=5e-7)
    assert load_run(tmp_path).bias[0].tobytes() == load_run(source).bias[3].tobytes()
    assert contents(source) == before


LAYERS = "megatron.num_layers=4"
LAYOUTS = {
    "one": (1, []),
    "large": (4, [LAYERS, "megatron.pipeline_model_parallel_size=4", SHARDED, *OVERLAP]),
    "interleaved": (2, [LAYERS, PP, "megatron.num_layers_per_virtual_pipeline_stage=1"]),
    "matrix-medium": (4, [PP, EP, SHARDED, *OVERLAP, "megatron.micro_batch_size=1"]),
    "matrix-tp": (2, [TP]),
    "matrix-cp": (2, [CP]),
    "matrix-adaptive": (2, [PP, "balancer=adaptive"]),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[matrix] * ("matrix" in n)) for n in LAYOUTS])
def test_skipped_batches_are_left_out_and_no_others(tmp_path, name):
    ranks, flags = LAYOUTS[name]
    source, flags = tmp_path / "source", [*flags, "megatron.train_iters=6", "megatron.eval_iters=0"]
    first = train(source, *flags, config=NANO, ranks=ranks, probe=Steps()).ok().results
    skip = "megatron.iterations_to_skip=3-4"
    second = go_back(source, tmp_path / "back", 2, skip, ranks=ranks, probe=Steps()).ok().results
    for before, now in zip(first, second, strict=True):
        assert now["tokens"] == {step: rows for step, rows in before["tokens"].items() if step > 4}
        assert now["lr"] == before["lr"][2:4]
    run, old = load_run(tmp_path / "back"), load_run(source)
    assert run.steps.tolist() == [5, 6] and run.tokens.tolist() == old.tokens[4:].tolist()
    assert second[0]["tokens"] and second[-1]["tokens"]
    if "adaptive" not in name:
        expected = oracles.replay_id(np.r_[old.counts[:2], run.counts])[2:]
        np.testing.assert_allclose(run.bias, expected, atol=1e-7)


def test_the_new_run_resumes_without_its_source(shared, copy, tmp_path):
    source, flags = copy(shared()), ("megatron.lr=5e-4", "megatron.iterations_to_skip=3")
    go_back(source, tmp_path / "whole", 2, *flags, "megatron.train_iters=6").ok()
    go_back(source, tmp_path / "cut", 2, *flags).ok()
    source.rename(tmp_path / "gone")
    train(tmp_path / "cut", "megatron.train_iters=6", config=str(tmp_path / "cut")).ok()
    oracles.assert_same_checkpoint(tmp_path / "cut", tmp_path / "whole", 6)


def test_how_the_source_began_is_not_inherited(shared, copy, tmp_path):
    began = (f"megatron.pretrained_checkpoint={shared()}", "megatron.no_load_optim=true")
    train(tmp_path / "continued", *began, config=NANO).ok()
    go_back(tmp_path / "continued", tmp_path / "back", 2).ok()
    oracles.assert_same_checkpoint(tmp_path / "back", tmp_path / "continued", 4)


def test_going_back_inside_the_same_folder_is_refused(shared, copy):
    folder = killed_before_the_last_save(copy(shared()))
    before = contents(folder)
    go_back(folder, folder, 2, "megatron.iterations_to_skip=3").refused("Choose another run.dir")
    assert contents(folder) == before


def test_a_saved_schedule_that_wins_refuses_a_new_rate(shared, tmp_path):
    flags = ("megatron.use_checkpoint_opt_param_scheduler=true", "megatron.lr=5e-4")
    go_back(shared(), tmp_path, 2, *flags).refused("megatron.lr: 0.001 -> 0.0005")


class BadBatch:
    """Scales the logits in step 13, which raises its loss and its gradient."""

    def on_train_step_start(self, context):
        self.step = context.train_state.iteration + 1

    def on_train_start(self, context):
        decoder = next(
            module for name, module in context.model[0].named_modules() if name.endswith("decoder")
        )
        decoder.final_layernorm.register_forward_hook(
            lambda _, args, out: out * (30 if self.step == 13 else 1)
        )


def test_the_alarm_gives_a_command_that_avoids_the_spike(tmp_path):
    flags = ("megatron.train_iters=15", "megatron.save_interval=5", "architecture=qwen3-next")
    output = train(tmp_path / "a run", *flags, config=NANO, probe=BadBatch()).ok().output
    loss, gradient = (line for line in output.splitlines() if "spike" in line and "ALARM" in line)
    assert loss.startswith("ALARM loss spike at step 13") and "gradient norm spike at step 13" in gradient
    config, folder, *overrides = shlex.split(loss.partition("idbal train ")[2])
    again = train(folder.removeprefix("run.dir="), *overrides, config=config, probe=BadBatch()).ok()
    assert "ALARM" not in again.output
    assert load_run(tmp_path / "a run-from-10").steps.tolist() == [11, 12, 14, 15]
