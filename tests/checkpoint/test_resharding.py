"""The presets resume on another number of GPUs with the same optimizer state, and keep their stages."""

import re
import shlex
import shutil

import pytest
import torch

from megatron_patches.config import load_config
from megatron_patches.errors import UserError
from tests.plan.test_presets import SHRUNK
from tests.support import oracles
from tests.support.ranks import on_ranks
from tests.support.training import EP, PP, train
from tests.training import nano

SHARDED = "megatron.use_distributed_optimizer=true"
LAST_STAGE = "decoder_last_pipeline_num_layers"


class AdamState:
    """This rank's share of each weight's fp32 copy and moments, as the job starts and as it ends."""

    def on_setup_start(self, context):
        from megatron.core.distributed import DistributedDataParallelConfig as Config

        resolve = Config.resolve_bucket_size

        def shrunk_default(config, *, data_parallel_size, **kwargs):
            """Megatron's rule, with 3,000 elements a rank for its million."""
            config.bucket_size = config.bucket_size or 3000 * data_parallel_size
            resolve(config, data_parallel_size=data_parallel_size, **kwargs)

        Config.resolve_bucket_size = shrunk_default
        self.result = {}

    def on_train_start(self, context):
        if context.train_state.iteration:
            self.result["start"] = self.shares(context)

    def on_train_end(self, context):
        self.result["end"] = self.shares(context)

    def shares(self, context):
        from megatron.core import parallel_state

        place = (
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_expert_model_parallel_rank(),
        )
        shares = []
        for optimizer in context.optimizer.chained_optimizers:
            for name, weight in context.model[0].named_parameters():
                if weight in optimizer.model_param_gbuf_map:
                    start = optimizer._get_model_param_range_map(weight)["param"].start
                    owner = place[: 1 if getattr(weight, "allreduce", True) else 2]
                    state = optimizer._get_main_param_and_optimizer_states(weight)
                    shares += [
                        ((owner, name, key), start, state[key].detach().tolist())
                        for key in ("param", "exp_avg", "exp_avg_sq")
                    ]
        return shares


def whole(outcome, moment):
    state = {}
    for key, _, values in sorted(share for rank in outcome.ok().results for share in rank[moment]):
        state.setdefault(key, []).extend(values)
    return state


@pytest.mark.parametrize(
    ("preset", "stages", "experts", "counts"),
    [
        ("small-top3", 1, 1, (2, 1)),
        pytest.param("small-top3", 1, 2, (2, 4, 2), marks=pytest.mark.matrix),
        pytest.param("medium", 2, 1, (4, 2, 4), marks=pytest.mark.matrix),
        pytest.param("large", 2, 1, (2, 4), marks=pytest.mark.matrix),
    ],
)
def test_a_shrunk_preset_resumes_on_other_ranks_with_the_same_state(
    tmp_path, preset, stages, experts, counts
):
    flags = SHRUNK | {"pipeline_model_parallel_size": stages, "expert_model_parallel_size": experts}
    flags |= {"micro_batch_size": 1, "exit_interval": 1, "bf16": True, LAST_STAGE: "3/1", "train_iters": 4}
    overrides, saved = ["data=builtin", *(f"megatron.{key}={value}" for key, value in flags.items())], None
    for ranks in counts:
        outcome = train(tmp_path, *overrides, config=preset, ranks=ranks, probe=AdamState())
        assert saved is None or whole(outcome, "start") == saved
        saved = whole(outcome, "end")
        assert all(any(values) for (_, name, _), values in saved.items() if "linear_fc" in name)
    assert oracles.saved_tensors(oracles.checkpoint(tmp_path, len(counts)), "bucket_idx_3")


def _buckets_at_full_size(preset):
    from dataclasses import replace

    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.transformer.module import Float16Module

    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron
    from megatron_patches.train.whole_model import build_model

    adapt_megatron(Hardware(), device="meta")
    config = load_config(preset, ["megatron.bf16=true"])
    stages = config.megatron.get("pipeline_model_parallel_size", 1)
    with torch.device("meta"):
        model = build_model(replace(config, data=[]), Hardware(), ranks=64, head=stages == 1)
    weights = list(Float16Module(model.config, model).parameters())

    def buckets(gpus, size):
        replicas = gpus // stages
        ddp = DistributedDataParallelConfig(
            overlap_grad_reduce=True, grad_reduce_in_fp32=True, bucket_size=size
        )
        ddp.resolve_bucket_size(num_parameters=0, data_parallel_size=replicas)
        layouts = DistributedOptimizer.compute_full_param_layout(
            weights, ddp.bucket_size, replicas, ddp, replicas // 8
        ).layouts
        places = [
            (start - layout.bucket_indices[bucket][0], bucket)
            for layout in layouts.values()
            for start, _, bucket in layout.param_index_map.values()
        ]
        # Megatron cannot save a rank's share that lies within the padding between two weights.
        least = min(
            (end - start) // layout.num_optimizer_shards
            for layout in layouts.values()
            for start, end in layout.bucket_indices
        )
        return (
            ddp.bucket_size,
            (places, [layout.per_bucket_numel_unpadded for layout in layouts.values()]),
            least,
        )

    counts = [32, 64, 128, 256, 512, 1024]
    for first in counts:
        size, saved, least = buckets(first, None)
        assert least >= 64 and all(buckets(gpus, size)[1] == saved for gpus in counts)
    return buckets(32, None)[1] != buckets(1024, None)[1]


