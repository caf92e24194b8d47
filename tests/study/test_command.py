"""`idbal study` with real `idbal train` processes, on a smaller model than its own."""

import json
import re

import numpy as np
import pytest

from megatron_patches import load_run
from megatron_patches.config import load_config
from megatron_patches.data.builtin import builtin_files
from megatron_patches.errors import UserError
from megatron_patches.local_runner import Training, train_all
from megatron_patches.megatron_args.flags import read_flags
from megatron_patches.study import run_study
from megatron_patches.study.design import design
from tests.training.nano import NANO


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
            assert flags["global_batch_size"] / flags["micro_batch_size"] == (1 if "one-batch" in arm else 4)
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
