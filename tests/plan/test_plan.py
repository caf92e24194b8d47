"""`idbal plan` against real runs: what each rank holds, what a checkpoint takes, and what it advises."""

import re
import shlex
import subprocess
import sys

import pytest

from megatron_patches.config import load_config
from megatron_patches.megatron_args.flags import read_flags
from megatron_patches.megatron_args.param_memory import least_state
from tests.plan.planning import plan
from tests.support.training import EP, MICRO, PP, TP, train

# Wide enough that tensors, not a checkpoint's index, make up its size.
WIDE = ("megatron.hidden_size=128", "megatron.moe_ffn_hidden_size=64", "megatron.bf16=true")
ONE_STEP = ("megatron.train_iters=1", "megatron.eval_iters=0", "megatron.global_batch_size=4")


class Held:
    """The bytes of the tensors that Megatron has really made on this rank."""

    def on_train_step_end(self, context):
        parameters = [parameter for chunk in context.model for parameter in chunk.parameters()]
        optimizer = 0
        for wrapper in context.optimizer.chained_optimizers:
            for master, state in wrapper.optimizer.state.items():
                optimizer += sum(tensor.nbytes for tensor in (master, state["exp_avg"], state["exp_avg_sq"]))
        self.result = {
            "weights": sum(parameter.nbytes for parameter in parameters),
            "gradients": sum(parameter.main_grad.nbytes for parameter in parameters),
            "optimizer": optimizer,
        }


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [((), 1), ((EP, "megatron.use_distributed_optimizer=true"), 2), ((TP, PP), 4)],
    ids=["one rank", "experts and a distributed optimizer", "tensor and pipeline"],
)
def test_state_and_checkpoint_match_a_real_run(layout, ranks, tmp_path):
    settings = (*WIDE, *ONE_STEP, *layout)
    made = plan(MICRO, *settings, gpus=ranks)
    held = train(tmp_path, *settings, ranks=ranks, probe=Held()).ok().results
    stages = len(made["stages"])
    on_stage = held[made["memory"]["stage"] * ranks // stages]
    assert {part: made["memory"][part] for part in on_stage} == pytest.approx(on_stage, rel=0.01)
    flags = read_flags(load_config(MICRO, settings).megatron)
    assert 0.4 < least_state(flags, ranks) / max(sum(rank.values()) for rank in held) < 1
    saved = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/iter_*/*"))
    print(f"checkpoint: estimate {made['checkpoint']}, saved {saved}")
    assert made["checkpoint"] == pytest.approx(saved, rel=0.05)


def test_the_command_prints_a_plan_and_flags_for_gpus(tmp_path):
    command = [sys.executable, "-m", "megatron_patches", "plan", "small-top3", "--gpus", "64", "--flags"]
    done = subprocess.run([*command, "run.dir=my run"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("19.00B total", "125.83B", "8 a step", "at most 5 on disk", "No data is set"):
        assert words in done.stdout
    flags = shlex.split(done.stdout.partition("fla:")[2])
    assert {"--bf16", "--distributed-backend=nccl", f"--save={tmp_path}/my run/checkpoints"} <= set(flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "overrides", "gpus", "cause", "advised"),
    [
        ("small-top3", ["megatron.micro_batch_size=16"], 64, "will not fit", 64),
        ("small-top3", [], 24, "global_batch_size (1024)", 20),
        ("large", [], 8, "cannot work", 32),
    ],
)
def test_a_refusal_names_a_layout_that_is_accepted(name, overrides, gpus, cause, advised):
    refusal = plan(name, *overrides, gpus=gpus)
    assert cause in refusal
    count, words = re.search(r"can work on (\d+) GPUs: (.*)", refusal).groups()
    assert int(count) == advised
    made = plan(name, *overrides, *re.findall(r"megatron\.\S+", words), gpus=advised)
    assert sum(made["memory"].values()) - made["memory"]["stage"] < 79 * 2**30


def test_what_megatron_refuses_is_refused():
    assert "Megatron refuses" in plan("small-top3", "megatron.use_distributed_optimizer=false")


def test_mtp_on_a_stage_of_its_own_is_refused():
    stages = (
        "megatron.pipeline_model_parallel_size=4",
        "megatron.pipeline_model_parallel_layout=Et*12|t*8|m|L",
    )
    assert "beside the loss" in plan("small-top3", *stages)


def test_recompute_and_kernels_change_only_the_activations():
    plain, recomputed, stock = (
        plan("small-top3", *overrides, memory=1000)["memory"]
        for overrides in ([], ["megatron.recompute_granularity=full"], ["kernels=megatron"])
    )
    logits = 2 * 2 * 4096 * 248_320 * 4  # in fp32, for two heads, two sequences
    assert recomputed["activations"] < plain["activations"] / 3
    assert stock["activations"] > plain["activations"] + logits / 2
    assert plain["optimizer"] == recomputed["optimizer"] == stock["optimizer"]


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        (["num_layers_per_virtual_pipeline_stage=5"], [[5, 5], [5, 5]]),
        (["decoder_last_pipeline_num_layers=7"], [[13], [7]]),
        (["pipeline_model_parallel_layout=Et*12|t*8mL"], [[12], [8]]),
    ],
)
def test_uneven_and_interleaved_stages(flags, stages):
    assert plan("small-top3", PP, *(f"megatron.{flag}" for flag in flags))["stages"] == stages


def test_options_of_transformer_engine_are_planned_without_it():
    options = ("use_precision_aware_optimizer=true", "exp_avg_dtype=bf16", "exp_avg_sq_dtype=bf16")
    made = plan("small-top3", "megatron.fp8_format=hybrid", *(f"megatron.{option}" for option in options))
    assert "Not checked" in made["text"] and "--fp8-format=hybrid" in made["flags"]
    assert made["checkpoint"] == (made["total"] + made["mtp"]) * (2 + 4 + 2 + 2)


def test_a_stock_megatron_model_is_counted():
    flags = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_experts": 8,
        "ffn_hidden_size": 96,
    }
    flags |= {"moe_router_topk": 2, "swiglu": True, "disable_bias_linear": True, "normalization": "RMSNorm"}
    flags |= {"position_embedding_type": "rope", "seq_length": 32, "micro_batch_size": 1, "train_iters": 5}
    flags |= {"lr": 1e-3, "vocab_size": 1000}
    overrides = [f"megatron.{key}=null" for key in load_config(MICRO).megatron]
    overrides += [f"megatron.{key}={value}" for key, value in flags.items()]
    made = plan(MICRO, "architecture=megatron", "data=null", *overrides, gpus=1)
    expert, rest_of_layer = 3 * 64 * 96, 4 * 64 * 64 + 8 * 64 + 2 * 64
    assert made["total"] == 1024 * 64 + 2 * (8 * expert + rest_of_layer) + 64
    assert made["active"] == made["total"] - 2 * 6 * expert


def test_a_batch_schedule_is_counted_and_each_of_its_sizes_checked():
    schedule = ("megatron.global_batch_size=null", "megatron.step_batch_size_schedule=0:256 10B:512 30B:1024")
    # 10e9 / (256 * 4096) and 20e9 / (512 * 4096) are both 9,536.7.
    steps = "9,537 steps of 256, then 9,537 steps of 512, then 10,926 steps of 1,024"
    assert f"75.83B: {steps} sequences" in plan("small-top3", *schedule)["text"]
    assert "step_batch_size_schedule (256) is not a multiple" in plan("small-top3", *schedule, gpus=1024)
