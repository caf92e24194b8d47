"""Each line of `idbal check` fails for its own fault, and for no other."""

import socket
from functools import partial
from pathlib import Path

import pytest

from tests.check import faults
from tests.check.support import check
from tests.support.training import EP

HOST = socket.gethostname()
#: With this, the shrunk model's two jobs are left out.
STOCK = "kernels=megatron"
LONG_RUN = ("megatron.train_iters=2000", "megatron.save_interval=1")


def planted(*plants):
    return partial(faults.together, plants)


def logs_of(table, line):
    return {log.name: log.read_text() for log in Path(table.detail[line].rpartition("logs: ")[2]).iterdir()}


def test_faults_that_let_the_jobs_finish(tmp_path):
    plants = planted(
        *(faults.old_triton, faults.wrong_expert_gradient, faults.double_count, faults.drifting_bias),
        *(faults.small_memory, faults.small_disk, faults.forgetful_optimizer),
    )
    table = check(tmp_path / "run", *LONG_RUN, ranks=2, plant=plants)
    table.fails("versions", "fast path", "counts", "biases", "memory", "save", "resume")
    table.says("versions", f"Triton is 2.0.0 for rank 1 on {HOST}")
    table.says("fast path", "the gradient of mlp.experts.fc1 is off by 1.0e-02")
    table.says("counts", "MTP 1 counts 576 at step 1; 128 tokens x top-3 are 384")
    table.says("biases", f"layer 2, from step 3: the bias of rank 0 on {HOST}")
    table.says("save", "up to 2,000 more", "1 GiB are free")
    table.says("resume", "the optimizer's tensors: not as they were saved")
    assert [path.name[:11] for path in tmp_path.iterdir()] == ["check-logs-"]


def test_a_garbling_link_and_a_slow_node_are_named(tmp_path):
    plants = planted(faults.garbled_all_to_all, faults.slow_link)
    layout = {"ranks": 4, "nodes": [0, 1, 2, 3], "plant": plants}
    table = check(tmp_path / "run", "megatron.global_batch_size=8", **layout).fails("links", "slow nodes")
    table.says("links", "an all-to-all gave wrong numbers", f"most often with rank 1 on {HOST}")
    table.says("slow nodes", f"node 2 is slow (rank 2 on {HOST}): links between nodes")
    assert table.status["steps"] == "not run"


def test_a_killed_rank_is_named_and_its_log_is_kept(tmp_path):
    table = check(tmp_path / "run", STOCK, ranks=2, plant=faults.crash).fails("steps")
    table.says("steps", f"rank 1 on {HOST}, while in step 3: killed by SIGKILL")
    assert "rank 0" not in table.detail["steps"] and table.status["resume"] == "not run"
    logs = logs_of(table, "steps")
    assert logs.keys() == {"real-rank0.log", "real-rank1.log"} and "arguments" in logs["real-rank0.log"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_hung_rank_is_named(tmp_path, frozen):
    plant = partial(faults.hang, tmp_path / "hangs", frozen=frozen)
    table = check(tmp_path / "run", STOCK, "--timeout=2", ranks=2, plant=plant).fails("steps")
    where = "frozen" if frozen else "in stuck_here"
    table.says("steps", "no progress for 2 s", f"rank 1 on {HOST}, while in step 2: {where}")


def test_a_node_that_does_not_see_the_folder(tmp_path):
    table = check(tmp_path / "run", ranks=2, plant=faults.unshared_folder).fails("folder")
    table.says("folder", f"rank 1 on {HOST}", "this node does not see it")
    assert (table.status["links"], table.status["steps"]) == ("ok", "not run")


BF16 = ("megatron.bf16=true",)
ALONE = {
    "all-reduce": (faults.lossy_all_reduce, (), "links", "an all-reduce gave wrong numbers"),
    "starved CPU": (faults.starved_cpu, (STOCK,), "slow nodes", f"(rank 1 on {HOST}): CPU"),
    "experts' output in bf16": (faults.wrong_expert_output, BF16, "fast path", "the MoE layers' output"),
    "loss": (faults.wrong_loss, (), "fast path", "the loss is"),
    "loss in bf16": (faults.wrong_loss, BF16, "fast path", "the loss is"),
    "router": (faults.router_without_bias, BF16, "fast path", "other experts than Megatron's"),
    "experts in bf16": (
        partial(faults.wrong_expert_gradient, factor=1.1),
        BF16,
        "fast path",
        "off by 1.0e-01",
    ),
    "experts across ranks": (faults.wrong_expert_gradient, (EP,), "fast path", "experts.fc"),
    "count": (faults.double_count, (STOCK,), "counts", "MTP 1 counts 576"),
    "out of memory": (faults.out_of_memory, (STOCK,), "steps", "while in step 2: torch.OutOfMemoryError"),
    "balancer's state": (faults.forgetful_balancer, (STOCK,), "resume", "the balancer's biases and state"),
    "data position": (faults.forgetful_loader, (STOCK,), "resume", "it reads other tokens"),
}


@pytest.mark.matrix
@pytest.mark.parametrize("fault", ALONE)
def test_one_fault_alone(tmp_path, fault):
    plant, overrides, line, text = ALONE[fault]
    check(tmp_path / "run", *overrides, ranks=2, plant=plant).fails(line).says(line, text)


@pytest.mark.matrix
def test_a_slow_processor_is_named(tmp_path):
    layout = {"ranks": 4, "nodes": [0, 0, 1, 1], "plant": faults.slow_processor}
    table = check(tmp_path / "run", STOCK, "megatron.global_batch_size=8", **layout).fails("slow nodes")
    table.says("slow nodes", f"node 1 is slow (rank 2 on {HOST}): matrix products")
