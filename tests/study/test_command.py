"""`idbal study` with real `idbal train` processes, on a smaller model than its own."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from megatron_patches.config import load_config
from megatron_patches.data.builtin import builtin_files
from megatron_patches.errors import UserError
from megatron_patches.local_runner import Training, train_all
from megatron_patches.megatron_args.flags import read_flags
from megatron_patches.study import run_study
from megatron_patches.study.command import _select
from megatron_patches.study.design import FROM_SCRATCH, design
from megatron_patches.study.limit import fit_bias
from tests.training.nano import NANO, train


def study(out, *overrides, only=("continued/frozen",), other=None):
    run_study([NANO, "device=cpu", *overrides], out, 1, list(only), other, jobs=None)


def test_it_pretrains_continues_on_other_text_and_then_only_reports(tmp_path, capsys):
    out, other = tmp_path / "it's a study", tmp_path / "other.jsonl"
    texts = (path.read_text(errors="replace")[:2000].upper() for path in builtin_files()[:100])
    other.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    study(out, other=other)
    printed = capsys.readouterr().out
    first, second = load_run(out / "standard/id/seed1"), load_run(out / "continued/frozen/seed1")
    assert first.bias[-1].any() and (second.bias == first.bias[-1]).all()
    assert first.info["settings"]["data"] != second.info["settings"]["data"]
    tables = (out / "results.md").read_text()
    assert tables in printed and re.search(rf"\| frozen +\| 1 +\| {second.maxvio[:, :2].max():.1f} ", tables)
    assert {path.name for path in out.glob("*.html")} == {"standard.html", "continued.html"}

    study(out, "megatron.lr=0.001", other=other)  # the value that it has
    assert capsys.readouterr().out == printed[printed.index(tables) :]
    with pytest.raises(UserError, match=r"another megatron\.lr, --other\. Choose another --out"):
        study(out, "megatron.lr=2e-3")

    text = other.read_text()
    other.write_text(text.replace("A", "B"))
    with pytest.raises(UserError, match="another --other"):
        study(out, other=other)
    other.write_text(text)
    saved = json.loads((out / "study.json").read_text())
    saved["settings"]["--other"] = f"{other.stat().st_size:,} bytes of text"  # as release 0.2.0 wrote it
    (out / "study.json").write_text(json.dumps(saved))
    study(out, other=other)
    assert tables in capsys.readouterr().out

    for arm in ("adaptive", "adaptive-one-batch"):  # as release 0.2.0 named and described them
        old = shutil.copytree(out / "standard/id", out / "standard" / arm) / "seed1/run.json"
        info = json.loads(old.read_text())
        info["settings"] |= {"balancer": "adaptive", "balancer.within_step": True}
        old.write_text(json.dumps(info))
    study(out, other=other)
    printed = capsys.readouterr().out
    assert "| adaptive (earlier rule) " in printed and "| adaptive-one-batch (earlier rule) " in printed
    assert "Times lower" not in printed


def test_measuring_the_limit_changes_no_step(tmp_path):
    flags = ("megatron.train_iters=21", "megatron.save_interval=21", "megatron.eval_interval=21")
    study(tmp_path / "study", *flags, only=["standard/adaptive"])
    folder = tmp_path / "study/standard/adaptive/seed1"
    limits = json.loads((folder / "limit.json").read_text())["steps"]
    assert list(limits) == ["17", "18", "19", "20"] and np.shape(list(limits.values())) == (4, 2)
    train(tmp_path / "plain", *flags, "balancer=adaptive", "megatron.seed=1").ok()
    np.testing.assert_array_equal(load_run(folder).counts, load_run(tmp_path / "plain").counts)


def test_the_long_runs_and_muon_run_only_when_they_are_named():
    scenarios = design(load_config("study"))
    assert {scenario for scenario, _ in _select(scenarios, [])} == {*FROM_SCRATCH, "continued"}
    assert ("long", "id") not in _select(scenarios, ["id"])
    assert _select(scenarios, ["long"]) == {("long", "id"), ("long", "adaptive")}


def test_the_fitted_bias_leaves_other_tokens_only_their_noise():
    """A fifth of the tokens are 40 frequent words, each of which moves between experts all at once."""
    generator = torch.Generator().manual_seed(0)
    words, lead = torch.randn(40, 64, generator=generator), 0.3 * torch.randn(64, generator=generator)
    fitted, tested = (
        0.05
        * (lead + torch.cat((words.repeat(n // 200, 1), torch.randn(n * 4 // 5, 64, generator=generator))))
        for n in (40_000, 10_000)
    )
    bias = fit_bias([fitted], torch.zeros(64), 2)
    before, after = ((tested + b).topk(2).indices.flatten().bincount().max() / 312.5 - 1 for b in (0, bias))
    assert before > 1 and after < 0.2  # uniform routing of these tokens gives 0.13


@pytest.mark.parametrize("preset", ["study", "study-large"])
def test_every_arm_is_a_config_of_its_own_at_the_promised_size(preset):
    scenarios, seen = design(load_config(preset)), []
    for scenario, arms in scenarios.items():
        for arm, overrides in arms.items():
            config = load_config(preset, overrides)
            flags = read_flags(config.megatron)
            assert arm.startswith(config.balancer.name) and (config.balancer, flags) not in seen
            seen.append((config.balancer, flags))
            assert flags["global_batch_size"] * flags["seq_length"] >= 8192 and flags["train_iters"] >= 200
            assert flags["global_batch_size"] / flags["micro_batch_size"] == 4
            assert flags["train_iters"] == flags["lr_decay_iters"] == (1000 if scenario == "long" else 200)
            assert (flags["num_experts"], flags["moe_router_topk"]) == (
                768,
                10 if scenario == "top-10" else 3,
            )
            np.testing.assert_allclose(
                flags["lr"], {"high-lr": 6.9e-3, "continued": 3e-4}.get(scenario, 3e-3)
            )


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["balancer=id"], {}, "sets balancer .* use --only"),
        (["megatron.seed=5"], {}, "use --seeds"),
        (["run.dir=x"], {}, "use --out"),
        (["megatron.lr=fast"], {}, "megatron.lr must be a number"),
        ([], {"only": ["adaptiv"]}, "Did you mean 'adaptive'"),
        (["data=nowhere"], {}, "nowhere does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, overrides, options, message):
    with pytest.raises(UserError, match=message):
        study(tmp_path / "out", *overrides, **options)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_is_refused(tmp_path):
    (tmp_path / "results.md").write_text("mine")
    with pytest.raises(UserError, match="holds no study"):
        study(tmp_path)
    assert (tmp_path / "results.md").read_text() == "mine"


def test_a_run_that_diverges_leaves_the_others_going_but_a_refused_config_does_not(tmp_path, capsys):
    def training(name, *overrides, after=None):
        return Training(name, [NANO, "device=cpu", *overrides], tmp_path / name, after)

    diverging, sound = training("diverging", "megatron.lr=1e30", "megatron.clip_grad=0"), training("sound")
    dependent = training("dependent", after=diverging)
    train_all([diverging, dependent, sound], at_once=1, keep_going=True)
    assert sound.is_finished and not dependent.folder.exists()
    assert "diverging: failed" in capsys.readouterr().out
    with pytest.raises(UserError, match="The refused run did not finish"):
        train_all([training("refused", "balancer=qantile")], keep_going=True)