@pytest.mark.parametrize(
    "preset", ["small-top3", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("medium", "large"))]
)
def test_the_saved_bucket_size_gives_the_same_buckets_on_32_to_1024_gpus(preset):
    (default_differs,) = on_ranks(_buckets_at_full_size, preset).ok().results
    assert default_differs


def _last_stages(cases):
    from megatron_patches.megatron_args import layout, stages
    from megatron_patches.megatron_args.flags import read_flags

    flags = [
        read_flags(load_config(name, [f"megatron.{flag}" for flag in flags]).megatron)
        for name, *flags in cases
    ]
    return [(stages.resolve(one)[LAST_STAGE], layout.layout_problem(one, 64)) for one in flags]


def test_a_presets_split_gives_way_to_other_sizes():
    cases = {
        ("large",): 4,
        ("medium",): 11,
        ("large", "pipeline_model_parallel_size=1"): None,
        ("large", "pipeline_model_parallel_size=2"): None,
        ("medium", "pipeline_model_parallel_size=4"): None,
        ("large", "num_layers=8"): None,
        ("medium", "num_layers_per_virtual_pipeline_stage=7"): None,
        ("large", "decoder_first_pipeline_num_layers=4"): None,
        ("large", f"{LAST_STAGE}=1"): 1,
        ("large", f"{LAST_STAGE}=null"): None,
    }
    assert on_ranks(_last_stages, list(cases)).ok().results[0] == [(last, None) for last in cases.values()]


def test_a_run_that_began_with_equal_stages_keeps_them(shared, copy):
    flags = (SHARDED, PP, "megatron.num_layers=4")
    folder = copy(unbroken := shared(*flags, ranks=2))
    shutil.rmtree(oracles.checkpoint(folder, 4))
    (folder / "finished").unlink()
    outcome = nano.train(folder, *flags, f"megatron.{LAST_STAGE}=3/1", ranks=2).ok()
    assert "stages are not 3/1: the optimizer's state" in outcome.output
    oracles.assert_same_checkpoint(folder, unbroken, 4)


def _refusals(run, cases):
    """Each case's refusal, and that of the case with the settings that it names."""
    from megatron_patches.data.selection import Selection
    from megatron_patches.megatron_args import recipe
    from megatron_patches.megatron_args.flags import read_flags
    from megatron_patches.plan.planner import CLUSTER
    from megatron_patches.train import start

    def refusal(overrides):
        config = load_config(run / "config.yaml", overrides)
        flags = recipe.assemble(config, read_flags(config.megatron), CLUSTER, Selection())
        try:
            start.check_layout_can_load(start.continued_checkpoint(config, flags), config, flags)
        except UserError as error:
            return str(error)

    assert not torch.distributed.is_initialized()
    for case in cases:
        first = refusal(case.split())
        fix = shlex.split(re.search(r"saved settings \((.*?)\), or", first)[1]) if first else []
        yield first, refusal([*case.split(), *fix])


def _all_refusals(*args):
    return list(_refusals(*args))


def test_a_layout_is_judged_without_ranks_and_the_named_settings_work(shared):
    cases = {
        "megatron.micro_batch_size=1 megatron.context_parallel_size=2": None,
        "megatron.recompute_granularity=full megatron.dist_ckpt_optim_fully_reshardable=true": None,
        "megatron.overlap_grad_reduce=true": None,  # this model fills no bucket
        f"megatron.{LAST_STAGE}=3/1 kernels=fused": None,
        "megatron.overlap_grad_reduce=true megatron.ddp_bucket_size=999": "its buckets differ",
        f"{EP} megatron.pipeline_model_parallel_size=1": "an optimizer of their own",
        "megatron.tensor_model_parallel_size=2": "tensor_model_parallel_size=1",
        "megatron.pipeline_model_parallel_size=4 kernels=megatron": "size=2 kernels=auto",
        f"megatron.{LAST_STAGE}=1": f"{LAST_STAGE}=null",
        "megatron.num_layers_per_virtual_pipeline_stage=1": "num_layers_per_virtual_pipeline_stage=null",
        "megatron.use_distributed_optimizer=false": "use_distributed_optimizer=true",
    }
    run = shared(SHARDED, PP, "megatron.num_layers=4", ranks=2)
    (results,) = on_ranks(_all_refusals, run, list(cases)).ok().results
    for words, (refusal, with_the_fix) in zip(cases.values(), results, strict=True):
        assert (words in refusal if words else refusal is None) and with_the_fix is None, refusal
