"""The run folder: its tables under any crash, what defines a run, and the cost of a long one."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.growth import open_folder, record, recorder_after
from megatron_patches import load_run
from megatron_patches.config import build_config
from megatron_patches.errors import UserError
from megatron_patches.runs.store import Table
from tests.support.ranks import on_ranks

FIELDS = [["step", "<i8", []], ["value", "<f4", [3]]]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), st.floats(0, 1), st.booleans()), max_size=6))
def test_a_table_holds_each_step_once_whatever_a_crash_leaves(jobs):
    with tempfile.TemporaryDirectory() as folder:
        table, saved = Table(Path(folder), "steps", FIELDS), 0
        for kept, lost, cut, zeros in jobs:
            for step in range(saved + 1, saved + kept + lost + 1):
                table.append({"step": step, "value": step if step <= saved + kept else -1})
                if step == saved + kept:
                    table.sync()
            saved += kept
            with table.path.open("ab") as file:
                # Anything from the checkpoint's own record on may be gone, or read as zeros.
                size = file.tell()
                earliest = max(0, saved - 1) * table.dtype.itemsize
                file.truncate(int(size - cut * (size - earliest)))
                if zeros:
                    file.truncate(table.path.stat().st_size // table.dtype.itemsize * table.dtype.itemsize)
                    file.truncate(size)
            table.rewind(saved)
            assert table.read()["step"].tolist() == list(range(1, saved + 1))
            assert (table.read()["step"] == table.read()["value"].T).all()


def test_a_reader_keeps_what_it_has_read_when_the_run_resumes(tmp_path):
    table = Table(tmp_path, "steps", FIELDS)
    for step in (1, 2, 3):
        table.append({"step": step, "value": step})
    seen = table.read()
    table.rewind(1)
    table.append({"step": 2, "value": -1})
    assert seen["value"][:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints", "tokenizer.json", "data-cache", "steps.bin"])
def test_a_folder_with_someone_elses_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("theirs")
    with pytest.raises(UserError, match=name):
        open_folder(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 2}', "has format 2"), ('{"form', "damaged"), ("[]", "damaged")]
)
def test_an_unreadable_folder_is_refused(tmp_path, text, words):
    (tmp_path / "run.json").write_text(text)
    for action in (load_run, open_folder):
        with pytest.raises(UserError, match=words):
            action(tmp_path)


MAY_CHANGE = """
    tensor_model_parallel_size expert_model_parallel_size sequence_parallel pipeline_model_parallel_layout
    decoder_last_pipeline_num_layers context_parallel_size linear_cp_mode micro_batch_size world_size
    recompute_granularity overlap_grad_reduce ddp_bucket_size ddp_average_in_collective use_sharp
    moe_token_dispatcher_type moe_hybridep_num_sms moe_grouped_gemm transformer_impl apply_rope_fusion
    train_iters exit_duration_in_mins save_interval async_save verify_integrity
    dist_ckpt_optim_fully_reshardable distrib_optim_fully_reshardable_mem_efficient log_interval
    tensorboard_dir wandb_project profile nvtx_ranges eval_iters eval_interval num_workers rerun_mode
    check_for_nan_in_loss_and_grad distributed_timeout_minutes
""".split()  # noqa: SIM905
MUST_STAY = """
    num_layers hidden_size num_experts moe_router_topk moe_layer_freq moe_expert_capacity_factor
    moe_z_loss_coeff moe_router_num_groups moe_router_topk_scaling_factor moe_router_force_load_balancing
    moe_router_dtype mtp_num_layers mtp_loss_scaling_factor attn_logit_softcapping
    relative_attention_num_buckets rotary_base mhc_sinkhorn_iterations lr min_lr lr_decay_iters
    lr_decay_style lr_warmup_iters weight_decay clip_grad optimizer adam_beta2 bf16 fp8 seed
    data_parallel_random_init seq_length global_batch_size split dataloader_type
    dataloader_inter_document_masking eod_mask_loss iterations_to_skip phase_transition_iterations
    step_batch_size_schedule freeze_all_layers padded_vocab_size hidden_dropout
""".split()  # noqa: SIM905


def settings_that_define_a_run():
    import argparse

    from megatron.training.arguments import add_megatron_arguments

    from megatron_patches.megatron_args.identity import RunIdentity

    names = {*vars(add_megatron_arguments(argparse.ArgumentParser()).parse_args([])), "world_size"}
    args = argparse.Namespace(**dict.fromkeys(names, 1), wandb_api_key="secret", script_log_path="a")
    args.save = None
    return names, RunIdentity(build_config({}), args, "data").settings


def test_layout_logging_and_length_may_change_and_nothing_that_is_trained():
    ((names, settings),) = on_ranks(settings_that_define_a_run).ok().results
    assert not {*MAY_CHANGE, *MUST_STAY} - names
    assert [name for name in MAY_CHANGE if f"megatron.{name}" in settings] == []
    assert [name for name in MUST_STAY if f"megatron.{name}" not in settings] == []
    assert settings["megatron.script_log_path"] == "a"
    assert "secret" not in json.dumps(settings) and not any(key.startswith("run.") for key in settings)


def work_for_100_steps(path, history):
    """Bytes read and written, the most memory in use, and the memory that stays in use."""
    recorder = recorder_after(path, history)
    tracemalloc.start()
    record(recorder, range(history + 1, history + 101))
    before, kept = Path("/proc/thread-self/io").read_text().split(), tracemalloc.get_traced_memory()[0]
    record(recorder, range(history + 101, history + 201))
    after, (now, peak) = Path("/proc/thread-self/io").read_text().split(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return int(after[1]) - int(before[1]), int(after[3]) - int(before[3]), peak, now - kept


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's I/O accounting")
def test_step_300_000_takes_the_work_of_step_100(tmp_path):
    early, late = (work_for_100_steps(tmp_path / str(steps), steps) for steps in (100, 300_000))
    assert late[0] < 1000 and late[1] == early[1] > 0
    assert late[2] < 1.2 * early[2] and late[3] < 30_000
