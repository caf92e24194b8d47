"""The model's and the optimizer's state are all that a resume needs, and no job harms another's folder."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from megatron_patches import attach, load_run
from megatron_patches.errors import UserError
from megatron_patches.export import export_run
from megatron_patches.inspection import inspect_run
from megatron_patches.report.command import compare_runs
from tests.integrations.loops import Dispatch, adam, assert_follows, biases, train
from tests.integrations.test_models import Gate
from tests.integrations.tiny_models import tiny_model
from tests.support.oracles import assert_same_records


class TorchSave:
    def save(self, model, optimizer, path):
        torch.save((model.state_dict(), optimizer.state_dict()), path)

    def load(self, model, optimizer, path):
        weights, moments = torch.load(path, weights_only=True)
        optimizer.load_state_dict(moments)
        model.load_state_dict(weights)


class WithoutBiases(TorchSave):
    """As when a library saves them under names that its resume does not know."""

    def load(self, model, optimizer, path):
        weights, moments = torch.load(path, weights_only=True)
        model.load_state_dict(
            {key: each for key, each in weights.items() if "e_score" not in key}, strict=False
        )
        optimizer.load_state_dict(moments)


class Distributed:
    def __init__(self, flat=False):
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state(self, model, optimizer):
        return dict(zip("mo", get_state_dict(model, optimizer, options=self.options), strict=True))

    def save(self, model, optimizer, path):
        dcp.save(self.state(model, optimizer), checkpoint_id=path)

    def load(self, model, optimizer, path):
        dcp.load(state := self.state(model, optimizer), checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=self.options
        )


def start(folder, seed=0, before=lambda *_: None, dtype=torch.float32, rule="id"):
    model = tiny_model(seed=seed).to(dtype)
    before(model, optimizer := adam(model))
    handle = attach(model, optimizer, rule, folder, loads_every=1, window=3)
    return model, optimizer, handle


@pytest.mark.parametrize(
    ("way", "load_first", "dtype"),
    [
        (TorchSave(), False, torch.float32),
        (WithoutBiases(), False, torch.float32),
        (TorchSave(), True, torch.bfloat16),  # the load rounds the biases
        (Distributed(), False, torch.float32),
        (Distributed(flat=True), False, torch.bfloat16),
        (Distributed(), True, torch.bfloat16),
    ],
)
def test_a_killed_job_resumes_bit_for_bit(tmp_path, way, load_first, dtype):
    warnings.simplefilter("ignore")
    model, optimizer, _ = start(tmp_path / "whole", dtype=dtype)
    train(model, optimizer, dispatch := Dispatch(model), range(4), 1)
    model, optimizer, _ = start(tmp_path / "run", dtype=dtype)
    train(model, optimizer, Dispatch(model), range(2), 1)
    way.save(model, optimizer, tmp_path / "saved")
    train(model, optimizer, Dispatch(model), [9], 1)

    def load(model, optimizer):
        way.load(model, optimizer, tmp_path / "saved")

    model, optimizer, _ = start(tmp_path / "run", 1, load if load_first else lambda *_: None, dtype)
    if not load_first:
        load(model, optimizer)
    train(model, optimizer, Dispatch(model), range(2, 4), 1)
    assert_same_records(tmp_path / "run", tmp_path / "whole")
    assert_follows(tmp_path / "run", dispatch.steps, biases(model))


def test_a_job_can_roll_back_and_another_can_branch_off(tmp_path):
    model, optimizer, _ = start(tmp_path / "run")
    train(model, optimizer, dispatch := Dispatch(model), range(2), 1)
    TorchSave().save(model, optimizer, tmp_path / "saved")
    train(model, optimizer, dispatch, [8, 9], 1)
    TorchSave().load(model, optimizer, tmp_path / "saved")
    del dispatch.steps[2:]
    train(model, optimizer, dispatch, [2], 1)
    assert_follows(tmp_path / "run", dispatch.steps, biases(model))

    model, optimizer, _ = start(tmp_path / "branch", rule="frozen")
    TorchSave().load(model, optimizer, tmp_path / "saved")
    train(model, optimizer, Dispatch(model), [2], 1)
    run, branch = load_run(tmp_path / "run"), load_run(tmp_path / "branch")
    assert (branch.steps, branch.tokens) == (3, run.tokens[2]) and (branch.bias[0] == run.bias[1]).all()


def test_without_a_run_dir_each_run_has_its_own_folder_and_finds_it_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        model, optimizer, handle = start("")
        train(model, optimizer, Dispatch(model), [0], 1)
    handle.detach()
    train(model, optimizer, Dispatch(model), [1], 1)
    attach(model, optimizer, "id")
    train(model, optimizer, Dispatch(model), [2], 1)
    assert sorted(load_run(run).steps.tolist() for run in tmp_path.glob("runs/*")) == [[1], [1, 2]]


def test_no_job_overwrites_another_run(tmp_path):
    for name in ("run", "other"):
        model, optimizer, _ = start(tmp_path / name)
        train(model, optimizer, Dispatch(model), range(2), 1)
    TorchSave().save(model, optimizer, tmp_path / "saved")
    recorded = (tmp_path / "run/steps.bin").read_bytes()
    model, optimizer, _ = start(tmp_path / "run")
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match="up to step 2, and this job would overwrite it from step 1"):
        train(model, optimizer, Dispatch(model), [0])
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    TorchSave().load(model, optimizer, tmp_path / "saved")
    with pytest.raises(UserError, match="holds another run"):
        train(model, optimizer, Dispatch(model), [0])
    assert (tmp_path / "run/steps.bin").read_bytes() == recorded


def test_a_refusal_leaves_the_model_and_the_optimizer_as_they_were(tmp_path):
    model, optimizer, _ = start(tmp_path)
    train(model, optimizer, Dispatch(model), [0])
    with pytest.raises(UserError, match="has a balancer already"):
        attach(model, adam(model), "id", tmp_path / "second")

    def snapshot():
        parts = (*model.modules(), optimizer)
        return [repr(vars(part)) for part in parts]

    optimizer = adam(model := tiny_model().bfloat16())
    before = snapshot()
    with pytest.raises(UserError, match=r"balancer: id -> sign[\s\S]*another run_dir.$"):
        attach(model, optimizer, "sign", tmp_path)
    assert snapshot() == before
    with pytest.raises(UserError, match=r"inside the run folder.*run_dir="):
        attach(model, optimizer, "sign", tmp_path / "second")
    assert snapshot() == before
    attach(model, optimizer, "sign", f"{tmp_path}-2")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"load_every": 1}, "Did you mean 'run.loads_every'"),
        ({"balancer": "idd"}, "Did you mean 'id'"),
        ({"balancer": 3}, "a name, a mapping or a rule"),
        ({"wandb": {"name": "x"}}, "needs a project"),
        ({"optimizer": adam(Gate())}, "no parameter of this model"),
        ({"optimizer": []}, "takes one optimizer"),
        ({"model": "deepseek"}, "takes a torch module"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(UserError, match=message):
        attach(**{"model": (model := Gate()), "optimizer": adam(model)} | keywords)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "is damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text, "a model with other routers"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(tmp_path, change, message):
    text = start(tmp_path / "run")[1].state_dict()["param_groups"][0]["id_balancing"]
    optimizer = adam(model := Gate())
    optimizer.param_groups[0]["id_balancing"] = change(text)
    with pytest.raises(UserError, match=message):
        attach(model, optimizer, "id", tmp_path / "other")


def test_compare_reads_runs_without_a_loss_and_export_and_inspect_refuse_them(tmp_path, capsys):
    for rule in ("id", "sign", "none"):
        attach(model := Gate(), optimizer := adam(model), rule, tmp_path / rule)
        for _ in range(2):
            model(torch.eye(4).repeat_interleave(torch.tensor([5, 1, 1, 1]), 0)[None])[1].sum().backward()
            optimizer.step()
    runs = [tmp_path / rule for rule in ("id", "sign", "none")]
    compare_runs(runs, tmp_path / "report.html", "csv", tmp_path / "plot.png")
    rows = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == 3 and all(",1.5," in row and "nan" not in row for row in rows), rows
    with pytest.raises(UserError, match="a script of your own"):
        export_run(runs[0], tmp_path / "exported")
    with pytest.raises(UserError, match="a script of its own"):
        inspect_run(runs[0], None, 10, tmp_path / "inspect.png")
