"""A script's own padding mask reaches the routers of every stage, under sequence parallelism too."""

from pathlib import Path

import pytest

from megatron_patches import load_run
from tests.hooks.stock_models import MIXTRAL, TOP_K
from tests.hooks.test_drop_in import idbal
from tests.support.ranks import on_ranks

SCRIPT, REAL, SEQUENCES = str(Path(__file__).with_name("padded_gpt.py")), 11, 8
LAYOUT = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel"


@pytest.mark.parametrize(
    ("balancer", "cut"), [("quantile", ""), pytest.param("id", "1", marks=pytest.mark.matrix)]
)
def test_a_scripts_pads_are_not_counted_on_any_stage(tmp_path, balancer, cut):
    settings = ("device=cpu", f"balancer={balancer}", f"run.dir={tmp_path}")
    flags = (*MIXTRAL, *f"{LAYOUT} --mtp-num-layers 1 --train-iters 1".split())
    env = {"REAL_TOKENS": str(REAL), "CUT_MASK": cut, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    on_ranks(idbal, "wrap", *settings, SCRIPT, *flags, ranks=4, env=env).ok()
    run = load_run(tmp_path)
    assert run.assignments.tolist() == [[n * SEQUENCES * TOP_K for n in (REAL, REAL, REAL - 1)]]
    assert run.tokens.tolist() == [REAL * SEQUENCES]
