"""`idbal check` on healthy ranks: what it reports, and what it leaves behind."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from megatron_patches.check.fast_path import write_tokens
from megatron_patches.check.stages import LINES
from megatron_patches.checkpoint import verify
from megatron_patches.errors import UserError
from megatron_patches.locks import lock
from tests.check import faults
from tests.check.support import Table, check, start
from tests.support.ranks import Outcome, free_port
from tests.support.training import CP, EP, PP, TP
from tests.training.nano import NANO, train


def flags(*settings):
    return tuple(f"megatron.{setting}" for setting in settings)


OVERLAPS = flags("use_distributed_optimizer=true", "overlap_grad_reduce=true", "overlap_param_gather=true")


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def keep_megatron_out_of_the_parent(rank):
    """Outside the fork server, reading a checkpoint's index would import it."""
    parent, read = os.getpid(), verify.read_index

    def read_index(checkpoint):
        if os.getpid() == parent:
            raise UserError("The parent has read an index.")
        return read(checkpoint)

    verify.read_index = read_index


def test_healthy_ranks_pass_and_leave_nothing(tmp_path):
    run = tmp_path / "runs" / "new"
    outputs = ("wandb.project=moe", *flags(f"tensorboard_dir={run}/board", f"data_cache_path={run}/cache"))
    length = flags("train_iters=1001", "save_interval=100", "save_retain_interval=500", "eval_interval=250")
    options = {"ranks": 2, "env": {"WANDB_DIR": str(tmp_path)}, "plant": keep_megatron_out_of_the_parent}
    table = check(run, EP, *OVERLAPS, *outputs, *length, **options).passes()
    assert tuple(table.status) == LINES and table.having("ok") == set(LINES)
    table.says("links", "expert-parallel").says("counts", "3 routers counts 128 tokens x top-3")
    table.says("speed", "no MFU: the peak of a CPU is not known").says("resume", "steps 6-7 repeat exactly")
    table.says("whole run", "1,001 steps (128,128 tokens)", "11 saves", "5 validations")
    assert not list(tmp_path.iterdir())


def test_a_live_run_is_left_alone(shared, copy, tmp_path):
    run = copy(shared())
    with lock(run):
        before = snapshot(tmp_path)
        table = check(run, "kernels=megatron", "megatron.train_iters=10").passes()
    assert snapshot(tmp_path) == before
    assert table.having("n/a") == {"slow nodes", "fast path"}
    table.says("whole run", "6 steps (768 tokens)")


@pytest.mark.parametrize("setting", ["balancer=sing", "megatron.moe_router_topk=8"])
def test_a_bad_config_gives_the_error_of_train_once(tmp_path, setting):
    expected = train(tmp_path / "run", setting).output
    table = check(tmp_path / "run", setting, ranks=2)
    assert (table.codes, table.output) == ([1, 1], expected) and expected.startswith("Error: ")
    assert not list(tmp_path.iterdir())


def test_settings_that_the_run_would_refuse_are_refused(shared, copy, tmp_path):
    run = copy(shared())
    before = snapshot(tmp_path)
    table = check(run, "megatron.num_experts=16")
    assert table.codes == [1] and "megatron.num_experts: 8 -> 16" in table.output and not table.status
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.matrix)])
def test_a_signal_to_one_rank_stops_all_and_removes_the_checkpoint(tmp_path, number):
    (paused := tmp_path / "paused").mkdir()
    ranks = start(
        tmp_path / "run", "kernels=megatron", ranks=2, plant=partial(faults.pause_after_the_save, paused)
    )
    while len(children := list(paused.iterdir())) < 2:
        assert all(process.is_alive() for process in ranks.processes), ranks.output()
        time.sleep(0.1)
    assert list(tmp_path.glob(".idbal-check-*/real/checkpoints/iter_0000005"))
    os.kill(ranks.processes[1].pid, number)
    outcome = ranks.wait(kill_others=False)
    assert outcome.codes == [130, 130] and "Interrupted" in outcome.output, outcome.output
    assert list(tmp_path.iterdir()) == [paused]
    assert not any(Path("/proc", child.name).exists() for child in children)


