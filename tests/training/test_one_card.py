"""Several ranks train, save and resume as one rank does: on gloo here, and on NCCL in the GPU check.

    python scripts/gpu_check.py nccl

NCCL refuses two ranks on one GPU only if they are on one host, and NCCL_HOSTID says which host that is.
So each rank poses as a node with one GPU, and they talk through sockets on the loopback interface.
"""

import functools
import os
from typing import NamedTuple

import numpy as np
import pytest
import torch.distributed as dist

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import DEVICE, EP, PP
from tests.training.nano import start
from tests.training.test_layouts import DEEP, OVERLAP, SHARDED, Biases, assert_ranks_hold_the_logged_biases

#: Seconds for one job. On a GPU, pipeline stages compile one after another.
TIME_LIMIT = 480
#: The sequences of one micro-batch over all replicas, in every layout.
MICRO_BATCH = 4
COMMON = (
    *(*DEEP, SHARDED, *OVERLAP, f"megatron.micro_batch_size={MICRO_BATCH}"),
    *("megatron.seq_length=64", "megatron.eval_global_batch_size=8"),
)
ASSIGNMENTS = 8 * 64 * 3


class Tolerance(NamedTuple):
    loss: float
    grad_norm: float
    #: The share of a router's assignments in a step that may go to another expert.
    moved: float
    #: Relative to the size of all biases.
    bias: float


#: In fp32 only a tie may flip. bf16 takes the Triton kernels, and rounds differently in each layout:
#: it alone moves this small model's gradient norm by a tenth.
TOLERANCES = {"fp32": Tolerance(2e-5, 2e-3, 0.002, 0.02), "bf16": Tolerance(2e-3, 0.25, 0.05, 0.2)}
#: The ranks, the settings and the precision.
LAYOUTS = {
    "dp": (2, [], "fp32"),
    "ep": (2, [EP], "fp32"),
    "pp": (2, [PP], "fp32"),
    "ep-dp": (4, [EP], "fp32"),
    "pp-ep": (4, [PP, EP], "fp32"),
    "pp-ep-bf16": (4, [PP, EP], "bf16"),
    "ep-fused": (2, [EP, "kernels=fused"], "bf16"),
}
QUICK = {("ep", "adaptive"), ("pp", "id")}


def as_a_node_of_its_own(rank):
    return {
        "NCCL_HOSTID": f"rank-{rank}",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        # The first card alone: in a barrier, torch may guess a rank's card from its number.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",  # between hosts, NCCL would look for an NVLink fabric
        "NCCL_RAS_ENABLE": "0",  # each host's monitor would take the same port
        "NCCL_DEBUG": "WARN",
        "NVIDIA_TF32_OVERRIDE": "0",
    }


class BiasesOnThisBackend(Biases):
    def on_train_start(self, context):
        assert dist.get_backend() == ("nccl" if DEVICE == "cuda" else "gloo")


def train(folder, *overrides, ranks=1):
    job = start(
        folder, *COMMON, *overrides, ranks=ranks, probe=BiasesOnThisBackend(), env=as_a_node_of_its_own
    )
    return job.wait(TIME_LIMIT).ok()


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """`one_rank(balancer, precision)`: settings that start from common weights, and their unbroken run."""
    seed = tmp_path_factory.mktemp("seed")
    train(seed, "megatron.bf16=false", "megatron.train_iters=1", "megatron.eval_iters=0")

    @functools.cache
    def run(balancer, precision):
        folder = tmp_path_factory.mktemp("one-rank")
        flags = [f"balancer={balancer}", f"megatron.bf16={precision == 'bf16'}"]
        flags.append(f"megatron.pretrained_checkpoint={seed}")
        train(folder, *flags)
        return flags, load_run(folder)

    return run


@pytest.mark.parametrize(
    ("layout", "balancer"),
    [
        pytest.param(layout, balancer, marks=[] if (layout, balancer) in QUICK else pytest.mark.matrix)
        for layout in LAYOUTS
        for balancer in ("id", "adaptive")
    ],
)
def test_ranks_that_stop_and_resume_give_the_result_of_one_rank(tmp_path, one_rank, layout, balancer):
    ranks, sizes, precision = LAYOUTS[layout]
    flags, one = one_rank(balancer, precision)
    replicas = ranks // 2 if PP in sizes else ranks
    flags = [*flags, *sizes, f"megatron.micro_batch_size={MICRO_BATCH // replicas}"]

    train(tmp_path, *flags, "megatron.exit_interval=2", ranks=ranks)
    assert load_run(tmp_path).steps.tolist() == [1, 2]
    outcome = train(tmp_path, *flags, ranks=ranks)
    assert "resuming after step 2" in outcome.output

    run, tolerance = load_run(tmp_path), TOLERANCES[precision]
    moved = np.abs(run.counts - one.counts).sum(-1) / (2 * ASSIGNMENTS)
    loss, grad_norm = (
        np.abs(getattr(run, name) / getattr(one, name) - 1) for name in ("lm_loss", "grad_norm")
    )
    bias = np.linalg.norm(run.bias - one.bias) / np.linalg.norm(one.bias)
    errors = Tolerance(*(float(error.max()) for error in (loss, grad_norm, moved, bias)))
    print(f"{layout}, {balancer}, {precision}: {errors}")
    assert run.steps.tolist() == [1, 2, 3, 4] and (run.counts.sum(-1) == ASSIGNMENTS).all()
    assert all(np.less_equal(errors, tolerance)), (errors, tolerance)
    assert_ranks_hold_the_logged_biases(outcome, run, balancer)
    if balancer == "id":  # what the counts do not explain is the first bias, which is the seed's
        first = one.bias[0] - oracles.replay_id(one.counts[:1])[0]
        np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts, first), atol=1e-7)
