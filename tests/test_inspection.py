"""`idbal inspect` against transformers' model with the paper's routing written out in NumPy."""

import hashlib
import shutil
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron_patches import inspection, load_run
from megatron_patches.config import load_config
from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.prepare import prepare
from megatron_patches.data.selection import select_data
from megatron_patches.errors import UserError
from megatron_patches.inspection import inspect_run, sample_windows
from tests.checkpoint.support import damage_weights
from tests.model import reference
from tests.support.ranks import on_ranks
from tests.support.training import EP, MICRO, PP, TP, start, train

LENGTH, EXPERTS, TOPK = 32, 64, 3
# Gains so large that the bias decides many choices, and makes some biased scores negative.
SETTINGS = (f"megatron.num_experts={EXPERTS}", "megatron.eval_iters=0", "megatron.train_iters=2")
STRONG = ("balancer.ki=0.3", "balancer.kd=0")
TOKENS = 2 * LENGTH + 5


class Weights:
    def on_train_end(self, context):
        from megatron.core.utils import unwrap_model

        state = unwrap_model(context.model[0]).state_dict()
        self.result = {name: value.cpu().clone() for name, value in state.items() if torch.is_tensor(value)}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspected") / "run"
    return folder, train(folder, *SETTINGS, *STRONG, probe=Weights()).ok().results[0]


def _inspect(*args):
    try:
        return inspect_run(*args)
    except UserError as error:
        return str(error)


def inspect(run, out, data=None):
    return on_ranks(_inspect, run, data, TOKENS, out / "plot.png").ok()


def columns(outcome):
    result = outcome.results[0]
    return np.stack((result.inactive, result.topk_entropy, result.pool_entropy), axis=1)


def entropy(weights):
    shares = weights / weights.sum(1, keepdims=True)
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(1).mean()


def expected(weights, softmax=False):
    sizes = load_config(MICRO, SETTINGS).megatron | {"num_experts": EXPERTS}
    model = reference.transformers_model("qwen3.8-next", sizes, 1024)
    weights = {name: weight.double() for name, weight in weights.items()}
    seen = [[] for _ in model.model.layers]

    def route(index, logits):
        scores = (logits.softmax(-1) if softmax else logits.sigmoid()).numpy()
        biased = (
            scores if softmax else scores + weights[f"decoder.layers.{index}.mlp.router.expert_bias"].numpy()
        )
        chosen = np.argsort(-biased)[:, :TOPK]
        top = np.take_along_axis(scores, chosen, 1)
        seen[index].append((chosen, top, biased))
        return logits, torch.from_numpy(top / top.sum(1, keepdims=True)), torch.from_numpy(chosen)

    for index, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(
            lambda module, args, output, index=index: route(index, output[0])
        )
    corpus = read_tokens(select_data(["builtin"], print).data_path[0])
    windows = -(-len(corpus) // LENGTH)
    for window, length in ((0, LENGTH), (windows // 3, LENGTH), (2 * windows // 3, 5)):
        tokens = torch.tensor(corpus[window * LENGTH :][:length].astype(np.int64))
        reference.call(model, reference.model_weights(weights, model.config), tokens[None])
    rows = []
    for calls in seen:
        chosen, top, biased = map(np.concatenate, zip(*calls, strict=True))
        rows.append((1 - len(np.unique(chosen)) / EXPERTS, entropy(top), entropy(biased.clip(0))))
    return np.array(rows), min(call[2].min() for calls in seen for call in calls)


def fingerprint(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest())
        for path in (folder, *folder.rglob("*"))
    }


def test_matches_an_independent_computation_and_changes_nothing(first, tmp_path):
    folder, weights = first
    before = fingerprint(folder)
    outcome = inspect(folder, tmp_path)
    rows, lowest_score = expected(weights)
    assert lowest_score < 0 and rows[:, 0].min() > 0  # the clamp and the inactive share are exercised
    np.testing.assert_allclose(columns(outcome), rows, atol=1e-5)
    assert f"step 2: {TOKENS} tokens" in outcome.output and f"{rows[3, 2]:.3f}"[:-1] in outcome.output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert fingerprint(folder) == before


@pytest.mark.gpu
def test_a_gpu_agrees_within_bf16(first, tmp_path):
    np.testing.assert_allclose(columns(inspect(first[0], tmp_path)), expected(first[1])[0], atol=0.1)


def test_the_auxiliary_loss_has_a_softmax_pool(tmp_path):
    weights = train(tmp_path / "run", *SETTINGS, "balancer=aux_loss", probe=Weights()).ok().results[0]
    np.testing.assert_allclose(
        columns(inspect(tmp_path / "run", tmp_path)), expected(weights, True)[0], atol=1e-5
    )


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ((TP, PP, EP, "balancer=frozen", "megatron.use_distributed_optimizer=true"), 4),
        (("kernels=megatron", "balancer=quantile", "balancer.rho=1", "megatron.global_batch_size=2"), 1),
    ],
    ids=["tensor, pipeline and expert parallel", "Megatron's kernels and quantile router"],
)
def test_any_layout_gives_the_same(first, layout, ranks, tmp_path):
    unchanged = (f"megatron.pretrained_checkpoint={first[0]}", "megatron.lr=0", "megatron.min_lr=0")
    train(tmp_path / "run", *SETTINGS, *unchanged, *layout, "megatron.train_iters=1", ranks=ranks).ok()
    np.testing.assert_allclose(columns(inspect(tmp_path / "run", tmp_path)), expected(first[1])[0], atol=1e-5)


