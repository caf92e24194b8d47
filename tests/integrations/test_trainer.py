"""The callback in a real `Trainer`, and curves in a real offline wandb run."""

import shutil

import numpy as np
import pytest
import torch
import wandb
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from megatron_patches import attach, load_run
from megatron_patches.errors import UserError
from megatron_patches.integrations.trainer_callback import BalancerTrainerCallback
from tests.integrations.loops import Dispatch, adam, assert_follows, batch, biases
from tests.integrations.test_models import Gate
from tests.integrations.tiny_models import tiny_model
from tests.loggers.wandb_file import offline_runs
from tests.support.oracles import assert_same_records, replay_id

DATA = [{key: rows[i] for key, rows in batch(seed).items()} for seed in range(8) for i in range(3)]


class Watched(Trainer):
    """Notes what the experts get in training, and can make one step's gradients overflow."""

    overflow_at = None

    def training_step(self, model, inputs, *args):
        if not hasattr(self, "dispatch"):
            self.dispatch = Dispatch(self.model)
        self.inputs = inputs
        loss = super().training_step(model, inputs, *args)
        if self.accelerator.sync_gradients:
            self.dispatch.end_step()
        if self.state.global_step == self.overflow_at:
            self.model.lm_head.weight.grad.fill_(torch.inf)
        return loss

    def compute_loss(self, model, inputs, *args, **kwargs):
        def compute():
            return Trainer.compute_loss(self, model, inputs, *args, **kwargs)

        return self.dispatch.counted(compute, inputs) if model.training else compute()


def trainer(folder, saved=None, callback=True, optimizer=None, **settings):
    arguments = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments |= {"save_steps": 2, "logging_steps": 1, "report_to": "none", "disable_tqdm": True}
    arguments = TrainingArguments(folder, use_cpu=True, learning_rate=1e-2, **arguments | settings)
    model = AutoModelForCausalLM.from_pretrained(saved) if saved else tiny_model("glm4_moe")
    callbacks = [BalancerTrainerCallback("id", loads_every=1)] if callback else []
    if not callback:
        attach(model, optimizer := adam(model), "id", folder / "balancing", loads_every=1)
    data = {"train_dataset": DATA, "eval_dataset": DATA[:2]}
    return Watched(model, arguments, **data, callbacks=callbacks, optimizers=(optimizer, None))


@pytest.mark.parametrize("callback", [True, False])
def test_a_trainer_is_balanced_and_resumes(tmp_path, callback):
    settings = {
        "callback": callback,
        "eval_strategy": "steps",
        "gradient_checkpointing": True,
        "bf16": callback,
    }
    (whole := trainer(tmp_path / "whole", **settings)).train()
    assert_follows(tmp_path / "whole/balancing", whole.dispatch.steps, biases(whole.model))
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    np.testing.assert_allclose(load_run(tmp_path / "whole/balancing").lm_loss, losses, atol=1e-3)

    (tmp_path / "run").mkdir()
    shutil.copytree(tmp_path / "whole/balancing", tmp_path / "run/balancing")
    saved = str(tmp_path / "whole/checkpoint-2")
    (resumed := trainer(tmp_path / "run", saved, **settings)).train(saved)
    assert len(resumed.dispatch.steps) == 2
    assert_same_records(tmp_path / "run/balancing", tmp_path / "whole/balancing")
    np.testing.assert_array_equal(biases(resumed.model), biases(whole.model))


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_the_callback_records_a_step_that_the_scaler_skips(tmp_path, optim):
    job = trainer(tmp_path, max_steps=3, optim=optim, save_strategy="no", max_grad_norm=0)
    job.accelerator.scaler, job.overflow_at = torch.amp.GradScaler("cpu"), 1
    job.train()
    assert load_run(tmp_path / "balancing").skipped.tolist() == [False, True, False]
    np.testing.assert_allclose(biases(job.model), replay_id(np.array(job.dispatch.steps[::2]))[-1], atol=1e-7)


def test_the_callback_refuses_bad_settings_at_once():
    with pytest.raises(UserError, match="cannot collect"):
        BalancerTrainerCallback("adaptive")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Ends wandb's service, and with it all runs, and reads them back."""
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))

    def read(folder=tmp_path):
        wandb.teardown()
        return offline_runs(folder)

    yield read
    wandb.teardown()


def curve(run, key, axis="balancing/step"):
    steps = dict(run.history[axis])
    return [(steps[row], value) for row, value in run.history[key]]


def steps_of_a_gate(folder, each=lambda step: None, **keywords):
    """Six steps. Returns the curve of MaxVio that they must leave."""
    handle = attach(model := Gate(), optimizer := adam(model), "frozen", folder, **keywords)
    for step in range(1, 7):
        model(9 * torch.eye(4).repeat_interleave(torch.tensor([step, 1, 1, 1]), 0)[None])[1].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        each(step)
    handle.detach()
    return [(step, pytest.approx(4 * step / (step + 3) - 1)) for step in range(1, 7)]


def test_curves_join_the_run_of_a_script_and_take_none_of_its_steps(tmp_path, offline):
    scripts = {
        "silent": (lambda step: None, []),
        "implicit": (lambda step: wandb.log({"x": step}), [(n - 1, n) for n in range(1, 7)]),
        "from 1": (lambda step: wandb.log({"x": step}, step=step), [(n, n) for n in range(1, 7)]),
        "from 0": (lambda step: wandb.log({"x": step}, step=step - 1), [(n - 1, n) for n in range(1, 7)]),
        "sparse": (lambda step: step % 3 or wandb.log({"x": step}, step=step - 1), [(2, 3), (5, 6)]),
        "tokens": (
            lambda step: step % 2 and wandb.log({"x": step}, step=99 * step),
            [(99, 1), (297, 3), (495, 5)],
        ),
    }
    for name, (each, _) in scripts.items():
        with wandb.init(name=name, config={"architecture": "mine"}):
            expected = steps_of_a_gate(tmp_path / name, each)
    with wandb.init(name="apart"):
        steps_of_a_gate(tmp_path / "apart", wandb=False)
        with pytest.raises(UserError, match="a second run"):
            steps_of_a_gate(tmp_path / "second", wandb="moe")
    runs = {run.run.display_name: run for run in offline()}
    for name, (_, own) in scripts.items():
        assert (curve(runs[name], "backbone/maxvio"), runs[name].history["x"]) == (expected, own), name
        assert (runs[name].config["architecture"], runs[name].config["balancer"]) == ("mine", "frozen")
    assert not runs["apart"].history


def test_a_run_is_opened_only_if_asked_for_and_a_trainer_keeps_its_own_curves(tmp_path, offline):
    steps_of_a_gate(tmp_path / "quiet")
    assert wandb.run is None and not list(tmp_path.rglob("wandb"))
    expected = steps_of_a_gate(tmp_path / "own", wandb={"project": "moe"})
    trainer(tmp_path / "trainer", report_to="wandb", logging_steps=2, eval_strategy="steps").train()
    (theirs,), (own,) = offline(), offline(tmp_path / "own")
    assert (own.run.project, curve(own, "backbone/maxvio")) == ("moe", expected)
    maxvio = load_run(tmp_path / "trainer/balancing").maxvio.mean(-1)
    np.testing.assert_allclose(curve(theirs, "backbone/maxvio"), list(enumerate(maxvio, 1)), rtol=1e-6)
    assert [step for step, _ in curve(theirs, "train/loss", "train/global_step")] == [2, 4]
