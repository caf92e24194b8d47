"""The other commands on a Muon run, and Muon on Transformer Engine's layers."""

import numpy as np
import pytest

from megatron_patches import load_run
from tests.check.support import check
from tests.export.support import assert_computes, exported, load, observed
from tests.hooks.stock_models import MIXTRAL
from tests.hooks.test_drop_in import wrap
from tests.optimizer.support import BF16, LATENT, MUON, OVERLAP, SHARDED, Steps, above, errors_by_kind
from tests.optimizer.test_layouts import differences
from tests.optimizer.test_update import TOLERANCE, steps
from tests.plan.test_presets import shrunk
from tests.support.training import EP, TP, train
from tests.training.test_resume import killed_before_the_last_save

matrix = pytest.mark.matrix


@matrix
def test_an_export_computes_what_the_run_did(tmp_path):
    expected = observed(tmp_path / "run", MUON, SHARDED)
    assert_computes(load(exported(tmp_path / "run", tmp_path / "out")), expected)


@matrix
def test_the_check_passes_in_a_clusters_layout(tmp_path):
    table = check(tmp_path / "run", MUON, BF16, SHARDED, EP, *OVERLAP, ranks=2).passes()
    assert {"fast path", "resume"} <= table.having("ok"), table.output


@matrix
def test_a_script_gets_megatrons_plain_muon(tmp_path):
    wrap(tmp_path, *MIXTRAL, "--optimizer", "muon").ok()
    run = load_run(tmp_path)
    assert run.steps.tolist() == [1, 2, 3, 4] and np.isfinite(run.lm_loss).all()


@pytest.mark.te
@matrix
def test_the_recipe_holds_for_transformer_engines_layers_and_grouped_experts(tmp_path):
    grouped = ("kernels=megatron", "megatron.moe_grouped_gemm=true", "megatron.moe_permute_fusion=false")
    outcome = steps(
        tmp_path, *grouped, "megatron.apply_rope_fusion=false", config=LATENT, te=True, probe=Steps()
    )
    assert any(name.endswith("linear_fc1.weight3") for name in outcome.ok().results[0][0][0])
    assert above(errors_by_kind(outcome), TOLERANCE) == {}


@pytest.mark.te
def test_the_shrunk_experiment_goes_on_through_transformer_engine(tmp_path, copy):
    """Its layers and its Adam take over a run of our own layers at step 2."""
    layout = (
        EP,
        TP,
        "megatron.train_iters=4",
        "megatron.save_interval=2",
        "megatron.save_retain_interval=null",
    )
    flags = (*shrunk("muon"), *layout, "megatron.bf16=false")
    train(unbroken := tmp_path / "own", *flags, config="muon", ranks=2).ok()
    folder, halfway = (killed_before_the_last_save(copy(unbroken, name)) for name in ("te", "halfway"))
    assert "fp32, Transformer Engine" in train(folder, *flags, config="muon", ranks=2, te=True).ok().output
    assert above(differences(folder, unbroken, halfway), 1e-2) == {}
