"""`benchmarks.budget` counts what it says, and the estimate of activations agrees with its trace."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks.budget.__main__ import BASELINE, total
from benchmarks.budget.tally import Tally
from tests.support.ranks import on_ranks


def test_the_counts_of_a_small_model():
    model, tally = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh()).to("meta"), Tally(assignments=6)
    tally.watch(model[0], "linear")
    tally.watch(model[1], "tanh")
    x, grad, counts = (torch.empty(shape, device="meta") for shape in ((4, 8), (4, 16), (3,)))
    with tally:
        y = model(x)
        tally.note_saved()
        y.backward(grad)
        assert tally.within("host", counts.long().cpu)().tolist() == [2, 2, 2]
    # Each of the two products touches an input, a weight and an output. Only tanh's output is kept.
    assert tally.parts["linear"] == {"launches": 2, "moved": 2 * 4 * (32 + 128 + 64)}
    assert tally.parts["tanh"] == {"launches": 2, "moved": 4 * 64 * (2 + 3), "saved": 4 * 64}
    assert tally.parts["host"] == {"launches": 1, "moved": 24, "waits": 1, "idle": 1}


def estimate(overrides):
    from megatron_patches.config import load_config
    from megatron_patches.plan import make_plan

    plan = make_plan(load_config("small-top3", overrides), 64, 1000)
    from megatron_patches.plan.activations import Activations

    sizes, layers = Activations(plan.param_count, plan.flags), plan.param_count.layers
    # With MTP's layer and the two final reads. The trace has the streams that enter both under "other".
    return sum(map(sizes.layer, [*layers, layers[-1]])) + 2 * sizes.read() - 2 * sizes.residual()


@pytest.mark.parametrize("kernels", ["fused", pytest.param("auto", marks=pytest.mark.matrix)])
def test_the_estimate_agrees_with_the_trace(kernels):
    overrides = ["megatron.num_layers=4", f"kernels={kernels}"]
    command = [sys.executable, "-m", "benchmarks.budget", "--json", *overrides]
    traced = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    layers = ("gated residual", "Gated DeltaNet", "attention", "MoE layer", "shared expert")
    saved = sum(traced["parts"].get(part, {}).get("saved", 0) for part in layers)
    assert on_ranks(estimate, overrides).ok().results[0] == pytest.approx(saved, rel=0.03)
    assert traced["breaks"] == {}


@pytest.mark.matrix
def test_small_keeps_to_its_budget():
    command = [sys.executable, "-m", "benchmarks.budget", "--json", "kernels=fused"]
    now = total(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
    released = total(json.loads(BASELINE.read_text()))
    assert now["launches"] <= released["launches"] / 3
    assert now["saved"] <= released["saved"] / 2
    assert now["waits"] and not now["idle"]
