"""`attach` with Megatron's stock router and optimizer on two gloo ranks, in our release and older ones."""

import os
import pickle
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from packaging.requirements import Requirement

from megatron_patches import load_run
from tests.cluster.support import ROOT
from tests.support.oracles import replay_id
from tests.support.ranks import free_port, on_ranks
from tests.support.training import MICRO

UV = os.environ.get("UV") or ROOT / ".tools/bin/uv"
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDER = os.environ.get("IDBAL_MEGATRON_VERSIONS", "0.16 0.18 0.20").split()


def check(folder, results, layout):
    from tests.integrations.megatron_loop import SKIPPED, STEPS

    run, steps = load_run(folder / layout), range(1, STEPS + 1)
    counts, losses, biases = zip(*(result[layout] for result in results), strict=True)
    places = sorted({place for rank in biases for place in rank})
    assert list(zip(run.is_mtp, run.layers, strict=True)) == places
    assert run.steps.tolist() == list(steps) and run.skipped.tolist() == [step == SKIPPED for step in steps]
    expected = [[sum(rank.get((step, place), 0) for rank in counts) for place in places] for step in steps]
    np.testing.assert_array_equal(run.counts, expected)
    np.testing.assert_allclose(run.bias[~run.skipped], replay_id(np.array(expected)[~run.skipped]), atol=1e-7)
    np.testing.assert_array_equal(run.bias[SKIPPED - 1], run.bias[SKIPPED - 2])
    for place, bias in (item for rank in biases for item in rank.items()):
        np.testing.assert_array_equal(bias, run.bias[-1, places.index(place)])
    means = [np.mean([loss for rank in losses for loss in rank.get(step, ())]) for step in steps]
    np.testing.assert_allclose(run.lm_loss, means, rtol=1e-6)
    assert (run.dropped_share > 0).all() == (layout == "vp")
    assert all("moe_router_enable_expert_bias=True" in result["no bias"] for result in results)


def loop(folder, layouts):
    from tests.integrations.megatron_loop import main

    return main(folder, layouts)


@pytest.mark.parametrize(
    "layouts", [("ep", "pp", "softmax"), pytest.param(("tp", "vp", "dp"), marks=pytest.mark.matrix)]
)
def test_our_release(tmp_path, layouts):
    results = on_ranks(loop, tmp_path, layouts, ranks=2).ok().results
    for layout in layouts:
        check(tmp_path, results, layout)


def test_we_allow_the_releases_that_attach_takes():
    (allowed,) = (each.specifier for each in map(Requirement, DEPENDENCIES) if each.name == "megatron-core")
    versions = ["0.15.3", "0.16.0", "0.18.2+abc123", "0.20.1", "0.21.0", "0.21.1"]
    assert list(allowed.filter(versions)) == versions[1:-1]
    assert "megatron-core==0.21.0" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.megatron
def test_installing_our_dependencies_leaves_an_older_release_in_place(tmp_path):
    install = [UV, "pip", "install", "--python", tmp_path]
    subprocess.run([UV, "venv", "--python", sys.executable, tmp_path], check=True)
    subprocess.run([*install, "--no-deps", f"megatron-core=={OLDER[0]}.*"], check=True)
    plan = subprocess.run([*install, "--dry-run", *DEPENDENCIES], capture_output=True, text=True, check=True)
    assert "+ wandb==" in plan.stderr and "megatron-core" not in plan.stderr


@pytest.fixture(scope="module", params=OLDER)
def older(request, tmp_path_factory):
    """Runs Python with this release in place of ours. Everything else comes from this environment."""
    target = tmp_path_factory.mktemp("megatron")
    install = [UV, "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--target", target]
    subprocess.run([*install, f"megatron-core=={request.param}.*"], check=True)
    env = os.environ | {"PYTHONPATH": f"{target}:{ROOT}", "PYTHONDONTWRITEBYTECODE": ""}

    def python(*arguments, cwd):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=900)

    return request.param, python


@pytest.mark.megatron
def test_an_older_release(older, tmp_path):
    (version, python), layouts = older, ("ep", "pp", "tp", "vp", "dp", "softmax")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    done = python(*torchrun, "-m", "tests.integrations.megatron_loop", tmp_path, *layouts, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-5000:]
    results = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    assert results[0]["version"].startswith(f"{version}.")
    for layout in layouts:
        check(tmp_path, results, layout)


@pytest.mark.megatron
def test_each_entry_point_works_or_refuses_an_older_release_by_name(older, tmp_path, shared):
    (version, python), run = older, shared()
    (tmp_path / "text.txt").write_text("Some words to prepare.\n" * 100)
    for words in (
        *(["train", MICRO], ["plan", "tiny"], ["inspect", run], ["wrap", "text.txt"], ["demo"], ["study"]),
        None,
    ):
        arguments = ["-m", "megatron_patches", *words] if words else ["-c", "import megatron_patches.hooks"]
        done = python(*arguments, cwd=tmp_path)
        assert done.returncode == 1 and f"megatron-core {version}." in done.stderr, (words, done.stderr)
        assert "pip install megatron-core==0.21.0" in done.stderr and ("Traceback" in done.stderr) == (
            not words
        )
    assert not (tmp_path / "runs").exists()
    for words in (
        ["prepare", "text.txt", "--out", "data"],
        ["compare", run],
        ["export", run, "--out", "model"],
    ):
        done = python("-m", "megatron_patches", *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