FOUR = flags("global_batch_size=8")
DOCUMENTS = flags("dataloader_inter_document_masking=true", "null_tokenizer_pad_id=5", "eod_mask_loss=true")
INTERLEAVED = flags("num_layers=4", "num_virtual_stages_per_pipeline_rank=2")
DENSE = flags("experimental_attention_variant=null", "linear_attention_freq=null")
#: The ranks, the overrides, and the lines that do not apply.
CONFIGS = {
    "tensor": (2, (TP,), ()),
    "context, documents and pads": (2, (CP, *DOCUMENTS), ()),
    "interleaved pipeline and experts": (4, (PP, EP, *INTERLEAVED, *OVERLAPS, *FOUR), ()),
    "bf16, adaptive": (2, (EP, *OVERLAPS, "balancer=adaptive", *flags("bf16=true")), ()),
    "fused, recompute": (1, ("kernels=fused", *flags("bf16=true", "recompute_granularity=full")), ()),
    "tied, bf16": (1, flags("bf16=true", "untie_embeddings_and_output_weights=false"), ()),
    "fp16": (1, flags("fp16=true"), ()),
    "quantile": (2, (PP, "balancer=quantile"), ()),
    "aux_loss, capacity": (1, ("balancer=aux_loss", *flags("moe_expert_capacity_factor=1")), ("biases",)),
    "repeated MTP": (1, flags("mtp_num_layers=2", "mtp_use_repeated_layer=true"), ()),
    "architecture megatron": (2, ("architecture=megatron", EP, *DENSE), ()),
    "batch schedule": (
        1,
        flags("global_batch_size=null", "step_batch_size_schedule=0:2 128:4", "train_iters=40"),
        (),
    ),
    "samples, full validation": (
        1,
        flags("train_iters=null", "lr_decay_iters=null", "train_samples=8", "full_validation=true")
        + flags("split=998,2,0", "eval_iters=null"),
        (),
    ),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", CONFIGS)
def test_no_false_alarm(tmp_path, name):
    ranks, overrides, inapplicable = CONFIGS[name]
    table = check(tmp_path / "run", *overrides, ranks=ranks).passes()
    assert table.having("n/a") - {"slow nodes"} == set(inapplicable)


@pytest.mark.matrix
@pytest.mark.te
def test_with_transformer_engines_python(tmp_path):
    kernels = flags("moe_grouped_gemm=true", "moe_permute_fusion=false")  # Triton's interpreter is slow
    table = check(tmp_path / "run", EP, *OVERLAPS, *kernels, ranks=2, te=True).passes()
    table.says("versions", "Transformer Engine")


@pytest.mark.matrix
def test_three_nodes_and_a_plain_data_set(tmp_path):
    plain = tmp_path / "plain"
    write_tokens(plain, {"seq_length": 32, "global_batch_size": 100, "vocab_size": 300})
    data = (f"data={plain}", *flags("tokenizer_type=NullTokenizer", "vocab_size=300", "global_batch_size=6"))
    check(tmp_path / "run", *data, ranks=3, nodes=[0, 1, 2]).passes().says("config", "3 nodes")


@pytest.mark.matrix
def test_from_another_runs_checkpoint(shared, tmp_path):
    before = snapshot(shared())
    table = check(tmp_path / "run", *flags(f"load={shared()}", "ckpt_step=2")).passes()
    table.says("resume", "steps 8-9").says("whole run", "2 steps")
    assert snapshot(shared()) == before


@pytest.mark.matrix
def test_two_nodes_under_torchrun(tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")
    meeting = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1")
    command = [*torchrun, *meeting, "-m", "megatron_patches", "check", NANO, EP, f"run.dir={tmp_path}/run"]
    nodes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    output = "".join(node.communicate(timeout=1200)[0] for node in nodes)
    table = Table(Outcome([node.returncode for node in nodes], output, [])).passes()
    table.says("config", "2 nodes").says("links", "between all nodes")
    assert len(re.findall("^versions", output, re.MULTILINE)) == 1 and not list(tmp_path.iterdir())


_WITHOUT_CUDA_IN_THE_PARENT = """import os, sys, torch
parent, ask = os.getpid(), torch.cuda.is_available
torch.cuda.is_available = lambda: sys.exit("The parent asks for a GPU.") if os.getpid() == parent else ask()
from megatron_patches.check.command import check
sys.exit(check(sys.argv[1], sys.argv[2:], 900, None) or "megatron.core" in sys.modules)"""


@pytest.mark.matrix
def test_the_process_that_forks_the_stages_never_touches_cuda(tmp_path):
    """torch's `is_available` starts the driver, after which CUDA fails in every fork."""
    command = [sys.executable, "-c", _WITHOUT_CUDA_IN_THE_PARENT, NANO, f"run.dir={tmp_path}/run"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    Table(Outcome([done.returncode], done.stdout + done.stderr, [])).passes()