class Pause:
    """Holds the job, with its lock, after its second step until `release` exists."""

    def __init__(self, reached, release):
        self.reached, self.release, self.steps = reached, release, 0

    def on_train_step_end(self, context):
        self.steps += 1
        if self.steps == 2:
            self.reached.touch()
            wait_for(self.release)


def wait_for(path, job=None):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < deadline and (job is None or job.processes[0].is_alive())
        time.sleep(0.05)


def test_works_while_the_run_is_training(tmp_path):
    probe = Pause(tmp_path / "reached", tmp_path / "release")
    job = start(tmp_path / "run", *SETTINGS, "megatron.save_interval=1", probe=probe)
    try:
        wait_for(probe.reached, job)
        step = inspect(tmp_path / "run", tmp_path).results[0].step
    finally:
        probe.release.touch()
    job.wait().ok()
    assert step == 1
    assert list(load_run(tmp_path / "run").steps) == [1, 2]


def test_a_half_written_checkpoint_is_passed_over(first, tmp_path):
    run = Path(shutil.copytree(first[0], tmp_path / "run"))
    whole = run / "checkpoints" / "iter_0000002"
    partial = Path(shutil.copytree(whole, whole.with_name("iter_0000003")))
    (partial / ".metadata").unlink()
    result = inspect(run, tmp_path).results[0]
    assert (
        result.step == 2 and "iter_0000003 is not a whole checkpoint: .metadata is missing" in result.notes[0]
    )
    damage_weights(whole)
    refusal = inspect(run, tmp_path).results[0]
    assert "no whole checkpoint" in refusal and "In iter_0000002, __0_0.distcp has changed" in refusal


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_only_its_own_plot_is_overwritten(name, tmp_path, monkeypatch):
    result = inspection.Inspection(1, [], 8, 4, 2, np.array([1]), *np.ones((3, 1)))
    monkeypatch.setattr(inspection, "measure", lambda *args: result)
    for _ in range(2):
        inspect_run(tmp_path, None, 8, tmp_path / name)
    inspection.plot(result, "a paper's figure").savefig(tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(UserError, match="did not write it"):
        inspect_run(tmp_path, None, 8, tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


def _inspect_while_replaced(run, out):
    """Does what a training job does, at the worst moment: saves a checkpoint, and deletes the old one."""
    from megatron.core import dist_checkpointing

    load, old = dist_checkpointing.load, run / "checkpoints" / "iter_0000002"

    def replace_and_load(*args):
        if old.exists():
            old.rename(old.with_name("iter_0000003"))
        return load(*args)

    dist_checkpointing.load = replace_and_load
    return inspect_run(run, None, TOKENS, out).step


def test_a_checkpoint_deleted_while_it_loads_gives_way_to_the_next(first, tmp_path):
    run = Path(shutil.copytree(first[0], tmp_path / "run"))
    assert on_ranks(_inspect_while_replaced, run, tmp_path / "plot.png").ok().results == [3]


@pytest.fixture(scope="module")
def other_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    shutil.copy(Path(sysconfig.get_path("stdlib")) / "argparse.py", folder / "text.txt")
    prepare([folder / "text.txt"], folder / "data", None, vocab_size=512, workers=1)
    return str(folder / "data")


def test_another_tokenizer_is_refused(first, other_data, tmp_path):
    with pytest.raises(UserError, match="tokenizer"):
        inspect_run(first[0], other_data, TOKENS, tmp_path / "plot.png")


@pytest.mark.parametrize(
    ("out", "words"), [("plot.txt", "must end in"), ("missing/plot.png", "does not exist")]
)
def test_a_plot_that_cannot_be_written_is_refused_first(out, words, tmp_path):
    with pytest.raises(UserError, match=words):
        inspect_run(tmp_path, None, TOKENS, tmp_path / out)


def test_short_data_is_read_once_and_a_blend_by_its_weights(other_data):
    selection = select_data([other_data], print)
    corpus = read_tokens(selection.data_path[0])
    np.testing.assert_array_equal(
        np.concatenate([w.tokens for w in sample_windows(selection, 10**9, 100)]), corpus
    )
    blend = [
        w.tokens for w in sample_windows(select_data(["3", other_data, "1", other_data], print), 400, 100)
    ]
    assert [len(sequence) for sequence in blend] == [100] * 4
    assert [np.array_equal(sequence, corpus[:100]) for sequence in blend] == [True, False, False, True]
